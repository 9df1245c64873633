//! `bindings.h`: what a language binding needs that has no CUDA library of its own.

use std::ffi::{c_int, c_void};

use super::guard::{guard, required};
use super::native::status::{gpumem_status_t, status};
use super::shared::unless_shut_down;
use crate::alloc::nccl;
use crate::base::error::{Result, invalid};
use crate::driver::sys::CU_STREAM_LEGACY;
use crate::driver::{Context, StreamRef, copy, devices};
use crate::interpose::startup;
use crate::triton::context;

/// Runs `work` with a context of `device` current.
fn on_device<T>(device: c_int, work: impl FnOnce() -> Result<T>) -> Result<T> {
    startup::start()?;
    let _entered = context::enter(devices::check(device)?)?;
    work()
}

fn allocate(size: usize, device: c_int) -> Result<*mut c_void> {
    Ok(on_device(device, || nccl::allocate(size))? as *mut c_void)
}

fn free(ptr: *mut c_void, device: c_int) -> Result<()> {
    if ptr.is_null() {
        return Ok(());
    }
    unless_shut_down(on_device(device, || {
        Context::synchronize_current()?;
        nccl::free(ptr as usize)
    }))
}

/// Gives the device of this thread's context, or 0 if the thread has none.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_current_device(device: Option<&mut c_int>) -> gpumem_status_t {
    status("gpumem_current_device", || {
        let device = required(device, "device")?;
        startup::start()?;
        *device = devices::current()?.0;
        Ok(())
    })
}

/// Waits for all work on the device, as `cudaDeviceSynchronize` does.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_device_synchronize(device: c_int) -> gpumem_status_t {
    status("gpumem_device_synchronize", || {
        on_device(device, Context::synchronize_current)
    })
}

/// Waits for the device, copies `size` bytes between host or device addresses, and waits for that copy.
///
/// # Safety
/// An address in host memory is valid for `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_copy(
    to: *mut c_void,
    from: *const c_void,
    size: usize,
    device: c_int,
) -> gpumem_status_t {
    status("gpumem_copy", || match size {
        0 => Ok(()),
        _ if to.is_null() || from.is_null() => Err(invalid!("an address is NULL")),
        _ => on_device(device, || {
            Context::synchronize_current()?;
            // SAFETY: the caller vouches for the addresses.
            unsafe {
                copy::copy_on(
                    StreamRef(CU_STREAM_LEGACY),
                    to as usize,
                    from as usize,
                    size,
                )
            }
        }),
    })
}

/// Allocates as `ncclMemAlloc` does, but on `device`, whichever device is current.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_block_alloc(
    ptr: Option<&mut *mut c_void>,
    size: usize,
    device: c_int,
) -> gpumem_status_t {
    status("gpumem_block_alloc", || {
        let ptr = required(ptr, "ptr")?;
        *ptr = std::ptr::null_mut();
        *ptr = allocate(size, device)?;
        Ok(())
    })
}

/// Waits for `device`, since frameworks rely on the wait in `cudaFree`, and frees as `ncclMemFree` does.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_block_free(ptr: *mut c_void, device: c_int) -> gpumem_status_t {
    status("gpumem_block_free", || free(ptr, device))
}

/// As `gpumem_block_alloc`, for PyTorch's `CUDAPluggableAllocator`. Returns NULL on failure.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_torch_alloc(
    size: usize,
    device: c_int,
    _stream: *mut c_void,
) -> *mut c_void {
    guard("gpumem_torch_alloc", || allocate(size, device)).unwrap_or(std::ptr::null_mut())
}

/// As `gpumem_block_free`, for PyTorch's `CUDAPluggableAllocator`.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_torch_free(
    ptr: *mut c_void,
    _size: usize,
    device: c_int,
    _stream: *mut c_void,
) {
    let _ = guard("gpumem_torch_free", || free(ptr, device));
}
