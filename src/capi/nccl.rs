//! NCCL's allocator, with stock NCCL's return codes.

use std::ffi::{c_int, c_void};

use super::guard::{guard, required};
use crate::alloc::{heap, nccl};
use crate::base::error::{Error, Result};
use crate::interpose::startup;

const SUCCESS: c_int = 0;
const UNHANDLED_CUDA_ERROR: c_int = 1;
const INTERNAL_ERROR: c_int = 3;

#[inline(always)]
fn result(name: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    match guard(name, body) {
        Ok(()) => SUCCESS,
        Err(Error::Internal(_)) => INTERNAL_ERROR,
        Err(_) => UNHANDLED_CUDA_ERROR,
    }
}

/// Allocates memory on the current device that reads as zero and that NCCL can register.
/// Size 0 gives NULL. Returns 0 (`ncclSuccess`), or 1 (`ncclUnhandledCudaError`) if `ptr` is NULL or
/// the memory cannot be had.
#[unsafe(no_mangle)]
pub extern "C" fn ncclMemAlloc(ptr: Option<&mut *mut c_void>, size: usize) -> c_int {
    result("ncclMemAlloc", || {
        let ptr = required(ptr, "ptr")?;
        startup::start()?;
        *ptr = nccl::allocate(size)? as *mut c_void;
        Ok(())
    })
}

/// Frees memory from gpumem's or stock NCCL's `ncclMemAlloc`, without waiting for the GPU.
/// Returns 0, for NULL too, or 1 for any other pointer.
#[unsafe(no_mangle)]
pub extern "C" fn ncclMemFree(ptr: *mut c_void) -> c_int {
    result("ncclMemFree", || {
        if ptr.is_null() {
            return Ok(());
        }
        startup::start()?;
        heap::refuse_whole_free(ptr as usize)?;
        nccl::free(ptr as usize)
    })
}
