//! Mapping and unmapping peers' buffers, through the mapping cache.

pub(super) mod cache;
mod close_queue;
mod closing;
pub(super) mod exporter;
mod first_map;
pub(super) mod mapping;
pub(super) mod memory;
mod mirror;
pub mod opens;
mod pool;

use std::ops::Range;
use std::time::Duration;

use cache::{Amount, CACHE, Unmapped};
use exporter::Client;
use first_map::Part;
pub use first_map::size_of;
pub use mapping::Use;
use mapping::{CheckedBy, Refusal};
use memory::ImportedMemory;

use super::export;
use super::protocol::description::Description;
use super::protocol::handle::IpcHandle;
use super::protocol::messages::Operation;
use crate::base::error::{Error, Result, invalid};
use crate::driver::{Context, Device};
use crate::order::launches;
use crate::patch::{self, Trust};

pub struct Mapped {
    pub range: Range<usize>,
    pub was_cached: bool,
}

/// Maps from the cache alone. Where this gives nothing, [`map`] maps or says why not.
#[inline(always)]
pub fn map_warm(handle: &IpcHandle, device: Device, how: Use) -> Option<Range<usize>> {
    if !patch::trusts(Trust::MEMORY) || handle.nonce == 0 {
        return None;
    }
    map_cached(handle, device, how, CheckedBy::Table).ok()
}

#[inline(always)]
fn map_cached(
    handle: &IpcHandle,
    device: Device,
    how: Use,
    checked_by: CheckedBy,
) -> Result<Range<usize>, Refusal> {
    let mut cache = CACHE.lock();
    let range = cache.acquire(handle, device, how, checked_by)?;
    cache.hits += 1;
    Ok(range)
}

pub fn map(handle: &IpcHandle, device: Device, how: Use) -> Result<Mapped> {
    let cached = |range| Mapped {
        range,
        was_cached: true,
    };
    if export::is_ours(handle) {
        let range = export::buffer_of(handle)?;
        let unmaps = u64::from(how != Use::Forever);
        CACHE.lock().expect_late_unmaps(range.start, unmaps);
        return Ok(cached(range));
    }
    if !patch::trusts(Trust::MEMORY) {
        forget_if_vanished(handle, device)?;
    }
    let mut found = map_cached(handle, device, how, CheckedBy::Table);
    if found == Err(Refusal::MustAskExporter) {
        let exporter = CACHE.lock().exporter(handle.exporter);
        Client::new(handle, exporter.as_deref()).ask::<Description>(Operation::Describe, 0)?;
        found = map_cached(handle, device, how, CheckedBy::Exporter);
    }
    if found != Err(Refusal::NotMapped) {
        return found.map(cached).map_err(|why| why.into_error(handle));
    }
    // An exporter that cannot be reached may have been unable to send its notices too.
    let memory = first_map::open(handle, device, how, Part::Whole);
    let memory = memory.inspect_err(|_| close_what_is_quick())?;
    let mut cache = CACHE.lock();
    let waiting = cache.to_close.len();
    cache.misses += 1;
    let inserted = cache.insert(handle, device, how, memory);
    if cache.to_close.len() > waiting {
        drop(cache);
        close_what_is_quick();
    }
    Ok(Mapped {
        range: inserted.map_err(|why| why.into_error(handle))?,
        was_cached: false,
    })
}

/// Gives gpumem's handle for CUDA's own, if an exporter that we know has it in its table.
pub fn find_in_tables(driver_handle: &[u8; 64]) -> Option<IpcHandle> {
    CACHE.lock().find_in_tables(driver_handle)
}

/// UCX counts its offsets from the start of the exporter's reservation.
fn address_to_give(handle: &IpcHandle, memory: &ImportedMemory) -> usize {
    let view = memory.view().filter(|_| handle.is_lasting());
    (memory.range.start).wrapping_sub(view.map_or(0, |view| view.offset))
}

/// Makes an MPI's open of a mapping that it holds for ever, and gives the address.
pub fn open_mapped(handle: &IpcHandle, device: Device) -> Result<usize> {
    let mut cache = CACHE.lock();
    let memory = cache.mark_opened(handle, device);
    let address = address_to_give(handle, memory.ok_or(Error::StaleHandle)?);
    let exporter = cache.begin_open(handle.exporter);
    drop(cache);
    opens::add_held(address, exporter.ok_or_else(|| exporter::exited(handle))?);
    Ok(address)
}

