//! The loaded program and libraries, as an unwinder and a later reader need them.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use gpumem_trace_format::Binary;
use libc::{PT_GNU_EH_FRAME, PT_LOAD, PT_NOTE};

use super::loaded::{self, Record};

/// The version and the pointer encoding with which every linker starts `.eh_frame_hdr`.
const FRAME_INDEX_START: [u8; 2] = [1, 0x1b];
const NT_GNU_BUILD_ID: usize = 3;

pub struct Library {
    pub range: Range<usize>,
    pub bias: usize,
    /// `.eh_frame_hdr` and `.eh_frame`, which are readable only while the library is loaded.
    pub frame_tables: Option<[Range<usize>; 2]>,
    /// The library's path, which is empty for the program.
    pub name: PathBuf,
    build_id: Vec<u8>,
}

/// Keeps one user's list of libraries current, by the loader's count of loads and unloads when it was made.
pub struct Listing(AtomicU64);

pub struct Loaded {
    generation: u64,
    libraries: Vec<Library>,
}

impl Listing {
    pub const fn new() -> Listing {
        Listing(AtomicU64::new(0))
    }

    /// Lists the loaded libraries, unless none has come or gone since the list that is in use.
    pub fn list_if_changed(&self) -> Option<Loaded> {
        let (known, mut libraries) = (self.0.load(Relaxed), Vec::new());
        let mut generation = known;
        loaded::find(|record| {
            generation = record.loads() + record.unloads();
            if generation == known {
                return Some(());
            }
            libraries.extend(Library::new(record));
            None
        });
        (!libraries.is_empty()).then_some(Loaded {
            generation,
            libraries,
        })
    }

    /// Gives the libraries by address, unless another thread has put a newer list into use.
    pub fn put_into_use(&self, mut loaded: Loaded) -> Option<Vec<Library>> {
        loaded.libraries.sort_by_key(|library| library.range.start);
        let is_newest = self.0.fetch_max(loaded.generation, Relaxed) < loaded.generation;
        is_newest.then_some(loaded.libraries)
    }
}

impl Library {
    fn new(record: &Record) -> Option<Library> {
        let segments = |kind| record.segments(kind).map(|segment| segment.range);
        let load_with = |address| segments(PT_LOAD).find(|load| load.contains(&address));
        let bytes = |range: Range<usize>| {
            let is_loaded = range.end <= load_with(range.start)?.end;
            // SAFETY: the range lies in a loaded segment.
            is_loaded.then(|| unsafe {
                std::slice::from_raw_parts(range.start as *const u8, range.len())
            })
        };
        let frame_tables = segments(PT_GNU_EH_FRAME).find_map(|index| {
            let pointer = bytes(index.clone())?
                .strip_prefix(&FRAME_INDEX_START)?
                .get(2..6)?;
            let distance = i32::from_ne_bytes(pointer.try_into().ok()?);
            let start = (index.start + 4).wrapping_add_signed(distance as isize);
            Some([index, start..load_with(start)?.end])
        });
        let build_id = segments(PT_NOTE).find_map(|notes| build_id(bytes(notes)?));
        Some(Library {
            range: record.addresses()?,
            bias: record.bias(),
            frame_tables,
            name: OsStr::from_bytes(record.path()).into(),
            build_id: build_id.unwrap_or_default().into(),
        })
    }

    pub fn describe(&self) -> Binary {
        let is_program = self.name.as_os_str().is_empty();
        let path = match is_program {
            true => std::env::current_exe(),
            false => std::path::absolute(&self.name),
        };
        let path = path.unwrap_or_default();
        let file = path.metadata().ok();
        Binary {
            is_program,
            file_bytes: file.as_ref().map_or(0, |file| file.len()),
            modified: file.map_or(0, |file| file.mtime() as u64),
            build_id: self.build_id.clone(),
            path: path.to_string_lossy().into(),
        }
    }
}

fn build_id(mut notes: &[u8]) -> Option<&[u8]> {
    loop {
        let word = |at: usize| Some(u32::from_ne_bytes(*notes.get(at..)?.first_chunk()?) as usize);
        let (name_bytes, content_bytes, kind) = (word(0)?, word(4)?, word(8)?);
        let content = 12 + name_bytes.next_multiple_of(4);
        if kind == NT_GNU_BUILD_ID && notes.get(12..content)? == b"GNU\0" {
            return notes.get(content..content + content_bytes);
        }
        notes = notes.get(content + content_bytes.next_multiple_of(4)..)?;
    }
}
