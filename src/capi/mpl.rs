//! MPL's GPU layer, with the ABI of MPICH 3.4.1. Every function returns `MPL_SUCCESS` or
//! `MPL_ERR_GPU_INTERNAL`, and leaves the current device as it was.

use std::ffi::{c_int, c_void};

use super::guard::{guard, non_null, required};
use super::shared;
use crate::alloc::plain;
use crate::base::error::{Result, invalid};
use crate::base::{process, program};
use crate::driver::devices;
use crate::driver::pointer::Location;
use crate::ipc::import::Terms;
use crate::lifecycle::free_hooks::{self, Interface};
use crate::ops::query;

pub const MPL_SUCCESS: c_int = 0;
pub const MPL_ERR_GPU_INTERNAL: c_int = 13;

pub type MPL_gpu_type_t = c_int;
pub const MPL_GPU_TYPE_NONE: MPL_gpu_type_t = 0;
pub const MPL_GPU_TYPE_CUDA: MPL_gpu_type_t = 1;

pub type MPL_pointer_type_t = c_int;
pub const MPL_GPU_POINTER_UNREGISTERED_HOST: MPL_pointer_type_t = 0;
pub const MPL_GPU_POINTER_REGISTERED_HOST: MPL_pointer_type_t = 1;
pub const MPL_GPU_POINTER_DEV: MPL_pointer_type_t = 2;
pub const MPL_GPU_POINTER_MANAGED: MPL_pointer_type_t = 3;

/// A device's ordinal in this process.
pub type MPL_gpu_device_handle_t = c_int;
pub const MPL_GPU_DEVICE_INVALID: MPL_gpu_device_handle_t = -1;

/// The kind of memory at an address, and its device.
#[repr(C)]
pub struct MPL_pointer_attr_t {
    pub r#type: MPL_pointer_type_t,
    /// The device is -2 for unregistered host memory, as in CUDA.
    pub device: MPL_gpu_device_handle_t,
}

/// Names a buffer to the other processes of this user on this node.
#[repr(C)]
pub struct MPL_gpu_ipc_mem_handle_t {
    pub reserved: [u8; 64],
}

#[inline(always)]
fn result(name: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    guard(name, body).map_or(MPL_ERR_GPU_INTERNAL, |()| MPL_SUCCESS)
}

#[inline(always)]
fn attributes(location: Location) -> MPL_pointer_attr_t {
    MPL_pointer_attr_t {
        r#type: location.memory as c_int,
        device: location.device.0,
    }
}

/// Gives `MPL_GPU_TYPE_CUDA`.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_query_support(gpu_type: Option<&mut MPL_gpu_type_t>) -> c_int {
    result("MPL_gpu_query_support", || {
        *required(gpu_type, "type")? = MPL_GPU_TYPE_CUDA;
        Ok(())
    })
}

/// Gives the number of devices and the highest global id: 0 and -1 with no GPU. It creates no context.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_init(
    device_count: Option<&mut c_int>,
    max_dev_id: Option<&mut c_int>,
) -> c_int {
    result("MPL_gpu_init", || {
        program::note_relinked_mpich();
        let (device_count, max_dev_id) = (
            required(device_count, "device_count")?,
            required(max_dev_id, "max_dev_id")?,
        );
        let ids = global_ids()?;
        (*device_count, *max_dev_id) =
            (ids.len() as c_int, ids.iter().copied().max().unwrap_or(-1));
        Ok(())
    })
}

fn global_ids() -> Result<&'static [c_int]> {
    if shared::device_count()? == 0 {
        Ok(&[])
    } else {
        devices::global_ids()
    }
}

/// Removes the hooks that `MPL_gpu_free_hook_register` added. Everything else goes on working.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_finalize() -> c_int {
    result("MPL_gpu_finalize", || {
        if !process::is_forked_child() {
            free_hooks::remove_all_of(Interface::Mpl);
        }
        Ok(())
    })
}

/// Gives the kind of memory at any address, and its device.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_query_pointer_attr(
    ptr: *const c_void,
    attr: Option<&mut MPL_pointer_attr_t>,
) -> c_int {
    match (query::peek(ptr as usize), attr) {
        (Some(entry), Some(attr)) => {
            *attr = attributes(entry.location);
            MPL_SUCCESS
        }
        (_, attr) => query_slowly(ptr, attr),
    }
}

/// Answers a query that the registry cannot. A C function cannot unwind, so the warm path can jump here
/// without saving registers.
#[inline(never)]
extern "C" fn query_slowly(ptr: *const c_void, attr: Option<&mut MPL_pointer_attr_t>) -> c_int {
    result("MPL_gpu_query_pointer_attr", || {
        let attr = required(attr, "attr")?;
        // MPICH mostly ignores a failure, and would go by whatever its stack held.
        *attr = attributes(Location::UNREGISTERED);
        *attr = attributes(shared::locate(ptr)?);
        Ok(())
    })
}

