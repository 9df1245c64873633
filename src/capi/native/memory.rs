//! The functions of `gpumem.h` for devices, plain memory and pointer queries.

use std::ffi::{c_char, c_int, c_void};

use super::library::give_text;
use super::status::{GPUMEM_SUCCESS, gpumem_status_t, status};
use crate::alloc::plain;
use crate::capi::guard::required;
use crate::capi::shared;
use crate::driver::devices;
use crate::driver::pointer::{Location, MemoryType};
use crate::interpose::startup;
use crate::ops::{explain, query};

pub const GPUMEM_MEMORY_UNREGISTERED: c_int = 0;
pub const GPUMEM_MEMORY_HOST: c_int = 1;
pub const GPUMEM_MEMORY_DEVICE: c_int = 2;
pub const GPUMEM_MEMORY_MANAGED: c_int = 3;

/// What an address is. The struct is laid out as the first 24 bytes of `cudaPointerAttributes`.
#[repr(C)]
pub struct gpumem_pointer_info_t {
    /// A `GPUMEM_MEMORY_` value.
    pub r#type: c_int,
    /// The memory's device, or -2 for unregistered memory.
    pub device: c_int,
    /// The pointer itself, or NULL for unregistered memory.
    pub device_pointer: *mut c_void,
    /// The pointer itself, or NULL for device memory.
    pub host_pointer: *mut c_void,
}

#[inline(always)]
fn info_of(ptr: *const c_void, location: Location) -> gpumem_pointer_info_t {
    let unless = |memory| {
        if location.memory == memory {
            std::ptr::null_mut()
        } else {
            ptr.cast_mut()
        }
    };
    gpumem_pointer_info_t {
        r#type: location.memory as c_int,
        device: location.device.0,
        device_pointer: unless(MemoryType::Unregistered),
        host_pointer: unless(MemoryType::Device),
    }
}

/// Gives the kind of memory at any address. The call creates no context, and works with no GPU.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_pointer_query(
    ptr: *const c_void,
    info: Option<&mut gpumem_pointer_info_t>,
) -> gpumem_status_t {
    match (query::peek(ptr as usize), info) {
        (Some(entry), Some(info)) => {
            *info = info_of(ptr, entry.location);
            GPUMEM_SUCCESS
        }
        (_, info) => query_slowly(ptr, info),
    }
}

/// Answers a query that the registry cannot. A C function cannot unwind, so the warm path can jump here
/// without saving registers.
#[inline(never)]
extern "C" fn query_slowly(
    ptr: *const c_void,
    info: Option<&mut gpumem_pointer_info_t>,
) -> gpumem_status_t {
    status("gpumem_pointer_query", || {
        *required(info, "info")? = info_of(ptr, shared::locate(ptr)?);
        Ok(())
    })
}

/// Gives the range of the buffer that holds `ptr`, which for a program's own VMM memory is the whole contiguous
/// run. Without the interception the call also fires the hooks of an exported buffer whose free was missed.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_buffer_bounds(
    ptr: *const c_void,
    base: Option<&mut *mut c_void>,
    size: Option<&mut usize>,
) -> gpumem_status_t {
    status("gpumem_buffer_bounds", || shared::bounds(ptr, base, size))
}

/// Gives a number that no other buffer of this process has had. Unlike the driver's
/// `CU_POINTER_ATTRIBUTE_BUFFER_ID`, it changes when a cache gives the same memory to a new owner.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_buffer_id(ptr: *const c_void, id: Option<&mut u64>) -> gpumem_status_t {
    status("gpumem_buffer_id", || {
        let id = required(id, "id")?;
        startup::start_if_there_is_a_gpu()?;
        *id = query::buffer_id(ptr as usize)?;
        Ok(())
    })
}

/// Writes what `ptr` is, and why it can or cannot be shared or be an NCCL window. 1,024 bytes are
/// enough; text that does not fit is cut, with `GPUMEM_ERR_LIMIT`.
///
/// # Safety
/// `text` has room for `capacity` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_explain(
    ptr: *const c_void,
    text: *mut c_char,
    capacity: usize,
) -> gpumem_status_t {
    // SAFETY: the caller's promise.
    status("gpumem_explain", || unsafe {
        give_text(text, capacity, || {
            startup::start_if_there_is_a_gpu()?;
            explain::explain(ptr as usize)
        })
    })
}

/// Gives the number of visible devices, which is 0 with no driver or no GPU. The call creates no context.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_device_count(count: Option<&mut c_int>) -> gpumem_status_t {
    status("gpumem_device_count", || {
        let count = required(count, "count")?;
        *count = shared::device_count()? as c_int;
        Ok(())
    })
}

/// Gives a small id for `device` that is the same in every rank of the node.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_device_global_id(
    device: c_int,
    id: Option<&mut c_int>,
) -> gpumem_status_t {
    status("gpumem_device_global_id", || {
        let id = required(id, "id")?;
        startup::start()?;
        *id = devices::global_ids()?[devices::check(device)?.0 as usize];
        Ok(())
    })
}

/// As `cudaMalloc` on `device`. The current device stays as it was.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_device_alloc(
    ptr: Option<&mut *mut c_void>,
    size: usize,
    device: c_int,
) -> gpumem_status_t {
    status("gpumem_device_alloc", || {
        shared::allocate_on(ptr, size, device)
    })
}

/// As `cudaFree`, with the free hooks.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_device_free(ptr: *mut c_void) -> gpumem_status_t {
    status("gpumem_device_free", || shared::free(ptr, plain::free))
}

/// As `cudaMallocHost`.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_host_alloc(ptr: Option<&mut *mut c_void>, size: usize) -> gpumem_status_t {
    status("gpumem_host_alloc", || {
        shared::allocate(ptr, || plain::allocate_host(size))
    })
}

/// As `cudaFreeHost`.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_host_free(ptr: *mut c_void) -> gpumem_status_t {
    status("gpumem_host_free", || shared::free(ptr, plain::free_host))
}

/// As `cudaHostRegister`.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_host_register(ptr: *const c_void, size: usize) -> gpumem_status_t {
    status("gpumem_host_register", || shared::register_host(ptr, size))
}

/// As `cudaHostUnregister`.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_host_unregister(ptr: *const c_void) -> gpumem_status_t {
    status("gpumem_host_unregister", || shared::unregister_host(ptr))
}
