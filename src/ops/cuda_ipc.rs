//! Sharing through CUDA's own IPC calls, on gpumem's exports and its mapping cache.

use std::time::Instant;

use super::share;
use crate::alloc::cache::LARGEST_SMALL;
use crate::base::config::settings;
use crate::base::error::{Error, Result};
use crate::base::sync::{Map, Mutex, Rank, new_map};
use crate::driver::sys::CUDA_ERROR_INVALID_CONTEXT;
use crate::driver::{Context, Device};
use crate::ipc::import::opens::{self, Closed};
use crate::ipc::import::{self, Use};
use crate::ipc::{IpcHandle, export, neighbours};
use crate::order::{captures, contexts};
use crate::registry::Entry;

/// Beyond this many, the handles below are forgotten and found again.
const MAX_SEEN: usize = 1 << 12;

/// The handles that an MPI has opened, each with gpumem's handle for that memory if there is one.
/// This spares later opens a look at the stack and a search for the exporter.
static SEEN: Mutex<Map<[u8; 64], Option<IpcHandle>>> = Mutex::new(Rank::Leaf, new_map());

fn recall(bytes: &[u8; 64]) -> Option<Option<IpcHandle>> {
    SEEN.lock().get(bytes).copied()
}

fn remember(bytes: &[u8; 64], handle: Option<IpcHandle>) {
    let mut seen = SEEN.lock();
    if seen.len() >= MAX_SEEN {
        seen.clear();
    }
    seen.insert(*bytes, handle);
}

pub fn export_vmm(buffer: &Entry) -> Result<IpcHandle> {
    let handle = share::export_buffer(buffer)?;
    export::give(&handle).map(|_| handle)
}

/// Gives an MPI the driver's handle, by which an importer with gpumem can now find this process.
/// A cache may still recycle the block: the peer's MPI then has an idle mapping of the same memory,
/// with gpumem or without.
pub fn export_malloc(buffer: &Entry) -> Result<[u8; 64]> {
    let handle = share::export_buffer(buffer)?;
    neighbours::let_importers_ask();
    export::give(&handle)?.ok_or(Error::StaleHandle)
}

fn current() -> Result<(Context, Device)> {
    let device = Context::current_device()?;
    Ok((Context::current()?.unwrap_or_default(), device))
}

pub fn open_vmm(bytes: &[u8; 64], is_mpi: impl FnOnce() -> bool) -> Result<usize> {
    let (handle, (context, device)) = (IpcHandle::parse(bytes)?, current()?);
    if export::is_ours(&handle) {
        let (call, code) = (
            "opening this process's own handle",
            CUDA_ERROR_INVALID_CONTEXT,
        );
        return Err(Error::Driver { call, code });
    }
    if recall(bytes).is_none() {
        // Only UCX is given lasting handles.
        if !handle.is_lasting() && !is_mpi() {
            let range = share::map(&handle, device.0, Use::Counted)?;
            opens::add_counted(range.clone(), context);
            return Ok(range.start);
        }
        remember(bytes, Some(handle));
    }
    loop {
        let began = Instant::now();
        match hold(&handle, device).or_else(|error| match error {
            Error::StaleHandle => import::open_remnant(&handle, device),
            other => Err(other),
        }) {
            // A failure would end the job, where a copy through the host would have waited too.
            Err(error @ Error::Peer(_)) if began.elapsed() >= settings().ipc_timeout => {
                log::warn!("{error}; still waiting");
            }
            outcome => return outcome,
        }
    }
}

fn hold(handle: &IpcHandle, device: Device) -> Result<usize> {
    if share::map_warm(&handle.to_bytes(), device.0, Use::Forever).is_none() {
        share::map(handle, device.0, Use::Forever)?;
    }
    import::open_mapped(handle, device)
}

/// How long an MPI goes on using what it has opened.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Opener {
    ForOneMessage,
    /// It opens nothing while a message's handle has the same bytes as before.
    WhileBytesMatch,
}

/// Gives `None` where the driver must open the handle. `opener` gives `None` for a program.
pub fn open_malloc(bytes: &[u8; 64], opener: impl FnOnce() -> Option<Opener>) -> Option<usize> {
    let (context, device) = current().ok()?;
    // The mapping cache opens such memory in primary contexts.
    contexts::find(context).filter(|known| known.is_primary)?;
    let handle = match recall(bytes) {
        Some(Some(handle)) => handle,
        seen => {
            let opener = opener()?;
            let ask_around = || seen.is_none().then(|| neighbours::find_exporter(bytes))?;
            // The next buffer in a small one's place gets the same handle, so its mapping must stay.
            let may_end_at_free = |handle: &IpcHandle| {
                opener == Opener::ForOneMessage
                    || import::size_of(handle, device).is_ok_and(|size| size > LARGEST_SMALL)
            };
            let found = import::find_in_tables(bytes).or_else(ask_around);
            let found = found.filter(may_end_at_free);
            remember(bytes, found);
            found?
        }
    };
    let held = hold(&handle, device).inspect_err(|error| {
        log::debug!("leaving an open to the driver: {error}");
        SEEN.lock().remove(bytes);
    });
    held.ok()
}

pub fn close(address: usize, is_mpi: impl FnOnce() -> bool) -> Closed {
    let Ok((context, _)) = current() else {
        return Closed::ForDriver;
    };
    let closed = opens::close(address, context, is_mpi);
    if let Closed::Counted { was_last } = closed {
        // The driver's last close waits too, and programs take it for the end of their work there.
        if was_last {
            let _ = captures::while_none(Context::synchronize_current);
        }
        let _ = share::unmap(address);
    }
    closed
}
