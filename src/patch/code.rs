//! Changes the fields of stubs that other threads may be running.

use std::ffi::c_void;
use std::ops::Range;

use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::param::page_size;

use crate::base::error::{Error, Result};

const AS_CODE: MprotectFlags = MprotectFlags::READ.union(MprotectFlags::EXEC);
const REFUSED: &str = "the driver's code cannot be changed";

#[derive(Clone, Copy)]
pub struct Edit {
    pub field: usize,
    pub value: u32,
}

fn pages_of(edits: &[Edit]) -> Option<Range<usize>> {
    let fields = || edits.iter().map(|edit| edit.field);
    let page = page_size();
    Some(fields().min()? / page * page..(fields().max()? + 4).next_multiple_of(page))
}

/// Writes the edits into code that other threads may be running. A failure may leave some of them done.
///
/// # Safety
/// The fields are recognised stubs', and each value names a slot that holds a fitting function.
pub unsafe fn apply(edits: &mut [Edit]) -> Result<()> {
    const CACHE_LINE: usize = 64;
    let can_be_stored =
        |edit: &Edit| cfg!(target_arch = "x86_64") && !(edit.field + 3).is_multiple_of(CACHE_LINE);
    edits.sort_unstable_by_key(|edit| (can_be_stored(edit), edit.field));
    let (copied, _stored) = edits.split_at(edits.partition_point(|edit| !can_be_stored(edit)));
    // SAFETY: the caller's promise.
    unsafe {
        replace_pages(copied)?;
        #[cfg(target_arch = "x86_64")]
        store(_stored)?;
    }
    Ok(())
}

/// Stores the upper half of each field, which a running thread sees whole or not at all.
///
/// # Safety
/// As [`apply`], and no upper half crosses a cache line.
#[cfg(target_arch = "x86_64")]
unsafe fn store(edits: &[Edit]) -> Result<()> {
    let Some(pages) = pages_of(edits) else {
        return Ok(());
    };
    // SAFETY: the pages are the driver's code, which stays executable throughout.
    let protect = |access| unsafe { mm::mprotect(pages.start as *mut c_void, pages.len(), access) };
    protect(AS_CODE | MprotectFlags::WRITE).map_err(Error::system(REFUSED))?;
    for Edit { field, value } in edits {
        // SAFETY: the caller's promise; the two bytes are in one cache line, and writable now.
        unsafe {
            std::arch::asm!("xchg word ptr [{}], {:x}", in(reg) *field + 2, inout(reg) *value >> 16 => _);
        }
    }
    // A security policy may refuse this for modified pages; they then stay as they are, and work.
    let _ = protect(AS_CODE);
    Ok(())
}

/// Replaces each page by a changed copy: the kernel takes the old page from every core before any
/// can fetch from the new one. Arm lets no `adrp` change in another way while a core may run it.
///
/// # Safety
/// As [`apply`], and the edits are in order of address.
unsafe fn replace_pages(edits: &[Edit]) -> Result<()> {
    let page = page_size();
    let runs = edits.chunk_by(|one, next| next.field / page <= one.field / page + 1);
    for (run, pages) in runs.filter_map(|run| Some((run, pages_of(run)?))) {
        let (original, size) = (pages.start as *mut c_void, pages.len());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the copy is new memory of that size, which holds every field of the run. It
        // differs from the code that it replaces only as the caller promises.
        unsafe {
            let copy = mm::mmap_anonymous(std::ptr::null_mut(), size, access, MapFlags::PRIVATE)
                .map_err(Error::system(REFUSED))?;
            copy.copy_from_nonoverlapping(original, size);
            for Edit { field, value } in run {
                copy.add(field - pages.start)
                    .cast::<u32>()
                    .write_unaligned(*value);
            }
            sync_instructions(copy, size);
            mm::mprotect(copy, size, AS_CODE)
                .and_then(|()| mm::mremap_fixed(copy, size, size, MremapFlags::MAYMOVE, original))
                .inspect_err(|_| _ = mm::munmap(copy, size))
                .map_err(Error::system(REFUSED))?;
            // An instruction cache may be indexed by the virtual address, which has just changed.
            sync_instructions(original, size);
        }
    }
    Ok(())
}

/// # Safety
/// The range is mapped.
unsafe fn sync_instructions(start: *mut c_void, size: usize) {
    unsafe extern "C" {
        fn __clear_cache(start: *mut c_void, end: *mut c_void);
    }
    // SAFETY: the caller's promise. On x86-64 this does nothing.
    unsafe { __clear_cache(start, start.add(size)) }
}
