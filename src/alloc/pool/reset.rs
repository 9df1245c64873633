//! The driver's pool memory outlives its device's context, and chunks do not. So gpumem keeps the
//! context from its last release, and carries live blocks over a reset.

use std::sync::Arc;

use super::pieces::ChunkId;
use super::spares::{Backing, Memory};
use super::state::{ServedPool, is_in_use, state};
use super::{carried, chunks};
use crate::base::error::{Result, retry_once};
use crate::base::sync::{Mutex, Rank};
use crate::driver::vmm::{self, Physical, Reservation};
use crate::driver::{Context, Device, api, copy};
use crate::ipc::export;
use crate::lifecycle::free_hooks;
use crate::lifecycle::pressure::{self, Request};
use crate::registry;

/// The devices whose primary context the pool holds a reference to.
static RETAINED: Mutex<Vec<Device>> = Mutex::new(Rank::Leaf, Vec::new());

fn live_chunks(device: Device) -> Vec<(ChunkId, Memory)> {
    let state = state();
    let live = state.chunks.iter().filter(|(_, chunk)| {
        let is_plain = matches!(chunk.memory.backing, Backing::Plain(..));
        chunk.live > 0 && chunk.memory.device == device && is_plain
    });
    live.map(|(id, chunk)| (id, chunk.memory.clone())).collect()
}

/// Call this before each of the program's releases of a primary context, which may be the last.
/// It says whether the caller must release the pool's own reference too.
pub fn before_release(device: Device) -> bool {
    if !is_in_use() {
        return false;
    }
    let has_blocks = |pool: &ServedPool| pool.device == device && pool.used.now > 0;
    let is_needed = state().pools.iter().any(|(_, pool)| has_blocks(pool));
    let mut retained = RETAINED.lock();
    let was_retained = retained.contains(&device);
    retained.retain(|&other| other != device);
    retained.extend(is_needed.then_some(device));
    drop(retained);
    let retain = || match Context::is_primary_active(device)? {
        true => api::cuDevicePrimaryCtxRetain(&mut Context::default(), device).map(|()| true),
        false => Ok(false),
    };
    if is_needed && !was_retained && retry_once(retain) != Ok(true) {
        RETAINED.lock().retain(|&other| other != device);
    }
    was_retained && !is_needed
}

/// Runs the program's `reset` of the device. Its live blocks keep their addresses and contents.
pub fn reset<E>(device: Device, reset: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
    if !is_in_use() {
        return reset();
    }
    let moving: Vec<_> = live_chunks(device).into_iter().filter_map(save).collect();
    let is_here = |memory: &&Memory| memory.device == device;
    let all: Vec<Memory> = state().held.values().filter(is_here).cloned().collect();
    for memory in all {
        if let Backing::Plain(context, _) | Backing::Moving(context, _) = memory.backing {
            if export::is_exported(&memory.range) {
                free_hooks::fire_for_handles(memory.range.clone());
            }
            // The free hooks are for blocks, so the reset must not find the chunk.
            let _ = chunks::end(&memory, context, || Ok(()));
        }
    }
    let outcome = reset();
    let ended = moving.iter().filter(|_| outcome.is_ok());
    let reserved = carried::reserve_around(ended.map(|(_, memory, _)| memory.range.clone()));
    for (id, memory, copy) in moving {
        match outcome {
            Ok(()) => restore(id, &memory, copy, &reserved),
            Err(_) => set_backing(id, memory.backing),
        }
    }
    if outcome.is_ok() {
        // No MPI could send from the chunks that are left, so no new block is put there.
        let mut state = state();
        let here = state.pools.iter().filter(|(_, pool)| pool.device == device);
        for id in here.map(|(id, _)| id).collect::<Vec<_>>() {
            state.pools[id].groups = state.new_groups();
        }
    }
    outcome
}

fn set_backing(id: ChunkId, backing: Backing) {
    let mut state = state();
    state.chunks[id].memory.backing = backing;
    let memory = state.chunks[id].memory.clone();
    state.hold(&memory);
}

fn save((id, memory): (ChunkId, Memory)) -> Option<(ChunkId, Memory, Result<Physical>)> {
    let Backing::Plain(context, driver_id) = memory.backing else {
        return None;
    };
    set_backing(id, Backing::Moving(context, driver_id));
    let (device, size) = (memory.device, memory.range.len());
    let create = || Physical::create(size, &vmm::properties(device, 0, false));
    let copy = pressure::make_room(Request::of(size, device), create).and_then(|physical| {
        let _entered = context.enter()?;
        let place = Reservation::new(size, 0)?;
        let mapping = vmm::Mapping::new(place.range(), &physical)?;
        vmm::grant_access(mapping.range(), &[device])?;
        Context::synchronize_current()?;
        // SAFETY: both ranges are device memory.
        unsafe { copy::copy(place.range().start, memory.range.start, size) }?;
        Ok(physical)
    });
    Some((id, memory, copy))
}

fn restore(id: ChunkId, memory: &Memory, copy: Result<Physical>, reserved: &[Arc<Reservation>]) {
    let (device, range, start) = (memory.device, memory.range.clone(), memory.range.start);
    // Memory with no contents still keeps the address from a buffer that a late free would end.
    let physical = copy.or_else(|error| {
        log::warn!("stream-ordered memory at {start:#x} loses its contents in the reset: {error}");
        Physical::create(range.len(), &vmm::properties(device, 0, false))
    });
    let mut accessors = {
        let state = state();
        state.pools[state.chunks[id].pool].peers.clone()
    };
    accessors.push(device);
    match physical.and_then(|it| carried::map(range.clone(), &it, &accessors, reserved)) {
        Ok(()) => set_backing(id, Backing::Carried),
        Err(error) => {
            log::warn!("stream-ordered memory at {start:#x} has gone with the reset: {error}");
            let mut state = state();
            state.remove_chunk(id);
            state.held.remove(&start);
        }
    }
    registry::forget(range);
}
