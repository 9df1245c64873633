//! The functions of `gpumem.h` that share buffers between processes.

use std::ffi::{c_int, c_uint, c_void};

use super::status::{gpumem_status_t, status};
use crate::base::error::invalid;
use crate::capi::guard::{required, silently};
use crate::capi::shared;
use crate::interpose::startup;
use crate::ipc::import::Terms;
use crate::ipc::{self, IpcHandle, export};
use crate::ops::share;

/// Names a buffer to the other processes of this user on this node. Keep it as secret as the data.
#[repr(C)]
pub struct gpumem_ipc_handle_t {
    pub bytes: [u8; 64],
}

/// The caller may never unmap, and is done with the buffer whenever its exporter frees it.
/// Only that ends the mapping, and an unmap after it still succeeds.
pub const GPUMEM_MAP_HELD: c_uint = 1;
/// As `GPUMEM_MAP_HELD`, for a map that will certainly never be unmapped.
pub const GPUMEM_MAP_FOREVER: c_uint = 2;

/// Returns 1 if `gpumem_ipc_export` takes this kind of memory, and otherwise 0. The call logs nothing.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_ipc_can_export(ptr: *const c_void) -> c_int {
    silently(|| Ok(ipc::why_not_exportable(&shared::exportable(ptr)?).is_none()))
        .unwrap_or(false)
        .into()
}

/// Gives a handle for the whole buffer that holds `ptr`. The handle stays the same until the buffer is freed.
/// Memory that cannot be shared gives `GPUMEM_ERR_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_ipc_export(
    ptr: *const c_void,
    handle: Option<&mut gpumem_ipc_handle_t>,
) -> gpumem_status_t {
    status("gpumem_ipc_export", || {
        let handle = required(handle, "handle")?;
        handle.bytes = shared::export(ptr)?;
        Ok(())
    })
}

/// Returns 1 if this process made `handle` and it still names the buffer that holds `ptr`, and otherwise 0.
/// The call logs nothing.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_ipc_is_current(
    handle: Option<&gpumem_ipc_handle_t>,
    ptr: *const c_void,
) -> c_int {
    let compare = || {
        let handle = IpcHandle::parse(&required(handle, "handle")?.bytes)?;
        Ok(shared::exportable(ptr)?.range == export::buffer_of(&handle)?)
    };
    silently(compare).unwrap_or(false).into()
}

/// Maps the handle's buffer for `device`, and gives its base, and its size unless `size` is NULL.
/// With no flag, each map needs an unmap of its own. A process's own handle gives its own buffer.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_ipc_map(
    handle: Option<&gpumem_ipc_handle_t>,
    device: c_int,
    flags: c_uint,
    base: Option<&mut *mut c_void>,
    size: Option<&mut usize>,
) -> gpumem_status_t {
    status("gpumem_ipc_map", || {
        let (handle, base) = (required(handle, "handle")?, required(base, "base")?);
        let terms = match flags {
            0 => Terms::COUNTED,
            GPUMEM_MAP_HELD => Terms::HELD,
            GPUMEM_MAP_FOREVER => Terms::FOREVER,
            _ => {
                return Err(invalid!(
                    "flags {flags:#x} is not 0 or one GPUMEM_MAP_ flag"
                ));
            }
        };
        let range = shared::map(&handle.bytes, device, terms)?;
        *base = range.start as *mut c_void;
        if let Some(size) = size {
            *size = range.len();
        }
        Ok(())
    })
}

/// Ends one map. GPU work on the mapping must have finished.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_ipc_unmap(base: *mut c_void) -> gpumem_status_t {
    status("gpumem_ipc_unmap", || shared::unmap(base))
}

/// Writes the buffer's `CUmemFabricHandle`, for `cuMemImportFromShareableHandle` on another node.
/// Returns `GPUMEM_ERR_UNSUPPORTED` unless the buffer is one VMM segment with a fabric handle.
///
/// # Safety
/// `handle` has room for 64 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_ipc_export_fabric(
    ptr: *const c_void,
    handle: *mut u8,
) -> gpumem_status_t {
    status("gpumem_ipc_export_fabric", || {
        // SAFETY: the caller's promise.
        let handle = required(unsafe { handle.cast::<[u8; 64]>().as_mut() }, "handle")?;
        startup::start_if_there_is_a_gpu()?;
        *handle = share::export_fabric(ptr as usize)?;
        Ok(())
    })
}
