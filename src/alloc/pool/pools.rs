//! Which of the driver's pools gpumem serves, and their settings and counters.

use std::collections::HashSet;

use super::blocks::CACHE;
use super::state::{PoolId, ServedPool, Stage, is_in_use, state};
use super::{peers, progress};
use crate::base::config::{Mode, settings};
use crate::base::error::{Result, retry_once};
use crate::driver::{Device, Pool, sys};
use crate::order::frees;

/// The driver rounds a pool's `maxSize` up to this.
const LIMIT_STEP: usize = 32 << 20;

/// Follows the program's new pool, if it is a plain one. An MPI need not be loaded yet, since one may come.
pub fn created(handle: Pool, properties: &sys::CUmemPoolProps) {
    let [windows_attributes, most, others @ ..] = properties.rest;
    let is_plain = properties.allocType == sys::CU_MEM_ALLOCATION_TYPE_PINNED
        && properties.location.r#type == sys::CU_MEM_LOCATION_TYPE_DEVICE
        && (properties.handleTypes, windows_attributes) == (0, 0)
        && others.iter().all(|&word| word == 0);
    if is_plain && settings().pool != Mode::Off {
        let limit = (most as usize).checked_next_multiple_of(LIMIT_STEP);
        destroyed(id_of(handle));
        add(
            handle,
            Device(properties.location.id),
            limit.filter(|&it| it > 0),
        );
    }
}

fn add(handle: Pool, device: Device, limit: Option<usize>) {
    let mut state = state();
    if !state.ids.contains_key(&handle) {
        state.last_id += 1;
        let id = state.last_id;
        let pool = ServedPool {
            device,
            limit,
            ..ServedPool::default()
        };
        state.ids.insert(handle, id);
        state.pools.insert(id, pool);
    }
}

fn id_of(handle: Pool) -> Option<PoolId> {
    state().ids.get(&handle).copied()
}

/// Gives the pool's id if gpumem serves it for streams of `device`.
#[inline]
pub(super) fn id_for(handle: Pool, device: Device) -> Option<PoolId> {
    let state = state();
    if let Some(&id) = state.ids.get(&handle) {
        return (state.pools[&id].device == device).then_some(id);
    }
    drop(state);
    if Pool::default_of(device) != Ok(handle) {
        return None;
    }
    add(handle, device, None);
    if read_threshold(handle)
        .and_then(|()| read_access(handle))
        .is_err()
    {
        destroyed(id_of(handle));
    }
    id_of(handle)
}

/// Serves `cuMemPoolDestroy`, where `forward` says whether the driver has destroyed the pool.
pub fn destroy(handle: Pool, forward: impl FnOnce() -> bool) {
    // The handle goes first, since no thread may ask about it meanwhile, and a new pool may get it at once.
    let id = state().ids.remove(&handle);
    match forward() {
        true => destroyed(id),
        false => state().ids.extend(id.map(|id| (handle, id))),
    }
}

/// Forgets a destroyed pool. Its live blocks stay, and go back to the driver when they are freed.
fn destroyed(id: Option<PoolId>) {
    if let Some(id) = id {
        release_spares(id, 0);
        let mut state = state();
        state.pools.remove(&id);
        state.ids.retain(|_, other| *other != id);
    }
}

/// Serves `cuMemPoolTrimTo`: releases the pool's spare blocks, beyond `keep` reserved bytes.
pub fn trim(handle: Pool, keep: usize) {
    if let Some(id) = id_of(handle) {
        release_spares(id, keep);
    }
}

fn release_spares(id: PoolId, keep: usize) {
    progress::poll(&CACHE);
    let mut state = state();
    let Some(pool) = state.pools.get_mut(&id) else {
        return;
    };
    pool.floor = pool.floor.min(keep);
    let device = pool.device;
    let mut excess = pool.held + pool.spare - keep.clamp(pool.held, pool.reserved());
    let mut chosen = HashSet::new();
    for (key, block) in &state.blocks {
        if excess > 0 && block.pool == id && block.stage == Stage::Spare {
            excess = excess.saturating_sub(block.size);
            chosen.insert(key as u64);
        }
    }
    drop(state);
    if !chosen.is_empty() {
        CACHE.release_each(|table| table.pop_clean_where(device, |it| chosen.contains(&it.handle)));
    }
}

