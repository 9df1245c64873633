//! The functions of `gsan.h` that allocate and free. The submodules have the header's other functions.

pub mod configure;
pub mod describe;
pub mod pluggable;
pub mod share;

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::guard::required;
use super::native::status::{gpumem_status_t, status};
use super::shared::unless_shut_down;
use crate::base::error::{Result, invalid};
use crate::base::process;
use crate::driver::{StreamRef, devices};
use crate::interpose::startup;
use crate::triton::gsan::allocation;
use crate::triton::gsan::layout::Pool;

/// A `GPUMEM_GSAN_POOL_` constant.
pub type gpumem_gsan_pool_t = c_int;

pub const GPUMEM_GSAN_POOL_NORMAL: gpumem_gsan_pool_t = 0;
/// The pool for memory in which each byte is written at most once. It needs Triton 3.9 or later.
pub const GPUMEM_GSAN_POOL_WRITE_ONCE: gpumem_gsan_pool_t = 1;

fn pool_from(pool: gpumem_gsan_pool_t) -> Result<Pool> {
    match pool {
        GPUMEM_GSAN_POOL_NORMAL => Ok(Pool::Normal),
        GPUMEM_GSAN_POOL_WRITE_ONCE => Ok(Pool::WriteOnce),
        _ => Err(invalid!("{pool} is not a GPUMEM_GSAN_POOL_ constant")),
    }
}

fn allocate(size: usize, device: c_int, stream: *mut c_void, pool: Pool) -> Result<*mut c_void> {
    if size == 0 {
        return Ok(null_mut());
    }
    startup::start()?;
    let stream = StreamRef(stream as usize);
    let address = allocation::allocate(size, devices::check(device)?, stream, pool)?;
    Ok(address as *mut c_void)
}

fn free(ptr: *mut c_void, stream: *mut c_void) -> Result<()> {
    if ptr.is_null() {
        return Ok(());
    }
    process::refuse_in_forked_child()?;
    unless_shut_down(allocation::free(ptr as usize, StreamRef(stream as usize)))
}

/// Maps real memory and its shadow. The shadow is zero for work queued on `stream` (a `CUstream`
/// of `device`, or NULL) from now on. A size of 0 gives NULL. The first success freezes the
/// configuration.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_alloc(
    ptr: Option<&mut *mut c_void>,
    size: usize,
    device: c_int,
    stream: *mut c_void,
    pool: gpumem_gsan_pool_t,
) -> gpumem_status_t {
    status("gpumem_gsan_alloc", || {
        let ptr = required(ptr, "ptr")?;
        *ptr = null_mut();
        *ptr = allocate(size, device, stream, pool_from(pool)?)?;
        Ok(())
    })
}

/// Waits for `stream`, then unmaps an allocation or an import. If the wait fails, or the stream is
/// being captured, the memory stays. NULL is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_free(ptr: *mut c_void, stream: *mut c_void) -> gpumem_status_t {
    status("gpumem_gsan_free", || free(ptr, stream))
}

/// Waits for each device that has runtime state, and makes that state new again. The configuration
/// stays frozen. Returns `GPUMEM_ERR_INVALID_ARGUMENT` while an allocation or an import is live.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_reset() -> gpumem_status_t {
    status("gpumem_gsan_reset", || {
        process::refuse_in_forked_child()?;
        allocation::reset()
    })
}
