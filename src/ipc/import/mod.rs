//! Mapping and unmapping peers' buffers, through the mapping cache.
//!
//! A map takes a lease, which `ledger.rs` records. The mapping stays in `cache/` after its last unmap, so
//! that the next map needs no driver call, until the exporter releases the memory or the idle mappings pass
//! their limit. `first_map.rs` makes new mappings, and `closing.rs` closes those that have ended.
//! `lost.rs` remembers those that a context has taken from an MPI.
//!
//! Closing a `cudaMalloc` mapping waits for the GPU, so a busy importer can hold freed memory for a while.
//! Pool memory is never kept idle, since CUDA wants it closed before its exporter frees it.

pub(super) mod cache;
mod closing;
pub(super) mod exporter;
mod first_map;
mod ledger;
pub mod lost;
pub(super) mod mapping;
pub(super) mod memory;
mod mirror;
mod pool;

use std::ops::Range;
use std::time::Duration;

use cache::{Amount, CACHE};
pub use closing::{backlog, close_backlog};
use exporter::Client;
use first_map::Part;
pub use first_map::size_of;
use ledger::has_mpi_lease;
pub use ledger::{Holder, Leases, Terms, Until};
use mapping::{CheckedBy, MappingKey, Refusal};
use memory::ImportedMemory;

use super::protocol::description::Description;
use super::protocol::handle::IpcHandle;
use super::protocol::messages::Operation;
use super::{export, ranks};
use crate::base::error::{Result, invalid};
use crate::driver::sys::CUDA_ERROR_INVALID_HANDLE;
use crate::driver::{Context, Device};
use crate::order::launches;
use crate::patch::{self, Trust};

/// An MPI's close leaves at most this many freed bytes to be closed later. Stock gives them all back at once.
const BEYOND_STOCK_BYTES: usize = 64 << 20;

pub struct Mapped {
    pub range: Range<usize>,
    pub was_cached: bool,
}

/// Maps from the cache alone. Where this gives nothing, [`map`] maps or says why not.
#[inline(always)]
pub fn map_warm(handle: &IpcHandle, device: Device, terms: Terms) -> Option<Range<usize>> {
    if !patch::trusts(Trust::MEMORY) || handle.nonce == 0 {
        return None;
    }
    map_cached(handle, device, terms, CheckedBy::Table).ok()
}

#[inline(always)]
fn map_cached(
    handle: &IpcHandle,
    device: Device,
    terms: Terms,
    checked_by: CheckedBy,
) -> Result<Range<usize>, Refusal> {
    let mut cache = CACHE.lock();
    let range = cache.acquire(handle, device, terms, checked_by)?;
    cache.hits += 1;
    Ok(range)
}

/// Maps the buffer of `handle` for `device`, and takes a lease. Our own handle gives the buffer itself.
pub fn map(handle: &IpcHandle, device: Device, terms: Terms) -> Result<Mapped> {
    let cached = |range| Mapped {
        range,
        was_cached: true,
    };
    if export::is_ours(handle) {
        let range = export::buffer_of(handle)?;
        CACHE.lock().add_lease(range.start, terms, None, false);
        return Ok(cached(range));
    }
    if !patch::trusts(Trust::MEMORY) {
        forget_if_vanished(handle, device, terms)?;
    }
    let mut found = map_cached(handle, device, terms, CheckedBy::Table);
    if found == Err(Refusal::MustAskExporter) {
        let exporter = CACHE.lock().exporter(handle.exporter);
        Client::new(handle, exporter.as_deref()).ask::<Description>(Operation::Describe, 0)?;
        found = map_cached(handle, device, terms, CheckedBy::Exporter);
    }
    if found != Err(Refusal::NotMapped) {
        return found.map(cached).map_err(|why| why.into_error(handle));
    }
    // An exporter that cannot be reached may have been unable to send its notices too.
    let mut memory = first_map::open(handle, device, terms, Part::Whole);
    // The driver lets only one context of a device have a buffer open, and on stock the other has closed it.
    if matches!(&memory, Err(error) if error.driver_code() == Some(CUDA_ERROR_INVALID_HANDLE)) {
        CACHE.lock().end_unleased(handle);
        closing::close_backlog();
        memory = first_map::open(handle, device, terms, Part::Whole);
    }
    let memory = memory.inspect_err(|_| close_what_is_quick())?;
    let mut cache = CACHE.lock();
    let waiting = cache.to_close.len();
    cache.misses += 1;
    let inserted = cache.insert(handle, device, terms, memory);
    if cache.to_close.len() > waiting {
        drop(cache);
        close_what_is_quick();
    }
    Ok(Mapped {
        range: inserted.map_err(|why| why.into_error(handle))?,
        was_cached: false,
    })
}

/// Gives gpumem's handle for CUDA's own, if an exporter that we know has that memory.
pub fn find_export(driver_handle: &[u8; 64]) -> Option<IpcHandle> {
    CACHE.lock().find_export(driver_handle)
}

/// Holds what is left of a run, as if the map had come before the exporter's unmap.
pub fn map_remnant(handle: &IpcHandle, device: Device, terms: Terms) -> Result<Range<usize>> {
    let mut memory = first_map::open(handle, device, terms, Part::Remnant)?;
    memory.is_held = true;
    let address = memory.range.start + handle.offset();
    CACHE.lock().add_lease(address, terms, None, false);
    Ok(memory.range.clone())
}