fn read_threshold(handle: Pool) -> Result<()> {
    let threshold = retry_once(|| handle.release_threshold())?;
    if let Some(pool) = state().pool(handle) {
        pool.threshold = threshold;
    }
    Ok(())
}

/// Applies the pool's peer access to its blocks. Call this when the program has set that access.
pub fn read_access(handle: Pool) -> Result<()> {
    let device = state().pool(handle).map(|pool| pool.device);
    device.map_or(Ok(()), |device| peers::read_access(handle, device))
}

/// Follows a change of a pool's attribute. Call this once the driver has accepted the program's value.
pub fn attribute_set(handle: Pool, attribute: i32) {
    progress::poll(&CACHE);
    let mut state = state();
    let Some(pool) = state.pool(handle) else {
        return;
    };
    match attribute {
        sys::CU_MEMPOOL_ATTR_USED_MEM_HIGH => (pool.most[0], pool.joint_most[0]) = (pool.used, 0),
        sys::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => {
            (pool.most[1], pool.joint_most[1]) = (pool.levels()[1], 0)
        }
        sys::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD => {
            drop(state);
            let _ = read_threshold(handle);
        }
        _ => {}
    }
}

/// Gives a usage counter with gpumem's blocks in it. `drivers` reads the driver's own value.
pub fn counter(handle: Pool, attribute: i32, drivers: impl FnOnce() -> usize) -> Option<usize> {
    if attribute == sys::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT {
        progress::poll(&CACHE);
    }
    if !is_in_use() {
        return None;
    }
    let mut state = state();
    let pool = state.pool(handle)?;
    Some(match attribute {
        sys::CU_MEMPOOL_ATTR_USED_MEM_CURRENT => pool.used + drivers(),
        sys::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT => {
            let reserved = pool.reserved_counter(drivers());
            pool.joint_most[1] = pool.joint_most[1].max(reserved);
            reserved
        }
        sys::CU_MEMPOOL_ATTR_USED_MEM_HIGH => pool.joint_most[0].max(pool.most[0] + drivers()),
        sys::CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH => {
            // A trim lowers the floor, and must not take back a mark that the program has read.
            pool.joint_most[1] = (pool.joint_most[1].max(pool.floor)).max(pool.most[1] + drivers());
            pool.joint_most[1]
        }
        _ => return None,
    })
}

/// Ends the wait of finished blocks, and gives the bytes of `device` that release thresholds would keep on stock
/// beyond what the pools hold now. A program may count on that memory, so it must not be reported as free.
pub fn owed_to_thresholds(device: Device) -> usize {
    if !is_in_use() {
        return 0;
    }
    progress::poll(&CACHE);
    // This guard also keeps the pools from being destroyed.
    let unblocked = frees::exclude();
    let state = state();
    let owed = state.ids.iter().filter_map(|(&handle, id)| {
        let pool = state.pools.get(id).filter(|it| it.device == device)?;
        let bytes = pool.floor.min(pool.threshold).saturating_sub(pool.held);
        (bytes > 0).then_some((handle, bytes))
    });
    let owed: Vec<(Pool, usize)> = owed.collect();
    drop(state);
    let beyond_drivers = |(handle, bytes): (Pool, usize)| {
        let name = sys::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
        let drivers = unblocked.as_ref().and_then(|_| handle.attribute(name).ok());
        bytes.saturating_sub(drivers.unwrap_or(0) as usize)
    };
    owed.into_iter().map(beyond_drivers).sum()
}

/// Ends the reservations of [`owed_to_thresholds`], whose memory the process has taken.
pub fn give_up_thresholds(device: Device) {
    state().give_up_thresholds(device);
}

pub struct Usage {
    pub live_bytes: u64,
    pub reserved_bytes: u64,
    pub cached_bytes: u64,
    pub hits: u64,
    pub misses: u64,
}

pub fn usage() -> Usage {
    progress::poll(&CACHE);
    let state = state();
    let blocks = CACHE.table().usage();
    let within_thresholds = state
        .pools
        .values()
        .map(|it| it.reserved() - it.held)
        .sum::<usize>() as u64;
    Usage {
        live_bytes: blocks.live_bytes - blocks.rounding_waste_bytes,
        reserved_bytes: blocks.live_bytes + blocks.pending_bytes + within_thresholds,
        cached_bytes: (blocks.cached_bytes - blocks.pending_bytes)
            .saturating_sub(within_thresholds),
        hits: blocks.hits,
        misses: blocks.misses,
    }
}
