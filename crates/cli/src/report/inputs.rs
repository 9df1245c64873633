//! The files that a report reads, each checked before any is read through.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};

use super::reader::Reader;
use crate::format::{MAGIC, Process};
use crate::text;

/// The largest trace that is read, which has about 1.2 billion events.
const MAX_TRACE_BYTES: u64 = 64 << 30;

/// A trace file whose first record has been read.
pub struct Input {
    pub path: PathBuf,
    /// The file's size when it was found. A trace that is still growing is read only up to there.
    pub bytes: u64,
    pub process: Process,
    /// The file's device and inode.
    identity: (u64, u64),
}

/// Gives the traces that `names` stand for, each file once, in order of rank and then of start. Fails
/// if a name stands for no trace.
pub fn find(names: &[PathBuf]) -> Result<Vec<Input>> {
    let mut inputs = Vec::new();
    let mut seen = HashSet::new();
    for name in names {
        for path in expand(name).with_context(|| name.display().to_string())? {
            let input = inspect(&path).with_context(|| path.display().to_string())?;
            if seen.insert(input.identity) {
                inputs.push(input);
            }
        }
    }
    inputs.sort_by_key(|input| (input.process.rank, input.process.started));
    Ok(inputs)
}

/// Gives the paths that one name stands for: a folder for the traces in it, and a missing `job.trace`
/// for `job.rank*.trace`.
fn expand(name: &Path) -> Result<Vec<PathBuf>> {
    if name.is_dir() {
        let found = traces_in(name, |_| true)?;
        ensure!(!found.is_empty(), "the folder holds no trace");
        return Ok(found);
    }
    if name.exists() {
        return Ok(vec![name.to_owned()]);
    }
    let found = tagged_traces(name, ".rank");
    ensure!(
        !found.is_empty(),
        "no such file (a process writes its trace once it first allocates GPU memory)"
    );
    Ok(found)
}

/// Gives the traces whose names are `name` with `tag`, and then anything, after its stem.
fn tagged_traces(name: &Path, tag: &str) -> Vec<PathBuf> {
    let stem = name.file_stem().unwrap_or_default();
    let start = [stem.as_bytes(), tag.as_bytes()].concat();
    let is_tagged = |path: &Path| {
        let file = path.file_name().unwrap_or_default().as_bytes();
        file.starts_with(&start)
            && name
                .extension()
                .is_none_or(|wanted| path.extension() == Some(wanted))
    };
    traces_in(name.parent().unwrap_or(name), is_tagged).unwrap_or_default()
}

/// A process never overwrites a trace, so the file that the user names may be an earlier run's.
/// Gives a note for each named file that has such later ones beside it, which are not read.
pub fn later_traces(names: &[PathBuf], inputs: &[Input]) -> Vec<String> {
    let read: HashSet<_> = inputs.iter().map(|input| input.identity).collect();
    let mut notes = Vec::new();
    for name in names {
        if let Some(latest) = latest_unread_beside(name, &read) {
            notes.push(format!(
                "{} is not the only recent trace of that name: a process that ran with it or later wrote {}, which this report leaves out.",
                name.display(),
                latest.path.display()
            ));
        }
    }
    notes
}

/// Gives the latest trace that was written after the one at `name` began, under the same name with a tag, and
/// whose identity is not among those `read`.
fn latest_unread_beside(name: &Path, read: &HashSet<(u64, u64)>) -> Option<Input> {
    let started = inspect(name).ok()?.process.started;
    let beside = [tagged_traces(name, ".pid"), tagged_traces(name, ".rank")].concat();
    let began = UNIX_EPOCH + Duration::from_nanos(started);
    let is_recent = |other: &Input| {
        let modified = fs::metadata(&other.path).and_then(|file| file.modified());
        other.process.started > started || modified.is_ok_and(|time| time > began)
    };
    beside
        .iter()
        .filter_map(|path| inspect(path).ok())
        .filter(|other| is_recent(other) && !read.contains(&other.identity))
        .max_by_key(|other| other.process.started)
}

fn traces_in(folder: &Path, wanted: impl Fn(&Path) -> bool) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in fs::read_dir(Path::new(".").join(folder))? {
        let path = folder.join(entry?.file_name());
        // A rank that met a full disk leaves an empty file, which should not go unmentioned.
        let named_as_trace = path
            .extension()
            .is_some_and(|extension| extension == "trace");
        if wanted(&path) && (is_trace(&path) || named_as_trace && path.is_file()) {
            paths.push(path);
        }
    }
    paths.sort();
    Ok(paths)
}

/// Whether `path` is a regular file that starts as a trace does.
pub fn is_trace(path: &Path) -> bool {
    let mut magic = [0; MAGIC.len()];
    path.is_file()
        && File::open(path)
            .and_then(|mut file| file.read_exact(&mut magic))
            .is_ok()
        && magic == MAGIC
}

fn inspect(path: &Path) -> Result<Input> {
    let found = fs::metadata(path)?;
    ensure!(found.is_file(), "not a regular file");
    ensure!(
        found.len() <= MAX_TRACE_BYTES,
        "{} is more than the {} that a trace may have; cut it with `head -c`",
        text::bytes(found.len()),
        text::bytes(MAX_TRACE_BYTES)
    );
    Ok(Input {
        path: path.to_owned(),
        bytes: found.len(),
        process: Reader::new(File::open(path)?)?.process,
        identity: (found.dev(), found.ino()),
    })
}
