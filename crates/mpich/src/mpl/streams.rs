//! Host functions on a user's stream, and plain copies.

use std::ffi::{c_int, c_void};

use gpumem_cuda_types::{
    CU_STREAM_PER_THREAD, CUDA_ERROR_INVALID_HANDLE, CUDA_ERROR_INVALID_VALUE, CUDA_ERROR_NO_DEVICE,
};

use crate::abi::{HostFn, PointerAttr, Stream};
use crate::driver::{Driver, succeeded};
use crate::error::{Result, guard, mpl_call, null_argument, required};

/// Queues a host function, and returns CUDA's code as MPL's own back end does. MPICH ignores that code, so a
/// failure is logged too.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_launch_hostfn(
    stream: Stream,
    function: Option<HostFn>,
    data: *mut c_void,
) -> c_int {
    guard(CUDA_ERROR_INVALID_VALUE, || {
        let function = function.ok_or_else(|| null_argument("MPL_gpu_launch_hostfn: fn"))?;
        let Ok(driver) = Driver::ready() else {
            return Ok(CUDA_ERROR_NO_DEVICE);
        };
        // SAFETY: the caller's contract.
        let code = unsafe { (driver.launch_host_fn)(stream, function, data) };
        let _ = succeeded("cuLaunchHostFunc", code);
        Ok(code)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_stream_is_valid(stream: Stream) -> bool {
    guard(false, || {
        // SAFETY: the caller's contract.
        Ok(unsafe { (Driver::ready()?.query)(stream) } != CUDA_ERROR_INVALID_HANDLE)
    })
}

/// # Safety
/// Both ranges are valid host or device memory.
unsafe fn copy(to: *mut c_void, from: *const c_void, size: usize) -> Result {
    let driver = Driver::ready()?;
    let stream = CU_STREAM_PER_THREAD as Stream;
    // SAFETY: the caller's contract.
    unsafe {
        succeeded("cuMemcpyAsync", (driver.copy)(to, from, size, stream))?;
        succeeded("cuStreamSynchronize", (driver.synchronize)(stream))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_fast_memcpy(
    from: *const c_void,
    _from_attr: *mut PointerAttr,
    to: *mut c_void,
    _to_attr: *mut PointerAttr,
    size: usize,
) -> c_int {
    // SAFETY: the caller's contract.
    mpl_call(|| unsafe { copy(to, from, size) })
}

/// Finishes the copy before it returns: with CUDA a request is one `int`, too small for an event.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_imemcpy(
    to: *mut c_void,
    from: *const c_void,
    size: usize,
    _device: c_int,
    _direction: c_int,
    _engine: c_int,
    _request: *mut c_int,
    _commit: bool,
) -> c_int {
    // SAFETY: the caller's contract.
    mpl_call(|| unsafe { copy(to, from, size) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_test(_request: *mut c_int, completed: *mut c_int) -> c_int {
    mpl_call(|| {
        // SAFETY: the caller's contract.
        *unsafe { required(completed, "MPL_gpu_test: completed") }? = 1;
        Ok(())
    })
}