/// Gives the range of the buffer that holds `ptr`, which for a program's own VMM memory is the whole
/// contiguous run. The call fails for an address that CUDA does not know.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_get_buffer_bounds(
    ptr: *const c_void,
    pbase: Option<&mut *mut c_void>,
    len: Option<&mut usize>,
) -> c_int {
    result("MPL_gpu_get_buffer_bounds", || {
        shared::bounds(ptr, pbase, len)
    })
}

/// Gives a handle for the whole buffer that holds `ptr`. The handle is valid until that buffer is freed.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_ipc_handle_create(
    ptr: *const c_void,
    ipc_handle: Option<&mut MPL_gpu_ipc_mem_handle_t>,
) -> c_int {
    result("MPL_gpu_ipc_handle_create", || {
        let handle = required(ipc_handle, "ipc_handle")?;
        handle.reserved = shared::export(ptr)?;
        Ok(())
    })
}

/// Maps the handle's buffer for `dev_handle`, and gives its base. Each map needs an unmap of its own.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_ipc_handle_map(
    ipc_handle: MPL_gpu_ipc_mem_handle_t,
    dev_handle: MPL_gpu_device_handle_t,
    ptr: Option<&mut *mut c_void>,
) -> c_int {
    result("MPL_gpu_ipc_handle_map", || {
        let ptr = required(ptr, "ptr")?;
        *ptr = shared::map(&ipc_handle.reserved, dev_handle, Terms::COUNTED)?.start as *mut c_void;
        Ok(())
    })
}

/// Ends one map. GPU work on the mapping must have finished.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_ipc_handle_unmap(ptr: *mut c_void) -> c_int {
    result("MPL_gpu_ipc_handle_unmap", || shared::unmap(ptr))
}

/// As `cudaMallocHost`.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_malloc_host(ptr: Option<&mut *mut c_void>, size: usize) -> c_int {
    result("MPL_gpu_malloc_host", || {
        shared::allocate(ptr, || plain::allocate_host(size))
    })
}

/// As `cudaFreeHost`.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_free_host(ptr: *mut c_void) -> c_int {
    result("MPL_gpu_free_host", || shared::free(ptr, plain::free_host))
}

/// As `cudaHostRegister`.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_register_host(ptr: *const c_void, size: usize) -> c_int {
    result("MPL_gpu_register_host", || shared::register_host(ptr, size))
}

/// As `cudaHostUnregister`.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_unregister_host(ptr: *const c_void) -> c_int {
    result("MPL_gpu_unregister_host", || shared::unregister_host(ptr))
}

/// As `cudaMalloc` on `h_device`.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_malloc(
    ptr: Option<&mut *mut c_void>,
    size: usize,
    h_device: MPL_gpu_device_handle_t,
) -> c_int {
    result("MPL_gpu_malloc", || {
        shared::allocate_on(ptr, size, h_device)
    })
}

/// As `cudaFree`, with the free hooks.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_free(ptr: *mut c_void) -> c_int {
    result("MPL_gpu_free", || shared::free(ptr, plain::free))
}

/// Gives a device handle's id, which is the same number. An invalid handle passes too, since MPICH converts
/// that of a host pointer.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_get_dev_id(
    dev_handle: MPL_gpu_device_handle_t,
    dev_id: Option<&mut c_int>,
) -> c_int {
    result("MPL_gpu_get_dev_id", || {
        required(dev_id, "dev_id").map(|id| *id = dev_handle)
    })
}

/// Gives an id's device handle, which is the same number.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_get_dev_handle(
    dev_id: c_int,
    dev_handle: Option<&mut MPL_gpu_device_handle_t>,
) -> c_int {
    result("MPL_gpu_get_dev_handle", || {
        required(dev_handle, "dev_handle").map(|handle| *handle = dev_id)
    })
}

/// Gives the global ids of the first `count` devices. The call fails if there are fewer.
///
/// # Safety
/// `ids` has room for `count` values.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn MPL_gpu_get_global_dev_ids(ids: *mut c_int, count: c_int) -> c_int {
    result("MPL_gpu_get_global_dev_ids", || {
        let all = global_ids()?;
        let wanted = usize::try_from(count)
            .ok()
            .and_then(|count| all.get(..count));
        let wanted = wanted.ok_or_else(|| {
            invalid!(
                "count is {count}, and this process sees {} devices",
                all.len()
            )
        })?;
        if !wanted.is_empty() {
            non_null(ids, "global_ids")?;
            // SAFETY: the caller's promise.
            unsafe { ids.copy_from(wanted.as_ptr(), wanted.len()) };
        }
        Ok(())
    })
}

/// Adds a hook that gets the base of each of this process's device buffers before it is freed.
#[unsafe(no_mangle)]
pub extern "C" fn MPL_gpu_free_hook_register(
    free_hook: Option<extern "C" fn(dptr: *mut c_void)>,
) -> c_int {
    result("MPL_gpu_free_hook_register", || {
        let hook = required(free_hook, "free_hook")?;
        shared::add_hook(
            Interface::Mpl,
            false,
            Box::new(move |buffer| hook(buffer.start as *mut c_void)),
        )
        .map(drop)
    })
}
