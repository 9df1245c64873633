//! Sharing a buffer between the ranks of a node.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::abi::{IpcHandle, MPL_SUCCESS, PointerAttr};
use crate::driver;
use crate::error::{check, fail, mpl_call};
use crate::frees::{self, Buffer};
use crate::gpumem::{
    MAP_FOREVER, MAP_HELD, PointerInfo, gpumem_buffer_bounds, gpumem_ipc_export, gpumem_ipc_map,
    gpumem_ipc_unmap, gpumem_pointer_query,
};

/// Whether MPICH maps for each message and leaves all unmapping to the back end. Counting such maps would
/// leave gpumem waiting for unmaps that never come.
pub static NEVER_UNMAPS: AtomicBool = AtomicBool::new(false);

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MPL_gpu_ipc_handle_create(
    ptr: *const c_void,
    _attr: *mut PointerInfo,
    handle: *mut IpcHandle,
) -> c_int {
    mpl_call(|| {
        // CUDA wants every importer to let go of pool memory before the exporter frees it, and
        // MPICH does not say when it has finished with a mapping.
        if driver::is_pooled(ptr) {
            return Err(fail(&format!(
                "MPICH cannot share {ptr:p}: it is stream-ordered (cudaMallocAsync) memory of the driver's; set GPUMEM_POOL=on, or use cudaMalloc or ncclMemAlloc, or MPICH 4.3 or later, which copies it through the host"
            )));
        }
        let (mut base, mut size, mut info) = (null_mut(), 0, PointerInfo::default());
        // SAFETY: gpumem checks `handle`, and the other results go to locals.
        unsafe {
            check(gpumem_ipc_export(ptr, handle))?;
            check(gpumem_buffer_bounds(ptr, &mut base, &mut size))?;
            check(gpumem_pointer_query(ptr, &mut info))?;
        }
        frees::note_export(Buffer {
            base: base as usize,
            size,
            device: info.device,
        })
    })
}

/// Does nothing: a handle owns nothing, and ends when its buffer is freed. Ending it sooner would break other
/// messages in flight, which carry the same handle.
#[unsafe(no_mangle)]
extern "C" fn MPL_gpu_ipc_handle_destroy(_ptr: *const c_void, _attr: *mut PointerAttr) -> c_int {
    MPL_SUCCESS
}

/// Maps a peer's buffer, and holds the mapping until the exporter frees it. MPICH unmaps late or never, and
/// its RMA windows go on using an address that its cache has unmapped.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MPL_gpu_ipc_handle_map(
    handle: *const IpcHandle,
    device: c_int,
    ptr: *mut *mut c_void,
) -> c_int {
    let flags = if NEVER_UNMAPS.load(Ordering::Relaxed) {
        MAP_FOREVER
    } else {
        MAP_HELD
    };
    // SAFETY: gpumem checks the caller's pointers.
    mpl_call(|| check(unsafe { gpumem_ipc_map(handle, device, flags, ptr, null_mut()) }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_ipc_handle_unmap(ptr: *mut c_void) -> c_int {
    if NEVER_UNMAPS.load(Ordering::Relaxed) {
        return MPL_SUCCESS;
    }
    // SAFETY: gpumem checks the caller's pointer.
    mpl_call(|| check(unsafe { gpumem_ipc_unmap(ptr) }))
}
