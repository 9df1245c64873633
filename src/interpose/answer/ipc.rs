//! CUDA's own IPC calls: for VMM memory, and for an MPI's `cudaMalloc` memory.

use std::cell::Cell;

use super::extent::{self, Client, Extent};
use crate::alloc::malloc;
use crate::base::error::Error;
use crate::base::{caller, config, program};
use crate::driver::Context;
use crate::driver::api::*;
use crate::driver::sys::*;
use crate::interpose::call::Call;
use crate::interpose::track::{foreign, free};
use crate::ipc::import::opens::{self, Closed};
use crate::ipc::{IpcHandle, export};
use crate::ops::cuda_ipc::{self, Opener};
use crate::patch::{self, Trust};
use crate::registry::{self, Kind, State};

thread_local! {
    /// Open MPI asks for an address's handle and then for its range. Another thread may map or unmap
    /// in between, and the range must still be the handle's.
    static LAST_HANDLE: Cell<Option<(usize, IpcHandle)>> = const { Cell::new(None) };
}

pub fn get_handle(call: &Call<cuIpcGetMemHandle>) -> i32 {
    let (place, address) = call.arguments;
    let may_answer = config::is_sharing() && !place.is_null() && Context::current_device().is_ok();
    let answer = || handle_of_malloc(address).or_else(|| handle_of_vmm(address));
    match may_answer.then(answer).flatten() {
        Some(reserved) => {
            // SAFETY: the call is still being handled.
            unsafe { place.write(CUipcMemHandle { reserved }) };
            CUDA_SUCCESS
        }
        None => foreign::export(call),
    }
}

/// The handle stays the driver's own, and the export only lets a peer hear of the free.
fn handle_of_malloc(address: usize) -> Option<[u8; 64]> {
    let buffer = registry::find(address)?;
    if buffer.kind != Kind::Malloc || buffer.state != State::Live || !program::has_mpi() {
        return None;
    }
    if !extent::is_answering() {
        return None;
    }
    let given = export::driver_handle_given(&buffer.range);
    // The program's own call must end the block's reuse, even if an MPI has the handle already.
    if given.is_some() && !malloc::is_on() {
        return given;
    }
    let export = || cuda_ipc::export_malloc(&buffer).inspect_err(|error| log::debug!("{error}"));
    Client::is_mpi_calling().then(|| given.or_else(|| export().ok()))?
}

fn handle_of_vmm(address: usize) -> Option<[u8; 64]> {
    let Extent { client, buffer, .. } = Extent::at(address)?;
    let is_safe = match client {
        // Otherwise another thread has changed the run since MPICH asked for its base.
        Client::Mpich => address == buffer.range.start,
        // Open MPI would drop the other handle's mapping, even while a message is using it.
        Client::OtherMpi => !export::overlaps_another_given(&buffer.range),
        Client::Ucx | Client::OlderUcx | Client::Program => true,
    };
    if !is_safe {
        log::debug!("no handle for {address:#x}: the segments around it have changed");
        return None;
    }
    let exported = cuda_ipc::export_vmm(&buffer);
    let handle = exported.inspect_err(|error| log::warn!("cuIpcGetMemHandle: {error}"));
    let handle = handle.ok()?;
    LAST_HANDLE.set((client == Client::OtherMpi).then_some((address, handle)));
    Some(match client {
        Client::Ucx => handle.lasting().to_bytes(),
        _ => handle.to_bytes(),
    })
}

pub fn address_range(call: &Call<cuMemGetAddressRange_v2>) -> i32 {
    let (code, (base, size, address)) = (call.forward(), call.arguments);
    let of_last_handle = || {
        let (_, handle) = LAST_HANDLE.take().filter(|(last, _)| *last == address)?;
        export::range_given(&handle).filter(|_| Client::of_this_call() == Some(Client::OtherMpi))
    };
    let of_extent = || {
        let segment = extent::segment_at(address).filter(|it| it.mapping != it.range)?;
        let extent = Extent::around(address, &segment)?;
        // A card cannot register addresses that have no memory.
        (extent.client != Client::Ucx || !caller::is_ucx_memory_query()).then_some(extent.range)
    };
    if code == CUDA_SUCCESS
        && config::is_sharing()
        && let Some(range) =
            (of_last_handle().or_else(|| opens::range_at(address))).or_else(of_extent)
    {
        // SAFETY: the call is still being handled.
        unsafe {
            base.write(range.start);
            size.write(range.len());
        }
    }
    code
}

pub fn open(call: &Call<cuIpcOpenMemHandle_v2>) -> i32 {
    open_or(call, foreign::open)
}

pub fn open_untrusted(call: &Call<cuIpcOpenMemHandle_v2>) -> i32 {
    open_or(call, Call::forward)
}

type Open = Call<cuIpcOpenMemHandle_v2>;

fn open_or(call: &Open, by_driver: fn(&Open) -> i32) -> i32 {
    let (place, CUipcMemHandle { reserved }, flags) = call.arguments;
    let is_valid = !place.is_null() && flags <= CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
    if !config::is_sharing() || !is_valid || Context::current_device().is_err() {
        return by_driver(call);
    }
    let opened = match IpcHandle::is_gpumems(&reserved) {
        true => Some(cuda_ipc::open_vmm(&reserved, Client::is_mpi_calling)),
        false if flags != 0 && program::has_mpi() && patch::trusts(Trust::SHARING) => {
            cuda_ipc::open_malloc(&reserved, opener).map(Ok)
        }
        false => None,
    };
    match opened {
        Some(Ok(address)) => {
            // SAFETY: the call is still being handled.
            unsafe { place.write(address) };
            CUDA_SUCCESS
        }
        Some(Err(error)) => {
            log::error!("cuIpcOpenMemHandle: {error}");
            code_for(&error)
        }
        None => {
            let code = by_driver(call);
            // SAFETY: a call that succeeds has written its result.
            if let Some(Some(address)) = (code == CUDA_SUCCESS).then(|| unsafe { place.read() }) {
                opens::add_by_driver(address);
            }
            code
        }
    }
}

fn opener() -> Option<Opener> {
    match Client::of_this_call()? {
        Client::Mpich => Some(Opener::ForOneMessage),
        Client::Ucx | Client::OlderUcx | Client::OtherMpi => Some(Opener::WhileBytesMatch),
        Client::Program => None,
    }
}

fn code_for(error: &Error) -> i32 {
    match error {
        Error::Driver { code, .. } => *code,
        Error::OutOfMemory(_) => CUDA_ERROR_OUT_OF_MEMORY,
        Error::InvalidArgument(_) | Error::StaleHandle => CUDA_ERROR_INVALID_VALUE,
        _ => CUDA_ERROR_MAP_FAILED,
    }
}

pub fn close(call: &Call<cuIpcCloseMemHandle>) -> i32 {
    close_or(call, free::close_import)
}

pub fn close_untrusted(call: &Call<cuIpcCloseMemHandle>) -> i32 {
    close_or(call, Call::forward)
}

type Close = Call<cuIpcCloseMemHandle>;

fn close_or(call: &Close, by_driver: fn(&Close) -> i32) -> i32 {
    let may_answer = config::is_sharing() && Context::current_device().is_ok();
    let close = || cuda_ipc::close(call.arguments.0, Client::is_mpi_calling);
    match may_answer.then(close) {
        Some(Closed::Held | Closed::Counted { .. }) => CUDA_SUCCESS,
        Some(Closed::Nothing) => CUDA_ERROR_INVALID_VALUE,
        Some(Closed::ForDriver) | None => by_driver(call),
    }
}
