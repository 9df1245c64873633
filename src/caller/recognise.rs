//! Finds a library's row by its file name and the version that it exports, never by searching its contents.

use std::ffi::{CStr, CString, c_char, c_int, c_uint};
use std::mem::transmute;

use gpumem_callers::{Caller, Family, UNKNOWN, Version, version_in};

use crate::base::loaded::{self, file_name};
use crate::base::symbols::definition_seen_by;

/// MPICH's `MPI_MAX_LIBRARY_VERSION_STRING`, which is the largest of any MPI.
const VERSION_TEXT_BYTES: usize = 8192;

/// Gives the row of the library that holds `code`. The caller may hold no lock.
pub fn at(code: usize) -> &'static Caller {
    let holds_code =
        |record: &loaded::Record| record.addresses().is_some_and(|it| it.contains(&code));
    let path = loaded::find(|record| holds_code(record).then(|| record.path().to_vec()));
    path.map_or(&UNKNOWN, |path| library(&path))
}

/// Gives the row of the loaded library at `path`. The caller may hold no lock.
pub fn library(path: &[u8]) -> &'static Caller {
    let family = Family::of_file(file_name(path));
    let version = match family {
        Family::Mpich => return mpi_version_text(path).map_or(&UNKNOWN, |it| Caller::of_mpi(&it)),
        Family::Ucx => version_of_family(family, ucx_version),
        Family::Libfabric => version_of_family(family, libfabric_version),
        Family::OpenMpi => open_mpi_version(path),
        _ => None,
    };
    let row = Caller::find(family, version);
    log::debug!("{} is {family:?} {version:?}: {row}", path.escape_ascii());
    row
}

/// Whether the process has an MPICH of a version in the table. The caller may hold no lock.
pub fn has_known_mpich() -> bool {
    let mut paths = paths_of(Family::Mpich).into_iter();
    paths.any(|path| library(&path).family == Family::Mpich)
}

fn paths_of(family: Family) -> Vec<Vec<u8>> {
    let mut paths = Vec::new();
    loaded::find(|record| {
        if Family::of_file(file_name(record.path())) == family {
            paths.push(record.path().to_vec());
        }
        None::<()>
    });
    paths
}

fn symbol(path: &[u8], name: &CStr) -> Option<usize> {
    definition_seen_by(&CString::new(path).ok()?, name)
}

/// Gives the version on which the family's loaded libraries agree, or `None` if they differ. All are asked,
/// because a transport's module does not link the library that has the version.
fn version_of_family(family: Family, ask: fn(&[u8]) -> Option<Version>) -> Option<Version> {
    let paths = paths_of(family);
    let mut versions = paths.iter().filter_map(|path| ask(path));
    let first = versions.next()?;
    versions.all(|other| other == first).then_some(first)
}

fn ucx_version(path: &[u8]) -> Option<Version> {
    type Function = extern "C" fn(&mut c_uint, &mut c_uint, &mut c_uint);
    // SAFETY: this is that function's signature in every release.
    let get = unsafe { transmute::<usize, Function>(symbol(path, c"ucp_get_version")?) };
    let (mut major, mut minor) = (0, 0);
    get(&mut major, &mut minor, &mut 0);
    Some((major, minor))
}

fn libfabric_version(path: &[u8]) -> Option<Version> {
    // SAFETY: this is that function's signature in every release.
    let get = unsafe { transmute::<usize, extern "C" fn() -> u32>(symbol(path, c"fi_version")?) };
    let version = get();
    Some((version >> 16, version & 0xffff))
}

fn open_mpi_version(path: &[u8]) -> Option<Version> {
    let text = symbol(path, c"opal_version_string")? as *const c_char;
    // SAFETY: the symbol is a C string, in a library that the caller's stack keeps loaded.
    version_in(unsafe { CStr::from_ptr(text) }.to_str().ok()?)
}

fn mpi_version_text(path: &[u8]) -> Option<String> {
    type Function = extern "C" fn(*mut u8, &mut c_int) -> c_int;
    // SAFETY: the MPI standard gives this signature, and allows the call at any time.
    let get = unsafe { transmute::<usize, Function>(symbol(path, c"PMPI_Get_library_version")?) };
    let mut text = vec![0; VERSION_TEXT_BYTES + 1];
    get(text.as_mut_ptr(), &mut 0);
    Some(
        CStr::from_bytes_until_nul(&text)
            .ok()?
            .to_string_lossy()
            .into(),
    )
}
