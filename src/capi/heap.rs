//! The functions of `heap.h`.

use std::ffi::c_void;

use crate::alloc::heap::Heap;
use crate::base::error::Result;
use crate::base::process;
use crate::capi::guard::required;
use crate::capi::native::status::{gpumem_status_t, status};
use crate::interpose::startup;

/// One `ncclMemAlloc` block that holds many buffers. Ranks that make the same calls in the same
/// order get the same offsets. Threads may share it. A call that fails changes nothing.
pub struct gpumem_heap_t(Heap);

/// Where a heap is, and how much of it is in use.
#[repr(C)]
pub struct gpumem_heap_info_t {
    /// The start of the heap's block, which is the address to register with NCCL or to export.
    pub base: *mut c_void,
    pub size: usize,
    pub buffers: usize,
    /// The sum of the buffers' rounded sizes.
    pub used_bytes: usize,
}

#[inline]
fn usable(heap: Option<&gpumem_heap_t>) -> Result<&Heap> {
    process::refuse_in_forked_child()?;
    Ok(&required(heap, "heap")?.0)
}

/// Makes a heap of `size` bytes, rounded up to 4,096, on the current device. It never grows.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_heap_create(
    heap: Option<&mut *mut gpumem_heap_t>,
    size: usize,
) -> gpumem_status_t {
    status("gpumem_heap_create", || {
        let heap = required(heap, "heap")?;
        startup::start()?;
        *heap = Box::into_raw(Box::new(gpumem_heap_t(Heap::new(size)?)));
        Ok(())
    })
}

/// Frees the block as `ncclMemFree` does, with any buffers in it. NULL is ignored.
///
/// # Safety
/// No other call uses the heap meanwhile, nor after this one has succeeded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_heap_destroy(heap: *mut gpumem_heap_t) -> gpumem_status_t {
    status("gpumem_heap_destroy", || {
        // SAFETY: the pointer is NULL or from `gpumem_heap_create`, and this is its last use.
        unsafe { destroy(heap, |heap| usable(Some(heap))?.release()) }
    })
}

/// Drops the object behind a C handle, unless the handle is NULL or `release` fails.
///
/// # Safety
/// The handle is NULL or from `Box::into_raw`, and nothing else uses it.
pub(super) unsafe fn destroy<T>(
    handle: *mut T,
    release: impl FnOnce(&mut T) -> Result<()>,
) -> Result<()> {
    // SAFETY: as the caller promises.
    unsafe {
        if let Some(object) = handle.as_mut() {
            release(object)?;
            drop(Box::from_raw(handle));
        }
    }
    Ok(())
}

/// Allocates at the lowest offset that fits and is a multiple of `alignment`: a power of two, or 0
/// for 4,096. The size is rounded up to the alignment, or to 4,096 if that is less. Size 0 gives
/// NULL. A full heap gives `GPUMEM_ERR_OUT_OF_MEMORY`.
///
/// The buffer is not cleared. The heap starts as `ncclMemAlloc` memory does, as zero by default,
/// and from then on each byte keeps what was last written to it, through frees and reuse.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_heap_alloc(
    heap: Option<&gpumem_heap_t>,
    size: usize,
    alignment: usize,
    ptr: Option<&mut *mut c_void>,
) -> gpumem_status_t {
    status("gpumem_heap_alloc", || {
        let ptr = required(ptr, "ptr")?;
        *ptr = usable(heap)?.allocate(size, alignment)? as *mut c_void;
        Ok(())
    })
}

/// Makes the buffer's bytes available at once, without waiting for the GPU: all work on it, peers'
/// too, must have ended or be ordered before the next owner's. NULL is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_heap_free(
    heap: Option<&gpumem_heap_t>,
    ptr: *mut c_void,
) -> gpumem_status_t {
    status("gpumem_heap_free", || match (usable(heap)?, ptr as usize) {
        (_, 0) => Ok(()),
        (heap, address) => heap.free(address),
    })
}

/// Gives the offset of any address in the heap. Add it to a peer's mapped base to get the peer's buffer.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_heap_offset(
    heap: Option<&gpumem_heap_t>,
    ptr: *const c_void,
    offset: Option<&mut usize>,
) -> gpumem_status_t {
    status("gpumem_heap_offset", || {
        *required(offset, "offset")? = usable(heap)?.offset_of(ptr as usize)?;
        Ok(())
    })
}

/// Says where the heap is and how much of it is in use.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_heap_get_info(
    heap: Option<&gpumem_heap_t>,
    info: Option<&mut gpumem_heap_info_t>,
) -> gpumem_status_t {
    status("gpumem_heap_get_info", || {
        let heap = usable(heap)?;
        let (buffers, used_bytes) = heap.usage();
        *required(info, "info")? = gpumem_heap_info_t {
            base: heap.range().start as *mut c_void,
            size: heap.range().len(),
            buffers,
            used_bytes,
        };
        Ok(())
    })
}
