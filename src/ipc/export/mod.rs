//! Exporting this process's buffers, and ending their handles.
//!
//! An export takes a slot in the shared table, where importers check its handle without asking. A free
//! *revokes* the handle if a cache keeps the memory, so that peers keep their mappings, and *releases* the
//! export if the memory goes, which tells them to let go. One lock, in `state.rs`, guards all exports.
//!
//! An export holds no reference to its memory, and cannot make a peer unmap. Without the interception a free
//! can go unseen, and importers must then ask this process about every handle.

pub(super) mod exports;
mod given;
mod requests;
mod slots;
pub(super) mod source;
mod state;

use std::collections::HashSet;
use std::ops::Range;
use std::time::Instant;

use exports::{Export, Exports};
pub use given::Receivers;
pub use slots::PeerMappings;
use source::Source;
pub use source::{POOL_ADVICE, export_fabric, why_not_exportable};
pub use state::any;

use super::protocol::description::Description;
use super::protocol::handle::IpcHandle;
pub use super::protocol::table::PeerUse;
use super::{protocol, service};
use crate::base::error::{Error, Result, invalid};
use crate::driver::{Device, devices};
use crate::registry::{self, Entry, Kind, vmm};

pub fn live_count() -> usize {
    state::change_if_any(|exports| {
        let all = exports.overlapping(&(0..usize::MAX));
        all.filter(|export| export.is_live()).count()
    })
}

/// Gives the handle of a live buffer, which stays the same until the buffer is freed.
pub fn export(buffer: &Entry) -> Result<IpcHandle> {
    if let Some(handle) = state::change_if_any(|exports| exports.issue(&buffer.range)) {
        return Ok(handle);
    }
    let (base, device) = (buffer.range.start, buffer.location.device);
    let source = Source::of(buffer)?;
    let segments = match source {
        Source::Run(_) => source::segments_of(buffer)?,
        _ => Vec::new(),
    };
    let freed = || invalid!("{base:#x} has been freed");
    let described = registry::describe(base)?.ok_or_else(freed)?;
    state::create()?;
    let service = service::start()?;
    requests::register(service);
    let export = Export {
        range: buffer.range.clone(),
        device,
        driver_id: (buffer.kind != Kind::Gsan).then_some(described.buffer.driver_id),
        handle: IpcHandle {
            token: protocol::random()?,
            ..IpcHandle::blank(service.id, devices::get(device)?.uuid)
        },
        source,
    };
    // Another thread may have exported the buffer meanwhile.
    let insert = |exports: &mut Exports| match exports.issue(&buffer.range) {
        Some(handle) => Ok(handle),
        None => exports.insert(export, segments),
    };
    state::change(insert).ok_or_else(freed)?
}

/// Notes that a message may be on its way from this run, so that its handle outlasts a change.
pub fn give_run(handle: &IpcHandle) -> Result<()> {
    with_current(handle, |exports, run| exports.given.add_run(handle, run))
}

/// Gives the bytes that an MPI gets for `cudaMalloc` memory, and lets importers find `handle` by them.
pub fn give_malloc(handle: &IpcHandle, receivers: Receivers) -> Result<[u8; 64]> {
    let give = |exports: &mut Exports, description| {
        if let given @ Some(_) = exports.given.driver_handle(handle.id.slot) {
            return given;
        }
        let bytes = exports.given.add_malloc(handle, description, receivers)?;
        if let Some(handle) = exports.given.with_driver_handle(&bytes) {
            exports.slots.table.index(&bytes, &handle);
        }
        Some(bytes)
    };
    with_current(handle, give)?.ok_or(Error::StaleHandle)
}

fn with_current<T>(
    handle: &IpcHandle,
    work: impl FnOnce(&mut Exports, Description) -> T,
) -> Result<T> {
    let checked = |exports: &mut Exports| {
        let description = exports.check(handle)?.description();
        Ok(work(exports, description))
    };
    state::change(checked).unwrap_or(Err(Error::StaleHandle))
}

/// Gives what [`give_malloc`] gave for the `cudaMalloc` buffer at `range`.
pub fn driver_handle_given(range: &Range<usize>) -> Option<[u8; 64]> {
    state::change_if_any(|exports| (exports.given).driver_handle(exports.at(range)?.handle.id.slot))
}

/// Gives gpumem's handle for bytes from [`give_malloc`], unless their receivers were unknown.
pub fn with_driver_handle(driver_handle: &[u8; 64]) -> Option<IpcHandle> {
    state::change_if_any(|exports| exports.given.with_driver_handle(driver_handle))
}

