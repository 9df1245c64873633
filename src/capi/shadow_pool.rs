//! The functions of `shadow_pool.h`.

use std::ffi::c_void;

use crate::alloc::shadow_pool::ShadowPool;
use crate::base::error::Result;
use crate::base::process;
use crate::capi::guard::required;
use crate::capi::heap::destroy;
use crate::capi::native::status::{gpumem_status_t, status};
use crate::driver::StreamRef;
use crate::interpose::startup;

/// Stream-ordered device objects, each with a twin in host memory. Threads may share it.
///
/// A `stream` is a `cudaStream_t` or `CUstream` of the pool's context that is not being captured.
/// NULL is the legacy default stream. An allocation or free that fails changes nothing.
pub struct gpumem_shadow_pool_t(ShadowPool);

/// What a pool holds.
#[repr(C)]
pub struct gpumem_shadow_pool_info_t {
    pub objects: usize,
    /// The number of device allocations, where a large object has one to itself.
    pub pages: usize,
    /// The sum of the pages' sizes.
    pub device_bytes: usize,
}

fn usable(pool: Option<&gpumem_shadow_pool_t>) -> Result<&ShadowPool> {
    process::refuse_in_forked_child()?;
    Ok(&required(pool, "pool")?.0)
}

/// Makes an empty pool in the current context, or else in the current device's primary context.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_shadow_pool_create(
    pool: Option<&mut *mut gpumem_shadow_pool_t>,
) -> gpumem_status_t {
    status("gpumem_shadow_pool_create", || {
        let pool = required(pool, "pool")?;
        startup::start()?;
        *pool = Box::into_raw(Box::new(gpumem_shadow_pool_t(ShadowPool::new()?)));
        Ok(())
    })
}

/// Frees the pool. If objects are still live, it waits for the context's work as `cudaFree` does,
/// and frees them too. That wait would invalidate any open capture, so it gives
/// `GPUMEM_ERR_UNSUPPORTED` if gpumem knows of one. NULL is ignored. After a failure, call it again.
///
/// # Safety
/// No other call uses the pool meanwhile, nor after this one has succeeded.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_shadow_pool_destroy(
    pool: *mut gpumem_shadow_pool_t,
) -> gpumem_status_t {
    let release = |pool: &mut gpumem_shadow_pool_t| {
        process::refuse_in_forked_child()?;
        pool.0.release()
    };
    // SAFETY: the pointer is NULL or from `gpumem_shadow_pool_create`, and this is its last use.
    status("gpumem_shadow_pool_destroy", || unsafe {
        destroy(pool, release)
    })
}

/// Allocates an object. The host twin is zero at once; the device side exists, as zero, for work
/// that is ordered after this call on `stream`. `host` may be NULL. Size 0 gives NULL for both.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_shadow_pool_alloc(
    pool: Option<&gpumem_shadow_pool_t>,
    size: usize,
    device: Option<&mut *mut c_void>,
    host: Option<&mut *mut c_void>,
    stream: *mut c_void,
) -> gpumem_status_t {
    status("gpumem_shadow_pool_alloc", || {
        let device = required(device, "device")?;
        let pair = usable(pool)?.allocate(size, StreamRef(stream as usize))?;
        *device = pair.device as *mut c_void;
        if let Some(host) = host {
            *host = pair.host as *mut c_void;
        }
        Ok(())
    })
}

/// Frees the host twin at once, and the device side after the work now on `stream`. As for
/// `cudaFreeAsync`, the allocation and every use must be ordered before that. NULL is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_shadow_pool_free(
    pool: Option<&gpumem_shadow_pool_t>,
    device: *mut c_void,
    stream: *mut c_void,
) -> gpumem_status_t {
    status("gpumem_shadow_pool_free", || {
        match (usable(pool)?, device as usize) {
            (_, 0) => Ok(()),
            (pool, address) => pool.free(address, StreamRef(stream as usize)),
        }
    })
}

/// Finds the host twin of the object that starts at `device`. NULL gives NULL.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_shadow_pool_to_host(
    pool: Option<&gpumem_shadow_pool_t>,
    device: *const c_void,
    host: Option<&mut *mut c_void>,
) -> gpumem_status_t {
    status("gpumem_shadow_pool_to_host", || {
        *required(host, "host")? = match (usable(pool)?, device as usize) {
            (_, 0) => std::ptr::null_mut(),
            (pool, address) => pool.to_host(address)? as *mut c_void,
        };
        Ok(())
    })
}

/// Says how much the pool holds.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_shadow_pool_get_info(
    pool: Option<&gpumem_shadow_pool_t>,
    info: Option<&mut gpumem_shadow_pool_info_t>,
) -> gpumem_status_t {
    status("gpumem_shadow_pool_get_info", || {
        let usage = usable(pool)?.usage();
        *required(info, "info")? = gpumem_shadow_pool_info_t {
            objects: usage.objects,
            pages: usage.pages,
            device_bytes: usage.device_bytes,
        };
        Ok(())
    })
}
