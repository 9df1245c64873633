//! Exporting, mapping and unmapping buffers, with their trace events.

use std::ops::Range;

use super::query;
use crate::base::error::{Error, Result};
use crate::base::{process, trace};
use crate::driver::{Device, devices};
use crate::ipc::import::{self, Holder, Terms, Until};
use crate::ipc::{self, IpcHandle, export};
use crate::order::barrier;
use crate::registry::events::{Operation, Source, Timer};
use crate::registry::{self, Entry, Kind};

pub fn exportable(address: usize) -> Result<Entry> {
    query::buffer(address)?.ok_or_else(|| {
        Error::InvalidArgument(format!(
            "{address:#x} cannot be exported: it is host memory, or has been freed"
        ))
    })
}

pub fn export(address: usize) -> Result<[u8; 64]> {
    export_buffer(&exportable(address)?).map(IpcHandle::to_bytes)
}

/// Gives the handle of a live buffer. The call may wait for the last barrier, which cannot order a peer.
pub fn export_buffer(buffer: &Entry) -> Result<IpcHandle> {
    let timer = Timer::start();
    barrier::wait_before_sharing();
    let is_first = trace::wants_events() && !export::is_exported(&buffer.range);
    let handle = export::export(buffer)?;
    if buffer.kind == Kind::Vmm {
        export::give_run(&handle)?;
    }
    if is_first {
        timer.record(
            Operation::Export,
            Source::Ipc,
            buffer.location.device,
            &buffer.range,
            buffer.range.len(),
        );
    }
    Ok(handle)
}

/// Gives a buffer's raw fabric handle. A peer's use cannot be followed then, so the memory is not reused.
pub fn export_fabric(address: usize) -> Result<[u8; 64]> {
    let buffer = exportable(address)?;
    let handle = ipc::export_fabric(&buffer)?;
    registry::mark_exposed(buffer.range);
    Ok(handle)
}

/// Maps from the cache alone, even before gpumem starts. If this gives nothing, [`map`] maps or says why not.
#[inline(always)]
pub fn map_warm(handle: &[u8; 64], device: i32, terms: Terms) -> Option<Range<usize>> {
    if trace::is_on() || process::is_forked_child() {
        return None;
    }
    import::map_warm(&IpcHandle::unchecked(handle), Device(device), terms)
}

pub fn map(handle: &IpcHandle, device: i32, terms: Terms) -> Result<Range<usize>> {
    let timer = Timer::start();
    let device = devices::check(device)?;
    let mapped = import::map(handle, device, terms)?;
    let operation = if mapped.was_cached {
        Operation::MapHit
    } else {
        Operation::MapMiss
    };
    timer.record(
        operation,
        Source::Ipc,
        device,
        &mapped.range,
        mapped.range.len(),
    );
    Ok(mapped.range)
}

/// As [`map`], but a lease until the free may get what is left of a stale run. The holder's message may be on
/// its way from one part of the run while the exporter unmaps another.
pub fn map_or_hold_rest(handle: &IpcHandle, device: i32, terms: Terms) -> Result<Range<usize>> {
    match map(handle, device, terms) {
        Err(Error::StaleHandle) if terms.until == Until::Free && !export::is_ours(handle) => {
            import::map_remnant(handle, Device(device), terms)
        }
        outcome => outcome,
    }
}

#[inline(always)]
pub fn unmap(base: usize, holder: Holder) -> Result<()> {
    match trace::is_on() {
        true => unmap_traced(base, holder),
        false => import::unmap(base, holder),
    }
}

#[inline(never)]
fn unmap_traced(base: usize, holder: Holder) -> Result<()> {
    let traced = query::buffer(base).ok().flatten();
    import::unmap(base, holder)?;
    if let Some(Entry {
        range, location, ..
    }) = traced
    {
        Timer::UNTIMED.record(
            Operation::Unmap,
            Source::Ipc,
            location.device,
            &range,
            range.len(),
        );
    }
    Ok(())
}
