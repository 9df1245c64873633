//! What else the host program has loaded, and how gpumem came to be in it.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::*};

use gpumem_callers::Family;

use super::loaded;

const MPI: u8 = 1;
const RELINKED_MPICH: u8 = 2;
const RDMA: u8 = 4;
const PMIX: u8 = 8;

static IS_PRELOADED: AtomicBool = AtomicBool::new(false);
static FOUND: AtomicU8 = AtomicU8::new(0);
/// The loader's count of loads when the libraries were last looked through.
static LOADS_SEEN: AtomicU64 = AtomicU64::new(0);

pub fn note_preload() {
    IS_PRELOADED.store(true, Release);
}

/// Notes that the program has a relinked MPICH. Version 3.4.1 has no adapter library to be known by.
pub fn note_relinked_mpich() {
    FOUND.fetch_or(MPI | RELINKED_MPICH, AcqRel);
}

#[inline]
pub fn is_preloaded() -> bool {
    IS_PRELOADED.load(Acquire)
}

/// Whether an MPI library or UCX has been loaded. A "yes" is for good.
#[inline]
pub fn has_mpi() -> bool {
    has(MPI)
}

/// Whether a library is loaded by which a peer or a network card can reach device memory outside any stream.
#[inline]
pub fn may_bypass_streams() -> bool {
    has(MPI | RDMA)
}

pub fn has_pmix() -> bool {
    has(PMIX)
}

pub fn has_relinked_mpich() -> bool {
    has(RELINKED_MPICH)
}

pub fn is_preloaded_or_relinked() -> bool {
    is_preloaded() || has_relinked_mpich()
}

#[inline]
fn has(kind: u8) -> bool {
    FOUND.load(Acquire) & kind != 0 || look_through_new_libraries() & kind != 0
}

fn look_through_new_libraries() -> u8 {
    let mut loads = 0;
    loaded::find(|library| {
        loads = library.loads();
        if loads == LOADS_SEEN.load(Acquire) {
            return Some(());
        }
        FOUND.fetch_or(kind_of(library.path()), AcqRel);
        None
    });
    LOADS_SEEN.fetch_max(loads, AcqRel);
    FOUND.load(Acquire)
}

fn kind_of(path: &[u8]) -> u8 {
    let file = loaded::file_name(path);
    // Vendors add a suffix, and wheels a hash.
    let stem = file.split(|byte| b"._-".contains(byte)).next();
    match stem.unwrap_or(file) {
        _ if Family::of_file(file).is_mpi() => MPI,
        b"libibverbs" | b"libfabric" | b"libgdrapi" => RDMA,
        b"libpmix" => PMIX,
        _ if file.starts_with(b"libgpumem-mpich-") => MPI | RELINKED_MPICH,
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_are_known_by_their_file_names() {
        for path in [
            "/opt/lib/libmpi.so.40",
            "libmpi_gnu_123.so.12",
            "/x/libmpich.so.12",
            "/x/libucp-0a1b2c3d.so.0",
        ] {
            assert_eq!(kind_of(path.as_bytes()), MPI, "{path}");
        }
        for path in ["", "/libmpi/libc.so.6", "libmpir.so.23", "libgpumem.so.1"] {
            assert_eq!(kind_of(path.as_bytes()), 0, "{path}");
        }
        assert_eq!(kind_of(b"/x/libibverbs.so.1"), RDMA);
        assert_eq!(kind_of(b"libgpumem-mpich-4.0.so.1"), MPI | RELINKED_MPICH);
    }
}
