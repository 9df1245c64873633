//! Takes chunks from the driver, keeps spare ones within the budget, and gives them back.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::shortage::Shortage;
use super::spares::{Backing, Memory};
use super::state::{State, is_in_use, state};
use super::{carried, lane, peers, progress};
use crate::base::clock::{Time, coarse_time};
use crate::base::config::{Keep, settings};
use crate::base::error::{Error, Result, retry_once};
use crate::base::sync::{Mutex, Rank};
use crate::base::worker::Next;
use crate::driver::loader::output;
use crate::driver::pointer::{self, Location};
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Context, Device, api};
use crate::lifecycle::free::{self, How};
use crate::lifecycle::owner::{self, Registration, Store};
use crate::lifecycle::upkeep::WORKER;
use crate::lifecycle::{budget, pressure, release};
use crate::order::contexts::{self, KeepAlive};
use crate::order::fence;
use crate::patch::{self, Trust};
use crate::registry::{self, Buffer, Claimed, Kind};

static OWNER: Registration = Registration::new(&PoolOwner, None);
/// It is held while chunks are released, so that an allocation that needs the room can wait.
static RELEASING: Mutex<()> = Mutex::new(Rank::CacheRelease, ());

/// Whether the buffer that starts at `base` is one of the pool's chunks.
pub fn is_chunk(base: usize) -> bool {
    let owner = || Some(registry::buffer_at(base)?.ownership?.owner);
    is_in_use() && owner() == Some(OWNER.ownership(0).owner)
}

/// To the registry a chunk is one `cudaMalloc` buffer, so bounds and handles name the whole of it.
pub fn create(context: Context, device: Device, size: usize) -> Result<Memory> {
    budget::prepare()?;
    pressure::let_neighbours_ask(device);
    let (_relaxed, _entered) = (RelaxedCapture::enter()?, context.enter()?);
    let ending = || Error::Unsupported("a context is being destroyed".into());
    contexts::own_stream(&contexts::keep_alive_soon().ok_or_else(ending)?, context)?;
    let base = output(|base| api::cuMemAlloc_v2(base, size))?;
    let driver_id = pointer::buffer_id(base).ok().flatten().unwrap_or(0);
    let memory = Memory {
        range: base..base + size,
        device,
        backing: Backing::Plain(context, driver_id),
    };
    if registry::insert(&record(&memory, context).owned(OWNER.ownership(0))).is_err() {
        patch::note_missed_calls();
    }
    let mut state = state();
    state.hold(&memory);
    state.spares.set_spent(&memory, false);
    let demand = state.spares.demand(device);
    demand.note_miss(size, coarse_time(), settings().cache_idle);
    Ok(memory)
}

fn record(memory: &Memory, context: Context) -> Buffer {
    let location = Location::on(memory.device);
    Buffer::new(memory.range.clone(), location, Kind::Malloc).in_context(Some(context))
}

fn publish(state: &State, device: Device) {
    if let Some(budget) = budget::of(device) {
        budget.set_held(OWNER.id(), state.spares.bytes(device));
    }
}

pub fn take_spare(device: Device, sizes: &RangeInclusive<usize>) -> Option<Memory> {
    let mut state = state();
    let memory = state.spares.take(device, sizes)?;
    publish(&state, device);
    Some(memory)
}

/// Keeps each that is likely to be asked for again and that the budget has room for.
pub fn keep_or_release(chunks: Vec<Memory>) {
    release(chunks.into_iter().filter(|memory| !keep(memory)).collect());
}

fn keep(memory: &Memory) -> bool {
    let (device, size) = (memory.device, memory.range.len());
    let (now, idle) = (coarse_time(), settings().cache_idle);
    let is_reusable = matches!(memory.backing, Backing::Plain(..)) && patch::trusts(Trust::REUSE);
    let Some(budget) = budget::of(device).filter(|_| is_reusable) else {
        return false;
    };
    state().spares.demand(device).note_free(size, now, idle);
    let is_wanted = settings().cache_keep == Keep::Always
        || state().spares.demand(device).is_expected(size, now, idle);
    let is_wanted = is_wanted && WORKER.is_running();
    let room = || budget.allowance(OWNER.id(), None).checked_sub(size);
    let fits = |state: &State| Some(state.spares.bytes(device)) <= room();
    if is_wanted && !fits(&state()) {
        budget.make_room(OWNER.id(), size, None);
        room().inspect(|&room| shrink_spares(device, room));
    }
    let mut state = state();
    if !is_wanted || !fits(&state) || !state.holds(memory) {
        return false;
    }

    state.spares.put(memory.clone(), now);
    publish(&state, device);
    let was_scheduled = std::mem::replace(&mut state.is_scheduled, true);
    drop(state);
    if !was_scheduled {
        WORKER.request();
    }
    true
}

pub fn shrink_spares(device: Device, most: usize) {
    release_spares(|memory, _, bytes| memory.device == device && bytes > most);
}

fn release_spares(is_chosen: impl Fn(&Memory, Time, usize) -> bool) {
    let mut state = state();
    let chosen = state.spares.remove(is_chosen);
    chosen.iter().for_each(|it| publish(&state, it.device));
    drop(state);
    release(chosen);
}

/// No work may still use these. One that cannot go now becomes a spare.
pub fn release(chunks: Vec<Memory>) {
    if !chunks.is_empty() {
        release_taken(|| chunks);
    }
}

