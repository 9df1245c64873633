//! Pointer queries: from the registry while the interception keeps it true, else from the driver.
//! All but [`peek`] need gpumem to have started.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::error::{Error, Result, invalid};
use crate::base::process;
use crate::base::readable::is_readable;
use crate::driver::devices;
use crate::driver::pointer::{self, Location};
use crate::driver::sys::CUDA_ERROR_NOT_PERMITTED;
use crate::ipc::export;
use crate::lifecycle::{free, free_hooks};
use crate::patch::{self, Trust};
use crate::registry::{self, Answer, Entry, Kind, State};

/// CUDA places its own memory on at least this boundary.
const HOST_PAGE: usize = 4096;

static DRIVER_QUERIES: AtomicU64 = AtomicU64::new(0);

pub fn driver_queries() -> u64 {
    DRIVER_QUERIES.load(Relaxed)
}

/// Gives the live buffer at `address` if the registry has it ready, with no lock, write or panic.
#[inline(always)]
pub fn peek(address: usize) -> Option<Entry> {
    if !patch::trusts(Trust::MEMORY) || process::is_forked_child() {
        return None;
    }
    registry::peek(address).filter(|entry| entry.state == State::Live)
}

/// Gives the kind of memory at `address` and its device, as `cudaPointerGetAttributes` does.
pub fn locate(address: usize) -> Result<Location> {
    // A forked child keeps its parent's host memory, but can use none of CUDA's.
    if process::is_forked_child() {
        return match registry::peek(address).filter(|entry| entry.kind != Kind::Pageable) {
            Some(_) => process::refuse_in_forked_child().map(|()| Location::UNREGISTERED),
            None => Ok(Location::UNREGISTERED),
        };
    }
    if address < HOST_PAGE || !devices::are_listed() {
        return Ok(Location::UNREGISTERED);
    }
    let located = if patch::trusts(Trust::MEMORY) {
        look_up(address).map(|entry| entry.map_or(Location::UNREGISTERED, |entry| entry.location))
    } else {
        patch::verify(Trust::MEMORY);
        DRIVER_QUERIES.fetch_add(1, Relaxed);
        pointer::locate(address)
    };
    // The driver answers nothing inside a stream's host function, where MPICH sends and receives.
    located.or_else(|error| match error.driver_code() {
        Some(CUDA_ERROR_NOT_PERMITTED) if is_readable(address) => Ok(Location::UNREGISTERED),
        _ => Err(error),
    })
}

/// Gives the live buffer that holds `address`. Without the interception, this query is where a missed free of
/// an exported buffer is noticed.
#[inline]
pub fn buffer(address: usize) -> Result<Option<Entry>> {
    process::refuse_in_forked_child()?;
    if address < HOST_PAGE || !devices::are_listed() {
        return Ok(None);
    }
    // A sender decides by this answer whether its handle still holds, so check every entry point.
    if (patch::trusts(Trust::MEMORY) && !export::any()) || patch::verify(Trust::MEMORY) {
        return look_up(address);
    }
    export::note_missing_frees();
    if let Some(entry) = registry::find(address).filter(|entry| entry.kind == Kind::Gsan) {
        return Ok(Some(entry).filter(|entry| entry.state != State::Cached));
    }
    DRIVER_QUERIES.fetch_add(1, Relaxed);
    let entry = registry::describe(address)?.map(|described| described.buffer.entry);
    let range = entry
        .as_ref()
        .map_or(address..address.saturating_add(1), |entry| {
            entry.range.clone()
        });
    free::notice_missed(&range)?;
    Ok(entry)
}

#[inline]
pub fn required_buffer(address: usize) -> Result<Entry> {
    buffer(address)?.ok_or_else(|| not_live(address))
}

fn not_live(address: usize) -> Error {
    invalid!("{address:#x} is not in any live CUDA allocation")
}

/// Gives the range of the buffer that holds `address`. A free hook gets that of the buffer being freed.
#[inline]
pub fn bounds(address: usize) -> Result<Range<usize>> {
    match free_hooks::announced(address) {
        Some(range) => Ok(range),
        None => required_buffer(address).map(|entry| entry.range),
    }
}

/// Gives an id that no other buffer of this process has had, even one in the same recycled memory.
pub fn buffer_id(address: usize) -> Result<u64> {
    required_buffer(address)?;
    match registry::buffer_at(address).filter(|buffer| buffer.own_id != 0) {
        Some(owned) if patch::trusts(Trust::MEMORY) => Ok(owned.own_id),
        _ => Ok(registry::describe(address)?
            .ok_or_else(|| not_live(address))?
            .buffer
            .driver_id),
    }
}

#[inline]
fn look_up(address: usize) -> Result<Option<Entry>> {
    registry::find_or_learn(address, || ask_driver(address))
}

#[cold]
fn ask_driver(address: usize) -> Result<Answer> {
    DRIVER_QUERIES.fetch_add(1, Relaxed);
    Ok(match registry::describe(address)? {
        Some(described) if described.can_be_recorded => Answer::Buffer(described.buffer),
        Some(described) => Answer::ForNow(Some(described.buffer.entry)),
        // Device memory can appear with no call only in the driver's own, unreadable, address ranges.
        None if !patch::trusts(Trust::HOST_ADDRESSES) || !is_readable(address) => {
            Answer::ForNow(None)
        }
        // A registration may cover part of a page, so after missed calls only this one address is known.
        None if patch::has_missed_calls() => Answer::HostMemory(address..address + 1),
        None => Answer::HostMemory(address & !(HOST_PAGE - 1)..(address | (HOST_PAGE - 1)) + 1),
    })
}
