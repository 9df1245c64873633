//! Finds the binaries that a trace names, and turns offsets in them into functions and lines.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use addr2line::{Loader, gimli};
use object::{Object, ReadCache};

use super::frame::Frame;
use super::libraries::{self, Role, file_name};
use crate::format::Binary;

const SYSTEM_DEBUG_FOLDER: &str = "/usr/lib/debug";
/// A function's name is cut to this length, because C++ templates can make a name of any length.
const MAX_NAME_CHARACTERS: usize = 200;

/// What one return address stands for: the functions that were inlined there, innermost first.
pub type Frames = Rc<[Rc<Frame>]>;

/// Names a binary that one [`Symbols`] has opened.
#[derive(Clone, Copy)]
pub struct BinaryIndex(usize);

/// The binaries of all of a report's traces. A binary that the ranks share is read once.
#[derive(Default)]
pub struct Symbols {
    folders: Vec<PathBuf>,
    indexes: HashMap<Binary, BinaryIndex>,
    binaries: Vec<Opened>,
    /// The paths at which another build was found than the one that ran.
    changed: BTreeSet<String>,
    /// The recorded paths of the binaries that were found nowhere.
    missing: BTreeSet<String>,
}

struct Opened {
    name: String,
    role: Role,
    loader: Option<Loader>,
    resolved: HashMap<u64, Frames>,
}

/// How well a file matches the binary that ran, from the worst to the best.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Likeness {
    Missing,
    AnotherBuild,
    Same,
    SameWithLines,
}

impl Symbols {
    /// Makes an empty set that searches `folders` as well as the paths in the traces.
    pub fn new(folders: Vec<PathBuf>) -> Symbols {
        Symbols {
            folders,
            ..Symbols::default()
        }
    }

    /// Finds the file of `binary`. If no file of the same build exists, its calls resolve to bare
    /// offsets and [`Self::notes`] says so.
    pub fn open(&mut self, binary: Binary) -> BinaryIndex {
        if let Some(&index) = self.indexes.get(&binary) {
            return index;
        }
        let role = libraries::role(&binary);
        let loader = match role {
            Role::Intermediary => None,
            _ => self.load(&binary),
        };
        let index = BinaryIndex(self.binaries.len());
        self.binaries.push(Opened {
            name: file_name(&binary.path).into(),
            role,
            loader,
            resolved: HashMap::new(),
        });
        self.indexes.insert(binary, index);
        index
    }

    fn load(&mut self, binary: &Binary) -> Option<Loader> {
        let candidates = self.candidates(binary).into_iter();
        let (likeness, path) = candidates
            .map(|path| (compare(&path, binary), path))
            .max()?;
        match likeness {
            Likeness::Missing => self.missing.insert(binary.path.clone()),
            Likeness::AnotherBuild => self.changed.insert(path.display().to_string()),
            Likeness::Same | Likeness::SameWithLines => return Loader::new(path).ok(),
        };
        None
    }

    /// Lists the paths at which the binary or its debug file may be.
    fn candidates(&self, binary: &Binary) -> Vec<PathBuf> {
        let named = self
            .folders
            .iter()
            .map(|folder| folder.join(file_name(&binary.path)).display().to_string());
        let named = named.chain([binary.path.clone()]);
        let mut paths: Vec<PathBuf> = named
            .flat_map(|path| [format!("{path}.debug").into(), path.into()])
            .collect();
        if let Some((first, rest)) = binary.build_id.split_first() {
            let rest: String = rest.iter().map(|byte| format!("{byte:02x}")).collect();
            let folders = self
                .folders
                .iter()
                .map(PathBuf::as_path)
                .chain([Path::new(SYSTEM_DEBUG_FOLDER)]);
            paths.extend(
                folders.map(|folder| folder.join(format!(".build-id/{first:02x}/{rest}.debug"))),
            );
        }
        paths
    }