/// An allocation that needs the room finds what `take` gives either in its place or gone.
fn release_taken(take: impl FnOnce() -> Vec<Memory>) {
    // The driver refuses every release inside a stream's host function.
    let alive = Context::current()
        .ok()
        .and_then(|_| contexts::keep_alive_soon());
    let _releasing = alive.as_ref().map(|_| RELEASING.lock());
    for memory in take() {
        let mut held = state();
        if !held.holds(&memory) {
            continue;
        }
        if let Some(alive) = &alive {
            // Once the driver has it back, the address may be anybody's.
            held.held.remove(&memory.range.start);
            drop(held);
            let Err(error) = give_back(alive, &memory) else {
                budget::of(memory.device).inspect(|budget| budget.note_release());
                continue;
            };
            log::info!("a pool's chunk stays for now: {error}");
            held = state();
            held.hold(&memory);
            held.spares.set_spent(&memory, true);
        }
        let device = memory.device;
        held.spares.put(memory, coarse_time());
        publish(&held, device);
        drop(held);
        wake();
    }
}

fn give_back(alive: &KeepAlive, memory: &Memory) -> Result<()> {
    let base = memory.range.start;
    match memory.backing {
        Backing::Carried => {
            registry::departing(memory.range.clone(), || carried::unmap(base));
            Ok(())
        }
        // A reset that went unseen has taken it.
        Backing::Plain(_, id)
            if id != 0 && retry_once(|| pointer::buffer_id(base))? != Some(id) =>
        {
            Ok(())
        }
        Backing::Plain(context, _) | Backing::Moving(context, _) => end(memory, context, || {
            retry_once(|| release::free_without_waiting(alive, context, base))
        }),
    }
}

/// Ends the chunk's record and its handles, so that peers let go of it.
pub fn end(memory: &Memory, context: Context, release: impl FnOnce() -> Result<()>) -> Result<()> {
    let claim = match registry::claim_recorded(memory.range.start, 0) {
        Claimed::Won(claim) => claim,
        _ => registry::claim_range(record(memory, context)),
    };
    free::run([claim], How::Evict, release)
}

/// Takes what is above their release thresholds from the pools. Says whether more is to come.
pub fn apply_thresholds() -> bool {
    for (_, pool) in &mut state().pools {
        pool.most_reserved = pool.most_reserved.min(pool.threshold);
    }
    let has_excess = || state().pools.iter().any(|(_, pool)| pool.has_excess());
    let retire = || {
        let excess = state().remove_idle(|state, chunk| state.pools[chunk.pool].has_excess());
        keep_or_release(excess);
    };
    if has_excess() {
        retire();
    }
    has_excess() && {
        progress::poll();
        retire();
        has_excess()
    }
}

pub fn wake() {
    if WORKER.is_running() {
        WORKER.request();
    }
}

fn run_once() -> Next {
    // A destroyed pool's memory goes with no further call of the program's.
    let is_ending = || {
        let state = state();
        let mut pools = state.pools.iter();
        pools.any(|(_, pool)| pool.is_destroyed && pool.vacant > 0)
    };
    if is_ending() {
        progress::poll();
        let ended = state().remove_idle(|state, chunk| state.pools[chunk.pool].is_destroyed);
        release(ended);
    }
    let (now, idle) = (coarse_time(), settings().cache_idle);
    release_spares(|_, since, _| !now.is_within(idle, since));
    let next = release_transient();
    if is_ending() {
        return next.min(Next::Poll);
    }
    let mut state = state();
    let left = |since| idle.saturating_sub(coarse_time().since(since));
    let left = state.spares.oldest().map(left);
    state.is_scheduled = left.is_some();
    next.min(Next::after(left))
}

fn release_transient() -> Next {
    let mut has_released = false;
    if state().has_vacant_transient() {
        progress::poll();
        release_taken(|| {
            let idle = state().remove_idle(|_, chunk| chunk.is_transient);
            has_released = !idle.is_empty();
            idle
        });
    }
    let mut state = state();
    let has_work_left = state.has_vacant_transient();
    state.sweep.finish(has_released, has_work_left)
}

struct PoolOwner;

impl Store for PoolOwner {
    fn shrink(&self, memory: owner::Memory, bytes: usize) {
        if let owner::Memory::Device(device) = memory {
            shrink_spares(device, bytes);
        }
    }

    /// What the pools reserve and do not use goes too, as the driver's does.
    fn give_way(&self, device: Device) {
        shrink_spares(device, 0);
        progress::poll();
        let idle = state().remove_idle(|_, chunk| chunk.memory.device == device);
        release(idle);
        drop(RELEASING.lock());
    }

    fn maintain(&self) -> Next {
        run_once()
    }

    fn wait_for_work(&self, device: Device, size: usize, retry: &mut dyn FnMut() -> bool) {
        let pool = None;
        Shortage { device, size, pool }.wait(retry);
    }

    fn cached_bytes(&self, device: Device) -> usize {
        state().spares.bytes(device)
    }

    fn context_ended(&self, context: Context) {
        lane::context_ended(context);
        peers::context_ended(context);
        let is_gone = |it: &Memory| matches!(it.backing, Backing::Plain(own, _) if own == context);
        let mut state = state();
        state.pass_where(|facts| facts.context == context, fence::tick());
        let lanes = state.lanes.extract_if(|_, it| it.facts.context == context);
        for mark in lanes.flat_map(|(_, lane)| lane.marks) {
            std::mem::forget(Arc::try_unwrap(mark.event));
        }
        for spare in state.spares.remove(|memory, _, _| is_gone(memory)) {
            publish(&state, spare.device);
        }
        let gone = state.chunks.iter().filter(|(_, it)| is_gone(&it.memory));
        let gone: Vec<_> = gone.map(|(id, _)| id).collect();
        gone.into_iter().for_each(|id| _ = state.remove_chunk(id));
        state.held.retain(|_, memory| !is_gone(memory));
    }
}