/// Holds what is left of a run, as if the map had come before the exporter's unmap.
fn hold_remnant(handle: &IpcHandle, device: Device) -> Result<ImportedMemory> {
    let memory = first_map::open(handle, device, Use::Forever, Part::Remnant)?;
    memory.view().inspect(|view| view.hold_segments());
    Ok(memory)
}

pub fn map_remnant(handle: &IpcHandle, device: Device, how: Use) -> Result<Range<usize>> {
    let range = hold_remnant(handle, device)?.range.clone();
    (CACHE.lock()).expect_late_unmaps(range.start, u64::from(how == Use::Held));
    Ok(range)
}

pub fn open_remnant(handle: &IpcHandle, device: Device) -> Result<usize> {
    let address = address_to_give(handle, &hold_remnant(handle, device)?);
    let exporter = CACHE.lock().begin_open(handle.exporter);
    opens::add_held(address, exporter.ok_or_else(|| exporter::exited(handle))?);
    Ok(address)
}

/// Without the interception a device reset goes unseen, and takes cached mappings with it.
fn forget_if_vanished(handle: &IpcHandle, device: Device) -> Result<()> {
    let cache = CACHE.lock();
    let memory = cache.memory_of(handle, device);
    if memory.map_or(Ok(false), ImportedMemory::has_vanished)? {
        drop(cache);
        forget_where(|memory| memory.has_vanished() == Ok(true));
    }
    Ok(())
}

fn forget_where(is_gone: impl Fn(&ImportedMemory) -> bool) {
    let gone = CACHE.lock().take_vanished(is_gone);
    gone.into_iter().for_each(|ended| ended.memory.forget());
}

pub fn context_ended(context: Context) {
    forget_where(|memory| memory.context() == Some(context));
    for (address, count) in opens::take_counted(context) {
        (0..count).for_each(|_| _ = CACHE.lock().unmap(address));
        closing::request();
    }
}

#[inline(always)]
pub fn unmap(base: usize) -> Result<()> {
    let mut cache = CACHE.lock();
    let waiting = cache.to_close.len();
    let Some(unmapped) = cache.unmap(base) else {
        drop(cache);
        return Err(not_mapped(base));
    };
    let is_behind = cache.to_close.malloc_bytes() > cache.idle_limit.bytes;
    if cache.to_close.len() > waiting || (is_behind && unmapped == Unmapped::Malloc) {
        drop(cache);
        close_after_unmap(unmapped);
    }
    Ok(())
}

#[cold]
fn not_mapped(base: usize) -> Error {
    invalid!("{base:#x} is not the base of an IPC mapping in use")
}

/// Stock CUDA waits for the GPU whenever it closes `cudaMalloc` memory. We do so only if the context
/// is never idle and so much has piled up that the exporter would starve, or if idleness cannot be told.
#[cold]
fn close_after_unmap(unmapped: Unmapped) {
    close_what_is_quick();
    let cache = CACHE.lock();
    let is_behind = cache.to_close.malloc_bytes() > cache.idle_limit.bytes;
    drop(cache);
    if unmapped == Unmapped::Malloc && (is_behind || !launches::can_hold_back()) {
        closing::close_malloc_waiting(|_| true);
    }
}

fn close_what_is_quick() {
    closing::close_ended_others();
    closing::close_malloc_when_idle(Duration::ZERO);
    if CACHE.lock().to_close.len() > 0 {
        closing::request();
    }
}

/// Lets go of released memory now, for an allocation that needs the room. A `cudaMalloc` mapping in
/// a context that stays busy is left to the background thread.
pub fn close_released() {
    CACHE.lock().catch_up_with_all();
    closing::close_others();
    closing::close_malloc_when_idle(closing::DRAIN_TIME);
    if CACHE.lock().to_close.len() > 0 {
        closing::request();
    }
}

pub fn trim() {
    CACHE.lock().evict_beyond(Amount::NONE);
    close_released();
    if CACHE.lock().to_close.len() > 0 && !launches::can_hold_back() {
        closing::close_malloc_waiting(|_| true);
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Counts {
    pub in_use: usize,
    pub idle: usize,
    pub hits: u64,
    pub misses: u64,
}

pub fn counts() -> Counts {
    let cache = CACHE.lock();
    Counts {
        in_use: cache.in_use(),
        idle: cache.idle.count,
        hits: cache.hits,
        misses: cache.misses,
    }
}
