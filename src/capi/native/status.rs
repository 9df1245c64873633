//! The native API's return codes.

use std::ffi::c_int;

use crate::base::error::{Error, Result};
use crate::capi::guard::guard;
use crate::driver::sys;

/// `GPUMEM_SUCCESS` or a `GPUMEM_ERR_` code. After a failure `gpumem_last_error` has the cause.
pub type gpumem_status_t = c_int;

pub const GPUMEM_SUCCESS: gpumem_status_t = 0;
pub const GPUMEM_ERR_INVALID_ARGUMENT: gpumem_status_t = 1;
pub const GPUMEM_ERR_OUT_OF_MEMORY: gpumem_status_t = 2;
/// There is no driver or no GPU, or this process was forked from one that had used CUDA.
pub const GPUMEM_ERR_NO_DEVICE: gpumem_status_t = 3;
/// A call of the CUDA driver failed.
pub const GPUMEM_ERR_DRIVER: gpumem_status_t = 4;
/// The operation is not possible with this memory, device or driver.
pub const GPUMEM_ERR_UNSUPPORTED: gpumem_status_t = 5;
/// The handle's buffer has been freed or remapped.
pub const GPUMEM_ERR_STALE_HANDLE: gpumem_status_t = 6;
/// The other process is gone, does not answer, or refused.
pub const GPUMEM_ERR_PEER: gpumem_status_t = 7;
/// A documented limit was reached.
pub const GPUMEM_ERR_LIMIT: gpumem_status_t = 8;
/// A system call failed.
pub const GPUMEM_ERR_SYSTEM: gpumem_status_t = 9;
/// gpumem has met a bug of its own.
pub const GPUMEM_ERR_INTERNAL: gpumem_status_t = 10;

/// Runs the body of the native function `name`, and gives its outcome as a status code.
#[inline(always)]
pub fn status(name: &str, body: impl FnOnce() -> Result<()>) -> gpumem_status_t {
    guard(name, body).map_or_else(code_of, |()| GPUMEM_SUCCESS)
}

#[cold]
fn code_of(error: Error) -> gpumem_status_t {
    match error {
        Error::InvalidArgument(_) => GPUMEM_ERR_INVALID_ARGUMENT,
        Error::OutOfMemory(_) => GPUMEM_ERR_OUT_OF_MEMORY,
        Error::NoDevice(_) => GPUMEM_ERR_NO_DEVICE,
        Error::Driver { code, .. } => match code {
            sys::CUDA_ERROR_OUT_OF_MEMORY => GPUMEM_ERR_OUT_OF_MEMORY,
            _ => GPUMEM_ERR_DRIVER,
        },
        Error::Unsupported(_) => GPUMEM_ERR_UNSUPPORTED,
        Error::StaleHandle => GPUMEM_ERR_STALE_HANDLE,
        Error::Peer(_) => GPUMEM_ERR_PEER,
        Error::Limit(_) => GPUMEM_ERR_LIMIT,
        Error::System { .. } => GPUMEM_ERR_SYSTEM,
        Error::Internal(_) => GPUMEM_ERR_INTERNAL,
    }
}
