//! UCX exports a dma-buf of each buffer that is new to it, only to see whether that works, and then closes the
//! descriptor. The export takes longer than the rest of UCX's checks, so for a reused block gpumem gives it a
//! duplicate of the last descriptor.

use std::os::fd::{BorrowedFd, IntoRawFd};

use crate::base::config;
use crate::caller;
use crate::driver::api::cuMemGetHandleForAddressRange;
use crate::driver::sys::{CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, CUDA_SUCCESS};
use crate::driver::{Context, LARGEST_SMALL, pointer};
use crate::interpose::call::Call;
use crate::lifecycle::dma_bufs::{self, DmaBufKey};
use crate::patch::{self, Trust};
use crate::registry::events::{self, Source};
use crate::registry::{self, Kind, State};

pub fn export(call: &Call<cuMemGetHandleForAddressRange>) -> i32 {
    let (place, ..) = call.arguments;
    let Some((key, base)) = key_of(call) else {
        return events::time_call(Source::Ipc, || call.forward());
    };
    if let Some(fd) = dma_bufs::duplicate(&key) {
        // SAFETY: the call is still being handled.
        unsafe { place.write(fd.into_raw_fd()) };
        return CUDA_SUCCESS;
    }
    let code = call.forward();
    if let Some(fd) = call.written(place) {
        // SAFETY: the caller cannot close the new descriptor before this returns.
        dma_bufs::keep(key, base, unsafe { BorrowedFd::borrow_raw(fd) });
    }
    code
}

/// Gives the key under which this export may be kept, and its buffer's base. Gives `None` unless the call is
/// UCX's check, so a dma-buf that could reach a network card is always a new one.
fn key_of(call: &Call<cuMemGetHandleForAddressRange>) -> Option<(DmaBufKey, usize)> {
    let (place, start, size, kind, flags) = call.arguments;
    let is_dma_buf = kind == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && !place.is_null();
    if !is_dma_buf || !config::is_sharing() || !patch::verify(Trust::REUSE) {
        return None;
    }
    let buffer = registry::buffer_at(start).filter(|it| it.entry.state == State::Live)?;
    let comes_again = match buffer.entry.kind {
        // A small block's dma-buf would hold its neighbours too.
        Kind::Malloc => buffer.ownership.is_some() && buffer.range().len() > LARGEST_SMALL,
        Kind::Nccl => true,
        _ => false,
    };
    let is_detection = || caller::is_within(c"ucp_memory_detect_slowpath");
    if !comes_again || Context::current_device().is_err() || !is_detection() {
        return None;
    }
    let key = DmaBufKey {
        range: start..start.checked_add(size)?,
        flags,
        driver_id: pointer::buffer_id(start).ok()??,
    };
    Some((key, buffer.entry.range.start))
}
