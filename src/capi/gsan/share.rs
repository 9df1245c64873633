//! The functions of `gsan.h` that share allocations and runtime state between processes.

use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd};

use super::{gpumem_gsan_pool_t, pool_from};
use crate::base::error::{Result, invalid};
use crate::base::process;
use crate::capi::guard::required;
use crate::capi::native::status::{gpumem_status_t, status};
use crate::driver::devices;
use crate::interpose::startup;
use crate::triton::gsan::allocation::{self, Shared};
use crate::triton::gsan::handle::{Exported, Handle, HandleType, Received};
use crate::triton::gsan::setup;

/// A `GPUMEM_GSAN_HANDLE_` constant. The values are those of `CUmemAllocationHandleType`.
pub type gpumem_gsan_handle_type_t = c_int;

pub const GPUMEM_GSAN_HANDLE_FD: gpumem_gsan_handle_type_t = 1;
pub const GPUMEM_GSAN_HANDLE_FABRIC: gpumem_gsan_handle_type_t = 8;

/// A handle that another process can import. `kind` says which of the other two fields is in use.
#[repr(C)]
pub struct gpumem_gsan_handle_t {
    pub kind: gpumem_gsan_handle_type_t,
    /// The caller must close this descriptor, after an export and after an import alike.
    pub fd: c_int,
    pub fabric: [u8; 64],
}

/// All that another process needs to import one allocation.
#[repr(C)]
pub struct gpumem_gsan_shared_t {
    pub real: gpumem_gsan_handle_t,
    pub shadow: gpumem_gsan_handle_t,
    /// The size of the real memory, rounded up to the device's granularity.
    pub size: usize,
    pub pool: gpumem_gsan_pool_t,
}

pub(super) fn handle_type_from(kind: gpumem_gsan_handle_type_t) -> Result<HandleType> {
    match kind {
        GPUMEM_GSAN_HANDLE_FD => Ok(HandleType::Descriptor),
        GPUMEM_GSAN_HANDLE_FABRIC => Ok(HandleType::Fabric),
        _ => Err(invalid!("the handle type must be 1 or 8, not {kind}")),
    }
}

fn give(handle: Exported) -> gpumem_gsan_handle_t {
    let (kind, fd, fabric) = match handle {
        Handle::Descriptor(fd) => (GPUMEM_GSAN_HANDLE_FD, fd.into_raw_fd(), [0; 64]),
        Handle::Fabric(fabric) => (GPUMEM_GSAN_HANDLE_FABRIC, -1, fabric),
    };
    gpumem_gsan_handle_t { kind, fd, fabric }
}

fn receive(handle: &gpumem_gsan_handle_t) -> Result<Received<'_>> {
    match handle_type_from(handle.kind)? {
        HandleType::Fabric => Ok(Handle::Fabric(handle.fabric)),
        _ if handle.fd < 0 => Err(invalid!("the descriptor is negative: {}", handle.fd)),
        // SAFETY: only the number is passed on, to the driver, which checks it.
        _ => Ok(Handle::Descriptor(unsafe {
            BorrowedFd::borrow_raw(handle.fd)
        })),
    }
}

/// Exports the whole allocation that holds `ptr`, after waiting until its shadow is zero.
/// `kind` must be the configured handle type.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_export(
    ptr: *const c_void,
    kind: gpumem_gsan_handle_type_t,
    shared: Option<&mut gpumem_gsan_shared_t>,
) -> gpumem_status_t {
    status("gpumem_gsan_export", || {
        let shared = required(shared, "shared")?;
        process::refuse_in_forked_child()?;
        let exported = allocation::export(ptr as usize, handle_type_from(kind)?)?;
        *shared = gpumem_gsan_shared_t {
            real: give(exported.real),
            shadow: give(exported.shadow),
            size: exported.size,
            pool: exported.pool as c_int,
        };
        Ok(())
    })
}

/// Maps an exported allocation and its shadow for `device`, until `gpumem_gsan_free`.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_import(
    shared: Option<&gpumem_gsan_shared_t>,
    device: c_int,
    ptr: Option<&mut *mut c_void>,
) -> gpumem_status_t {
    status("gpumem_gsan_import", || {
        let (shared, ptr) = (required(shared, "shared")?, required(ptr, "ptr")?);
        *ptr = std::ptr::null_mut();
        let received = Shared {
            real: receive(&shared.real)?,
            shadow: receive(&shared.shadow)?,
            size: shared.size,
            pool: pool_from(shared.pool)?,
        };
        startup::start()?;
        *ptr = allocation::import(&received, devices::check(device)?)? as *mut c_void;
        Ok(())
    })
}

/// Exports the runtime state of a local device, which is created now if need be.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_export_state(
    device: c_int,
    kind: gpumem_gsan_handle_type_t,
    handle: Option<&mut gpumem_gsan_handle_t>,
    size: Option<&mut usize>,
) -> gpumem_status_t {
    status("gpumem_gsan_export_state", || {
        let (handle, size) = (required(handle, "handle")?, required(size, "size")?);
        let kind = handle_type_from(kind)?;
        startup::start()?;
        let (exported, bytes) = setup::export_state(devices::check(device)?, kind)?;
        (*handle, *size) = (give(exported), bytes);
        Ok(())
    })
}

/// Maps the state of `peer_rank`, which is another process's, for kernels on `device`. Call this once
/// for each such rank. The mapping lasts as long as the process.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_gsan_import_state(
    handle: Option<&gpumem_gsan_handle_t>,
    size: usize,
    peer_rank: c_int,
    device: c_int,
) -> gpumem_status_t {
    status("gpumem_gsan_import_state", || {
        let handle = receive(required(handle, "handle")?)?;
        startup::start()?;
        setup::import_state(&handle, size, peer_rank, devices::check(device)?)
    })
}
