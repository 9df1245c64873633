//! Finds out from the stack on whose behalf the driver was called.
//!
//! The answer is a row of the table in `gpumem-callers`. The walk reads only the frames that it needs, and
//! each library is recognised once, by its file name and version (`recognise.rs`).
//!
//! An MPI that is linked into the program counts as the program. A stack that does not show who is asking, or
//! a version that the table lacks, gives [`UNKNOWN`].

mod recognise;

use std::ffi::{CStr, c_void};
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

pub use gpumem_callers::{Caller, Family, Handles, Opens, UNKNOWN};
pub use recognise::{at, has_known_mpich};
use smallvec::SmallVec;

use crate::base::libraries::Listing;
use crate::base::loaded::file_name;
use crate::base::sync::{Map, Mutex, Rank};
use crate::base::unwind::{Frame, Unwinder};

const MAX_FRAMES: usize = 64;
/// UCX's detection and its growth of a staging pool reach the driver through fewer functions than this.
const NEAR_FRAMES: usize = 12;

/// What is known of the loaded libraries, which is learned anew when one is loaded or unloaded.
#[derive(Default)]
struct KnownLibraries {
    unwinder: Unwinder,
    /// The family of each of the unwinder's libraries.
    families: Vec<Family>,
    /// The row of each library that has called, by its first address.
    rows: Map<usize, &'static Caller>,
    /// For a call's address and a function's name, whether the call lies in that function.
    is_in_function: Map<(usize, &'static CStr), bool>,
}

static LISTING: Listing = Listing::new();
static KNOWN: Mutex<Option<KnownLibraries>> = Mutex::new(Rank::Caller, None);

fn with_known<T>(work: impl FnOnce(&mut KnownLibraries) -> T) -> T {
    let loaded = LISTING.list_if_changed();
    let mut known = KNOWN.lock();
    let known = known.get_or_insert_default();
    if let Some(libraries) = loaded.and_then(|loaded| LISTING.put_into_use(loaded)) {
        let names = libraries
            .iter()
            .map(|it| file_name(it.name.as_os_str().as_bytes()));
        known.families = names.map(Family::of_file).collect();
        known.unwinder.set_libraries(libraries);
        known.rows.clear();
        known.is_in_function.clear();
    }
    work(known)
}

impl KnownLibraries {
    /// Shows `visit` the frames beyond gpumem's and CUDA's own, innermost first.
    fn walk(&mut self, mut visit: impl FnMut(Frame, Family) -> ControlFlow<()>) {
        let families = &self.families;
        self.unwinder
            .walk(MAX_FRAMES, |frame| match families[frame.library] {
                Family::Relay => Continue(()),
                family => visit(frame, family),
            });
    }

    /// Gives the index of the calling library, or `None` if the stack does not show who is asking. That is so
    /// where a known library has called other code: a profiler's wrapper would ask for that library, and the
    /// program's callback would not. The innermost frames of the family `passed_over` do not count.
    fn calling_library(&mut self, passed_over: Family) -> Option<usize> {
        let mut found = None;
        self.walk(|frame, family| {
            if family == passed_over && found.is_none() {
                return Continue(());
            }
            let is_innermost = *found.get_or_insert(frame.library) == frame.library;
            match (is_innermost, family) {
                (true, Family::Program) => return Continue(()),
                (true, _) | (false, Family::Program) => {}
                (false, _) => found = None,
            }
            Break(())
        });
        found
    }

    /// Gives the caller's row, or else the first address and the path of a library that is new.
    fn row(&mut self, passed_over: Family) -> Result<&'static Caller, (usize, PathBuf)> {
        let Some(index) = self.calling_library(passed_over) else {
            return Ok(&UNKNOWN);
        };
        let library = &self.unwinder.libraries[index];
        let row = self.rows.get(&library.range.start).copied();
        row.ok_or_else(|| (library.range.start, library.name.clone()))
    }
}

/// Gives the row of whoever made the call that is being handled. The caller may hold no lock.
pub fn identify() -> &'static Caller {
    identify_beyond(Family::Relay)
}

/// As [`identify`], for an allocation or a free, which UCX's hooks pass on whoever has made it.
pub fn identify_allocator() -> &'static Caller {
    identify_beyond(Family::UcxHooks)
}

fn identify_beyond(passed_over: Family) -> &'static Caller {
    with_known(|known| known.row(passed_over)).unwrap_or_else(|(start, path)| {
        let row = recognise::library(path.as_os_str().as_bytes());
        with_known(|known| known.rows.insert(start, row));
        row
    })
}

/// Gives the caller's family alone. Unlike [`identify`], this never needs the dynamic loader.
pub fn family() -> Option<Family> {
    with_known(|known| {
        known
            .calling_library(Family::Relay)
            .map(|index| known.families[index])
    })
}

/// Whether the call comes from an MPI or one of its transports, of any version.
pub fn is_mpi_or_libfabric() -> bool {
    family().is_some_and(|family| family.is_mpi() || family == Family::Libfabric)
}

/// Whether the exported function `name` has led to this call, through a few others at most.
pub fn is_within(name: &'static CStr) -> bool {
    let (mut calls, mut is_found) = (SmallVec::<[usize; NEAR_FRAMES]>::new(), false);
    with_known(|known| {
        known.walk(|frame, _| {
            calls.push(frame.call);
            match calls.len() < NEAR_FRAMES {
                true => Continue(()),
                false => Break(()),
            }
        });
        let recall = |call: usize| known.is_in_function.get(&(call, name));
        is_found = calls.iter().any(|&call| recall(call) == Some(&true));
        calls.retain(|call| !is_found && recall(*call).is_none());
    });
    for call in calls {
        // `dladdr` takes the loader's lock, so it is called under none of ours.
        let is_there = is_in_function(call, name);
        with_known(|known| known.is_in_function.insert((call, name), is_there));
        is_found |= is_there;
    }
    is_found
}

fn is_in_function(code: usize, name: &CStr) -> bool {
    // SAFETY: all-zero is a valid `Dl_info`, and a name in it is a C string of a loaded library.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(code as *const c_void, &mut info);
        !info.dli_sname.is_null() && CStr::from_ptr(info.dli_sname) == name
    }
}