/// Notes an open that was left to the driver, so that its close goes there too.
pub fn note_drivers_open(address: usize, context: Context) {
    let terms = Terms::of(Holder::Driver(context), Until::Unmap);
    CACHE.lock().add_lease(address, terms, None, false);
}

/// Takes over the close of a mapping that the driver has opened in `context`, on the terms of an MPI's close.
pub fn close_when_idle(address: usize, context: Context) -> Result<()> {
    let memory = ImportedMemory::opened_by_driver(address, context)?;
    CACHE.lock().to_close.push(memory);
    closing::close_malloc_when_idle();
    catch_up_on_closes(address, true);
    closing::leave_the_rest();
    Ok(())
}

/// Whether an MPI still owes a close of `address`, even if the mapping that it opened there has gone.
pub fn is_open_in_mpi(address: usize) -> bool {
    has_mpi_lease(&leases_at(address))
}

pub fn leases_at(address: usize) -> Leases {
    CACHE.lock().ledger.at(address)
}

pub fn has_mapping_at(base: usize) -> bool {
    CACHE.lock().has_mapping_at(base)
}

/// Drops the mappings that an unseen device reset has taken, if `handle`'s is among them.
fn forget_if_vanished(handle: &IpcHandle, device: Device, terms: Terms) -> Result<()> {
    let cache = CACHE.lock();
    let memory = cache.memory_of(MappingKey::of(handle, device, terms));
    if memory.map_or(Ok(false), ImportedMemory::has_vanished)? {
        drop(cache);
        forget_where(|memory| memory.has_vanished() == Ok(true));
    }
    Ok(())
}

fn forget_where(is_gone: impl Fn(&ImportedMemory) -> bool) {
    let gone = CACHE.lock().take_vanished(is_gone);
    gone.into_iter().for_each(ImportedMemory::forget);
}

/// Drops the mappings that have gone with `context`, and ends the leases that were taken in it.
pub fn context_ended(context: Context) {
    let open_in_mpi = CACHE.lock().open_in_mpi(context);
    lost::add(open_in_mpi);
    forget_where(|memory| memory.context() == Some(context));
    let mut cache = CACHE.lock();
    let owed = cache.ledger.owed_in(context);
    owed.iter()
        .for_each(|&(address, holder)| _ = cache.unmap(address, holder));
    drop(cache);
    closing::leave_the_rest();
}

/// Ends one lease of `holder` at `address`, or fails. Only a `cudaMalloc` lease may wait for the GPU.
#[inline(always)]
pub fn unmap(address: usize, holder: Holder) -> Result<()> {
    let mut cache = CACHE.lock();
    let waiting = cache.to_close.len();
    let lease = cache.unmap(address, holder);
    let has_ended_some = cache.to_close.len() > waiting;
    drop(cache);
    let lease =
        lease.ok_or_else(|| invalid!("{address:#x} is not the base of an IPC mapping in use"))?;
    if has_ended_some {
        close_what_is_quick();
    }
    if lease.is_malloc && (has_ended_some || waiting > 0) {
        catch_up_on_closes(address, matches!(holder, Holder::Mpi(_)));
    } else if lease.is_malloc && lease.mapping.is_none() && matches!(holder, Holder::Mpi(_)) {
        // The background thread may be closing this very mapping, and stock's close would have finished.
        drop(closing::MALLOC_IMPORTS.lock());
    } else if let Holder::Program(_) = holder {
        // A descriptor that waits to be closed keeps its memory allocated too.
        closing::close_others();
    }
    Ok(())
}

/// Closes the ended `cudaMalloc` mappings now, if the exporter would otherwise go short of memory. That waits
/// for the GPU, as stock CUDA does whenever it closes such memory.
#[inline(never)]
fn catch_up_on_closes(address: usize, is_mpis: bool) {
    let cache = CACHE.lock();
    let is_late = cache.to_close.iter().any(|it| it.range.start == address);
    // A close names only an address. While the MPI has another open there, it may mean a mapping long gone.
    let allowance = match is_mpis {
        true if has_mpi_lease(&cache.ledger.at(address)) => usize::MAX,
        true if is_late => BEYOND_STOCK_BYTES,
        true if !cache.has_mapping_at(address) => usize::MAX,
        _ => cache.idle_limit.bytes,
    };
    let is_behind = cache.backlog() > allowance;
    drop(cache);
    let may_wait = || !is_mpis || !ranks::has_one_that_adds_mappings();
    if (is_behind && may_wait()) || !launches::can_hold_back() {
        closing::close_backlog();
    }
}

fn close_what_is_quick() {
    closing::close_ended_others();
    closing::close_malloc_when_idle();
    closing::leave_the_rest();
}

/// Lets go of released memory now, for an allocation that needs the room. The program's launches are held back for
/// up to `patience`, so that its queued work can end. What stays is left to the background thread.
pub fn close_released(patience: Duration) {
    CACHE.lock().catch_up_with_all();
    closing::close_others();
    closing::drain_and_close(patience.max(closing::DRAIN_TIME));
    closing::leave_the_rest();
}

/// Ends every idle mapping, and then closes what [`close_released`] can.
pub fn trim() {
    CACHE.lock().evict_beyond(Amount::NONE);
    close_released(Duration::ZERO);
    if !launches::can_hold_back() {
        closing::close_backlog();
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