/// Whether another exported run, or the remnant of one, overlaps `run`.
pub fn overlaps_another_given(run: &Range<usize>) -> bool {
    state::change_if_any(|exports| exports.given.overlaps_another(run))
}

/// Tells importers that they can no longer rely on the shared table alone.
pub fn note_missing_frees() {
    if let Some(state) = state::get() {
        state.table.set_misses_frees();
    }
}

pub fn is_ours(handle: &IpcHandle) -> bool {
    service::running().is_some_and(|service| service.id == handle.exporter)
}

/// Gives the memory that one of our own handles names, if the handle is current.
pub fn buffer_of(handle: &IpcHandle) -> Result<Range<usize>> {
    with_current(handle, |_, description| description.range())
}

#[inline(always)]
pub fn is_exported(range: &Range<usize>) -> bool {
    state::change_if_any(|exports| exports.overlapping(range).any(Export::is_live))
}

/// Gives the exported runs that a map or unmap of `range` changes.
pub fn runs_touching(range: &Range<usize>) -> Vec<Range<usize>> {
    let widened = range.start.saturating_sub(1)..range.end.saturating_add(1);
    let is_changed = |export: &&Export| match export.source {
        Source::Run(within) => {
            let reservation = within.start as usize..(within.start + within.size) as usize;
            registry::overlap(&vmm::reach_of(reservation), range)
        }
        _ => false,
    };
    state::change_if_any(|exports| {
        let runs = exports.overlapping(&widened).filter(is_changed);
        runs.map(|export| export.range.clone()).collect()
    })
}

/// Releases the exports in `range` that the driver no longer has as they were, and gives the live ones.
pub fn take_missed(range: &Range<usize>) -> Result<Vec<Range<usize>>> {
    let take = |exports: &mut Exports| {
        let (mut changed, mut live) = (Vec::new(), Vec::new());
        for export in exports.overlapping(range) {
            if !export.is_unchanged()? {
                changed.push(export.range.clone());
                live.extend(export.is_live().then(|| export.range.clone()));
            }
        }
        changed.iter().for_each(|range| _ = exports.release(range));
        for range in changed.iter().chain([range]) {
            release_unmapped_segments(exports, range);
        }
        Ok(live)
    };
    state::change_if_any(|exports| Some(take(exports))).unwrap_or(Ok(Vec::new()))
}

fn release_unmapped_segments(exports: &mut Exports, range: &Range<usize>) {
    exports.release_segments(range, |segment| segment.is_mapped() == Ok(false));
}

/// Ends the handle of the buffer at `base`, and leaves peers their mappings for its next owner. If a
/// peer is using the buffer, it must have no next owner.
#[inline(always)]
pub fn revoke(base: usize) -> PeerUse {
    state::change_if_any(|exports| Some(exports.revoke(base))).unwrap_or(PeerUse::Unused)
}

/// Ends the export of the buffer at `range`, and tells its importers to let go. The handle of a
/// program's own VMM run lasts until [`release_unmapped`].
#[inline]
pub fn release(range: &Range<usize>) -> PeerMappings {
    state::change_if_any(|exports| Some(exports.release(range))).unwrap_or(PeerMappings::None)
}

/// Releases the exported segments in `range` that are no longer mapped. Call this after an unmap.
pub fn release_unmapped(range: &Range<usize>) {
    state::change_if_any(|exports| release_unmapped_segments(exports, range));
}

/// Says when a peer was last told to let go. For a moment after that, it may still hold the memory.
pub fn last_notice() -> Option<Instant> {
    state::change(|exports| exports.slots.last_notice).flatten()
}

/// Gives the pid of each peer that still maps memory that this process has freed on `device`, with
/// the bytes. The pid is 0 for a peer outside our PID namespace.
pub fn held_by_peers(device: Device) -> Vec<(u32, usize)> {
    state::change(|exports| exports.slots.held_by_peers(device)).unwrap_or_default()
}

/// Gives the base of each released buffer that a peer still maps.
pub fn still_mapped() -> HashSet<usize> {
    state::change(|exports| exports.slots.still_mapped().collect()).unwrap_or_default()
}

/// Tells the peers that still map released memory that an allocation is waiting for it.
pub fn hurry_importers() {
    state::change(|exports| exports.slots.hurry_importers());
}
