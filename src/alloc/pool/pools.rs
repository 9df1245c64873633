//! Which of the driver's pools gpumem serves, and their settings and counters.

use super::state::{Counter, PoolId, ServedPool, is_in_use, state};
use super::turnover::Turnover;
use super::{chunks, peers, progress};
use crate::base::config::{Mode, settings};
use crate::base::error::{Result, retry_once};
use crate::base::program;
use crate::driver::{Context, Device, Pool, StreamRef, devices, sys};
use crate::order::fence;

/// The driver rounds a pool's `maxSize` up to this.
const LIMIT_STEP: usize = 32 << 20;

#[inline]
pub fn is_on() -> bool {
    match settings().pool {
        Mode::Off => false,
        Mode::On => true,
        Mode::Auto => program::is_preloaded_or_relinked() && program::has_mpi(),
    }
}

/// Follows the program's new pool even before an MPI is loaded, since one may come.
pub fn created(handle: Pool, properties: &sys::CUmemPoolProps) {
    let [windows_attributes, most, others @ ..] = properties.rest;
    let is_plain = properties.allocType == sys::CU_MEM_ALLOCATION_TYPE_PINNED
        && properties.location.r#type == sys::CU_MEM_LOCATION_TYPE_DEVICE
        && (properties.handleTypes, windows_attributes) == (0, 0)
        && others.iter().all(|&word| word == 0);
    if is_plain && settings().pool != Mode::Off {
        let limit = (most as usize).checked_next_multiple_of(LIMIT_STEP);
        let limit = limit.filter(|&limit| limit > 0).unwrap_or(usize::MAX);
        state().add_pool(handle, Device(properties.location.id), limit);
    }
}

/// Says whether `handle` is the device's default pool, which is served from now on.
#[cold]
pub fn add_if_default(handle: Pool, device: Device) -> bool {
    if Pool::default_of(device) != Ok(handle) {
        return false;
    }
    let mut state = state();
    if state.pool(handle).is_none() {
        state.add_pool(handle, device, usize::MAX);
    }
    drop(state);
    let read = read_threshold(handle).and_then(|()| read_access(handle));
    read.inspect_err(|_| id_of(handle).into_iter().for_each(destroyed))
        .is_ok()
}

pub fn id_of(handle: Pool) -> Option<PoolId> {
    state().by_handle.get(&handle).copied()
}

pub fn destroyed(id: PoolId) {
    state().destroy_pool(id);
    if is_in_use() {
        progress::poll();
        let ended = state().remove_idle(|state, chunk| state.pools[chunk.pool].is_destroyed);
        chunks::release(ended);
        chunks::wake();
    }
}

fn read_threshold(handle: Pool) -> Result<()> {
    let threshold = retry_once(|| handle.release_threshold())?;
    if let Some(pool) = state().pool(handle) {
        pool.threshold = threshold;
    }
    Ok(())
}

/// Call this when the program has set who may reach the pool.
pub fn read_access(handle: Pool) -> Result<()> {
    let Some(device) = state().pool(handle).map(|pool| pool.device) else {
        return Ok(());
    };
    let mut peers = Vec::new();
    for peer in devices::each()?.filter(|&peer| peer != device) {
        if peer.can_access(device)? && handle.is_accessible_from(peer)? {
            peers.push(peer);
        }
    }
    if let Some(pool) = state().pool(handle) {
        pool.peers = peers;
    }
    peers::link()
}

/// Call this when the driver has accepted the program's value.
pub fn attribute_set(handle: Pool, attribute: i32) {
    let mut state = state();
    let Some(pool) = state.pool(handle) else {
        return;
    };
    let restart = |counter: &mut Counter| counter.high = counter.now;
    match attribute {
        sys::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => restart(&mut pool.reserved),
        sys::CU_MEMPOOL_ATTR_USED_MEM_HIGH => restart(&mut pool.used),
        sys::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => {
            drop(state);
            let _ = read_threshold(handle);
        }
        _ => {}
    }
}

/// gpumem's part of a usage counter. The driver has the rest.
pub fn counter(handle: Pool, attribute: i32) -> Option<usize> {
    let mut state = is_in_use().then(state)?;
    let pool = state.pool(handle)?;
    match attribute {
        sys::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT => Some(pool.reserved.now),
        sys::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => Some(pool.reserved.high),
        sys::CU_MEMPOOL_ATTR_USED_MEM_CURRENT => Some(pool.used.now),
        sys::CU_MEMPOOL_ATTR_USED_MEM_HIGH => Some(pool.used.high),
        _ => None,
    }
}

/// The program wants the memory back, so none of it stays as a spare.
pub fn trim(handle: Pool, keep: usize) {
    let lower = |pool: &mut ServedPool| {
        pool.most_reserved = pool.most_reserved.min(keep);
        pool.turnover = Turnover::default();
        pool.device
    };
    let Some(device) = state().pool(handle).map(lower) else {
        return;
    };
    progress::poll();
    let trimmed = state().remove_idle(|state, chunk| {
        let left = state.pools[chunk.pool].reserved.now - chunk.memory.range.len();
        state.by_handle.get(&handle) == Some(&chunk.pool) && left >= keep
    });
    chunks::release(trimmed);
    chunks::shrink_spares(device, 0);
}

/// What one of the program's calls waits for.
#[derive(Clone, Copy)]
pub enum Wait {
    Stream(StreamRef),
    /// `None` is the current one.
    Context(Option<Context>),
    Event,
}

/// Follows the program's `wait`, after which the driver too applies its release thresholds.
#[inline(always)]
pub fn synchronize<E>(what: Wait, wait: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
    match is_in_use() {
        true => follow_wait(what, wait),
        false => wait(),
    }
}

#[inline(never)]
fn follow_wait<E>(what: Wait, wait: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
    // Inside a stream's host function the driver allows a wait, and neither of these questions.
    let (lane, context) = match what {
        Wait::Stream(stream) => (stream.id().ok(), None),
        Wait::Context(named) => (None, named.or_else(|| Context::current().ok()?)),
        Wait::Event => (None, None),
    };
    let began = fence::tick();
    wait()?;
    match (lane, context, what) {
        (Some(lane), ..) => state().pass(lane, began),
        (_, Some(context), _) => state().pass_where(|facts| facts.context == context, began),
        (.., Wait::Event) => {}
        _ => return Ok(()),
    }
    chunks::apply_thresholds();
    Ok(())
}

pub struct Usage {
    pub live_bytes: u64,
    pub reserved_bytes: u64,
    pub cached_bytes: u64,
    pub hits: u64,
    pub misses: u64,
}

pub fn usage() -> Usage {
    let state = state();
    let pools = || state.pools.iter().map(|(_, pool)| pool);
    Usage {
        live_bytes: pools().map(|pool| pool.used.now as u64).sum(),
        reserved_bytes: pools().map(|pool| pool.reserved.now as u64).sum(),
        cached_bytes: state.spares.total_bytes() as u64,
        hits: state.counts.hits,
        misses: state.counts.misses,
    }
}
