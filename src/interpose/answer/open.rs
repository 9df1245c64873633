//! The receiver's side of CUDA's own IPC: `cuIpcOpenMemHandle`, `cuIpcCloseMemHandle`, and the MPI's copies.

use crate::base::error::Error;
use crate::base::{config, process, program};
use crate::caller::Family;
use crate::driver::api::*;
use crate::driver::sys::*;
use crate::driver::{Context, Device};
use crate::interpose::call::Call;
use crate::interpose::mpich_cache::identify_caller;
use crate::interpose::track::{foreign, free};
use crate::ipc::{IpcHandle, import, ranks};
use crate::ops::cuda_ipc::{self, Closed, Sizes};
use crate::order::contexts;
use crate::patch::{self, Trust};

type Open = Call<cuIpcOpenMemHandle_v2>;
type Close = Call<cuIpcCloseMemHandle>;

/// Tells the node's other ranks that this one can open gpumem's handles, before any of them sends a message.
pub fn initialize(call: &Call<cuInit>) -> i32 {
    let code = call.forward();
    if code == CUDA_SUCCESS {
        // A cache's first thread may start long after the program has registered its own exit handlers.
        process::stop_threads_at_exit();
    }
    if code == CUDA_SUCCESS && config::is_sharing() && patch::trusts(Trust::SHARING) {
        ranks::join();
    }
    code
}

/// Gives the context that owns what is opened now, if gpumem may answer in it. A green one's mappings outlive it.
fn sharing_context() -> Option<(Context, Device)> {
    if !config::is_sharing() {
        return None;
    }
    let (owner, _) = contexts::owner_for(Context::current().ok()??).ok()?;
    Some((owner, Context::current_device().ok()?))
}

pub fn open(call: &Open) -> i32 {
    open_or(call, foreign::open)
}

pub fn open_untrusted(call: &Open) -> i32 {
    open_or(call, Call::forward)
}

fn open_or(call: &Open, by_driver: fn(&Open) -> i32) -> i32 {
    let (place, CUipcMemHandle { reserved }, flags) = call.arguments;
    let is_valid = !place.is_null() && flags <= CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
    let Some((context, device)) = sharing_context().filter(|_| is_valid) else {
        return by_driver(call);
    };
    let open_for_mpi = |sizes| match flags != 0 && program::has_mpi() {
        true => cuda_ipc::open_malloc(&reserved, identify_caller(), sizes, context, device),
        false => None,
    };
    let opened = match IpcHandle::is_gpumems(&reserved) {
        true => Some(cuda_ipc::open(&reserved, context, device)),
        false => open_for_mpi(Sizes::Usual),
    };
    match opened {
        Some(Ok(address)) => {
            // SAFETY: the call is still being handled.
            unsafe { place.write(address) };
            return CUDA_SUCCESS;
        }
        Some(Err(error)) => return refuse(&error),
        None => {}
    }
    let mut code = by_driver(call);
    // A mapping that the MPI has closed may still be waiting for an idle GPU, in this context or in another.
    if matches!(code, CUDA_ERROR_ALREADY_MAPPED | CUDA_ERROR_INVALID_HANDLE) {
        import::close_backlog();
        code = by_driver(call);
    }
    let Some(address) = call.written(place) else {
        return code;
    };
    // A close names only an address. If the MPI owes one here already, gpumem could not tell which open the next
    // close means, so it makes this one its own too. The driver counts opens, and gives the same address.
    let is_taken_over = import::is_open_in_mpi(address)
        && matches!(open_for_mpi(Sizes::All), Some(Ok(_)))
        && import::close_when_idle(address, context).is_ok();
    if !is_taken_over {
        import::note_drivers_open(address, context);
    }
    code
}

fn refuse(error: &Error) -> i32 {
    let code = code_for(error);
    // An MPI expects the first refusal, and closes its older mappings. UCX opens a handle to learn whether it can
    // reach the device, and stages the message if not.
    let is_expected = code == CUDA_ERROR_ALREADY_MAPPED
        || (matches!(error, Error::Unsupported(_)) && identify_caller().family == Family::Ucx);
    if !is_expected {
        log::error!("cuIpcOpenMemHandle: {error}");
    }
    code
}

fn code_for(error: &Error) -> i32 {
    match error {
        Error::Driver { code, .. } => *code,
        Error::OutOfMemory(_) => CUDA_ERROR_OUT_OF_MEMORY,
        Error::InvalidArgument(_) | Error::StaleHandle => CUDA_ERROR_INVALID_VALUE,
        _ => CUDA_ERROR_MAP_FAILED,
    }
}

pub fn close(call: &Close) -> i32 {
    close_or(call, free::close_import)
}

pub fn close_untrusted(call: &Close) -> i32 {
    close_or(call, Call::forward)
}

fn close_or(call: &Close, by_driver: fn(&Close) -> i32) -> i32 {
    let Some((context, _)) = sharing_context() else {
        return by_driver(call);
    };
    match cuda_ipc::close(call.arguments.0, context, identify_caller) {
        Closed::ByGpumem => CUDA_SUCCESS,
        Closed::Unmatched => CUDA_ERROR_INVALID_VALUE,
        Closed::ForDriver => by_driver(call),
    }
}

/// Forwards a copy, and leads it to the new mapping of a peer's buffer whose old one has ended with its context.
pub fn copy(call: &Call<cuMemcpyAsync>) -> i32 {
    let (to, from, size, stream) = call.arguments;
    let follow = |address| cuda_ipc::follow_lost(address).unwrap_or(address);
    call.forward_with((follow(to), follow(from), size, stream))
}