    /// Gives at least one frame for the return address at `offset` in `binary`.
    pub fn resolve(&mut self, binary: BinaryIndex, offset: u64) -> Frames {
        let opened = &mut self.binaries[binary.0];
        if let Some(frames) = opened.resolved.get(&offset) {
            return frames.clone();
        }
        let frames: Frames = opened.look_up(offset).into_iter().map(Rc::new).collect();
        opened.resolved.insert(offset, frames.clone());
        frames
    }

    /// Gives a sentence for each binary that has changed, and one for all that are missing.
    pub fn notes(&self) -> Vec<String> {
        let advice = "give the folder of the build that ran with --binaries";
        let changed = self.changed.iter().map(|path| {
            format!("{path} has changed since the trace was written, so its calls are shown as offsets; {advice}.")
        });
        let missing = (!self.missing.is_empty()).then(|| {
            let names: Vec<_> = self.missing.iter().map(|path| file_name(path)).collect();
            format!(
                "Calls are shown as offsets in binaries that were not found ({}); {advice}.",
                names.join(", ")
            )
        });
        changed.chain(missing).collect()
    }
}

fn compare(path: &Path, binary: &Binary) -> Likeness {
    // Opening a pipe or a device could block.
    let Some(found) = path.metadata().ok().filter(|found| found.is_file()) else {
        return Likeness::Missing;
    };
    let Ok(content) = File::open(path).map(ReadCache::new) else {
        return Likeness::Missing;
    };
    let Ok(object) = object::File::parse(&content) else {
        return Likeness::AnotherBuild;
    };
    let is_same = match &binary.build_id[..] {
        [] => (found.len(), found.mtime() as u64) == (binary.file_bytes, binary.modified),
        build_id => object.build_id() == Ok(Some(build_id)),
    };
    match (is_same, object.has_debug_symbols()) {
        (false, _) => Likeness::AnotherBuild,
        (true, false) => Likeness::Same,
        (true, true) => Likeness::SameWithLines,
    }
}

impl Opened {
    fn look_up(&self, offset: u64) -> Vec<Frame> {
        let bare = Frame {
            binary: Some(self.name.clone()),
            offset: Some(offset),
            role: self.role,
            ..Frame::default()
        };
        let Some(loader) = &self.loader else {
            return vec![bare];
        };
        // The return address itself may belong to the next line.
        let call = offset.wrapping_sub(1);
        let symbol = || loader.find_symbol(call).map(demangle);
        let mut frames = Vec::new();
        if let Ok(mut inlined) = loader.find_frames(call) {
            while let Ok(Some(found)) = inlined.next() {
                let name = found
                    .function
                    .and_then(|name| Some(demangle(&name.raw_name().ok()?)));
                let (file, line) = found.location.and_then(|at| at.file.zip(at.line)).unzip();
                frames.push(Frame {
                    function: name.or_else(symbol),
                    file: file.map(Into::into),
                    line,
                    // One line may compile to several calls, which are equal frames without the offset.
                    offset: bare.offset.filter(|_| line.is_none()),
                    ..bare.clone()
                });
            }
        }
        if frames.is_empty() {
            frames.push(Frame {
                function: symbol(),
                ..bare
            });
        }
        frames
    }
}

fn demangle_cpp(name: &str) -> Option<String> {
    if !name.starts_with("_Z") {
        return None;
    }
    let options = cpp_demangle::DemangleOptions::new()
        .no_params()
        .no_return_type();
    let symbol = cpp_demangle::Symbol::new(name).ok()?;
    symbol.demangle_with_options(&options).ok()
}

fn demangle(name: &str) -> String {
    let readable = addr2line::demangle(name, gimli::DW_LANG_Rust).or_else(|| demangle_cpp(name));
    readable
        .as_deref()
        .unwrap_or(name)
        .chars()
        .take(MAX_NAME_CHARACTERS)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::demangle;

    #[test]
    fn names_are_demangled_without_their_parameters() {
        assert_eq!(
            [
                "f",
                "_ZN6solver4Grid6resizeEm",
                "_ZL10cudaMallocIfE9cudaErrorPPT_m"
            ]
            .map(demangle),
            ["f", "solver::Grid::resize", "cudaMalloc<float>"]
        );
    }
}
