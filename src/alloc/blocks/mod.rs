//! The VMM blocks behind `ncclMemAlloc`: the live ones, and a cache for each device.

mod block;
mod cache;
mod zeroer;

use std::sync::OnceLock;
use std::time::Instant;

use block::Block;
use cache::Cache;

use super::Usage;
use super::shelf::Item;
use crate::chore::{Chore, Next};
use crate::config::settings;
use crate::driver::pointer::Location;
use crate::driver::{Context, Device};
use crate::error::{Result, invalid};
use crate::events::{Operation, Source, Timer};
use crate::intercept::{self, fence};
use crate::ipc::exports;
use crate::registry::{self, Buffer, Kind, State};
use crate::sync::{Apart, Map, ShortMutex, get_or_try_init, new_map};
use crate::{devices, frees};

struct Live {
    /// Each with the size that was asked for.
    blocks: Map<usize, (Block, usize)>,
    leaving: Vec<usize>,
    hits: u64,
    misses: u64,
}

static LIVE: Apart<ShortMutex<Live>> = Apart(ShortMutex::new(Live {
    blocks: new_map(),
    leaving: Vec::new(),
    hits: 0,
    misses: 0,
}));
static CACHES: OnceLock<Vec<OnceLock<Cache>>> = OnceLock::new();
static CHORE: Chore = Chore::new("gpumem-blocks", tend, true);

fn caches() -> impl Iterator<Item = &'static Cache> {
    CACHES.get().into_iter().flatten().filter_map(OnceLock::get)
}

#[inline]
fn existing_cache(device: Device) -> Option<&'static Cache> {
    CACHES.get()?.get(device.0 as usize)?.get()
}

#[inline]
fn cache(device: Device) -> Result<&'static Cache> {
    if let Some(cache) = existing_cache(device) {
        return Ok(cache);
    }
    let (index, count) = (devices::check(device.0)?.0 as usize, devices::count()?);
    let places = CACHES.get_or_init(|| (0..count).map(|_| OnceLock::new()).collect());
    get_or_try_init(&places[index], || Cache::new(device))
}

fn tend() -> Next {
    caches()
        .map(Cache::tend)
        .min()
        .unwrap_or(Next::WhenRequested)
}

#[inline]
pub fn allocate(device: Device, requested: usize) -> Result<usize> {
    let timer = Timer::start();
    let cache = cache(device)?;
    let size = cache.recipe.round(requested)?;
    let (block, operation) = match cache.take(size) {
        Some(block) => {
            registry::set_state(block.range().start, State::Live);
            (block, Operation::AllocateHit)
        }
        None => (create(cache, size)?, Operation::AllocateMiss),
    };
    let range = block.range();
    let mut live = LIVE.lock();
    live.hits += u64::from(operation == Operation::AllocateHit);
    live.misses += u64::from(operation == Operation::AllocateMiss);
    let freed_unseen = live.blocks.insert(range.start, (block, requested));
    drop(live);
    if let Some((block, _)) = freed_unseen {
        block.abandon(Operation::Free);
    }
    timer.record(operation, Source::Nccl, device, &range, requested);
    Ok(range.start)
}

#[cold]
fn create(cache: &Cache, size: usize) -> Result<Block> {
    if settings().cache && fence::is_supported() {
        cache.prepare();
    }
    let block = super::make_room(|| cache.recipe.create(size))?;
    registry::insert(&Buffer::new(
        block.range(),
        Location::on(block.device()),
        Kind::Block,
    ));
    Ok(block)
}

/// False if `base` is not one of our blocks.
#[inline]
pub fn free(base: usize) -> Result<bool> {
    if !intercept::looks_intact() {
        return free_unwatched(base);
    }
    let timer = Timer::start();
    let live = LIVE.lock().blocks.remove(&base);
    Ok(live
        .map(|(block, requested)| retire(block, requested, timer))
        .is_some())
}

/// Without the interception a block may have been freed unseen, and one that is being freed looks
/// like stock NCCL's memory.
#[cold]
fn free_unwatched(base: usize) -> Result<bool> {
    intercept::verify();
    let timer = Timer::start();
    let mut live = LIVE.lock();
    let Some((block, requested)) = live.blocks.remove(&base) else {
        return match live.leaving.contains(&base) {
            true => Err(invalid!(
                "{base:#x} is not a live buffer from ncclMemAlloc: it is being freed already"
            )),
            false => Ok(false),
        };
    };
    live.leaving.push(base);
    drop(live);
    let exists = block.still_exists();
    match exists {
        Ok(true) => retire(block, requested, timer),
        Ok(false) => block.abandon(Operation::Free),
        Err(_) => _ = LIVE.lock().blocks.insert(base, (block, requested)),
    }
    let mut live = LIVE.lock();
    if let Some(index) = live.leaving.iter().position(|&other| other == base) {
        live.leaving.swap_remove(index);
    }
    exists
}

/// Announces a block's free, and keeps it or releases it.
#[inline]
fn retire(block: Block, requested: usize, timer: Timer) {
    let base = block.range().start;
    let (range, device) = (block.range(), block.device());
    frees::fire_hooks(&range);
    let may_keep = exports::retire(base)
        && block.is_reusable()
        && settings().cache
        && fence::is_possible()
        && CHORE.is_available();
    let kept = || {
        registry::set_state(base, State::Parked);
        timer.record(
            Operation::FreeToCache,
            Source::Nccl,
            device,
            &range,
            requested,
        );
    };
    let outcome = match existing_cache(device).filter(|_| may_keep) {
        Some(cache) => cache.keep(block, kept),
        None => Err(block),
    };
    match outcome {
        Ok(()) => CHORE.request(),
        Err(block) => block.release(Operation::Free),
    }
}

/// The live block at `base`, if there is one, has gone to a process whose use of it we cannot see.
pub fn never_reuse(base: usize) {
    if let Some((block, _)) = LIVE.lock().blocks.get_mut(&base) {
        block.never_reuse();
    }
}

/// The program is taking this block apart itself, as stock `pncclMemFree` does.
pub fn disown(base: usize, device: Device) {
    let live = LIVE.lock().blocks.remove(&base);
    match live {
        Some((block, _)) => block.abandon(Operation::Free),
        None => {
            if let Some(block) = existing_cache(device).and_then(|cache| cache.surrender(base)) {
                block.abandon(Operation::Release);
            }
        }
    }
}

pub fn flush(chosen: impl Fn(Device) -> bool, deadline: Instant) {
    caches()
        .filter(|cache| chosen(cache.recipe.accessors[0]))
        .for_each(|cache| cache.flush(deadline));
}

pub fn context_ended(context: Context) {
    caches().for_each(|cache| cache.context_ended(context));
}

pub fn cached_bytes(device: Device) -> usize {
    existing_cache(device).map_or(0, |cache| cache.totals().bytes)
}

pub fn fabric_fallbacks() -> usize {
    caches()
        .filter(|cache| cache.recipe.refused_fabric())
        .count()
}

pub fn usage() -> Usage {
    let live = LIVE.lock();
    let sizes = live
        .blocks
        .values()
        .map(|(block, requested)| (block.size(), *requested));
    let usage = Usage::of_live(sizes, live.hits, live.misses);
    drop(live);
    usage.with_cached(caches().map(Cache::totals))
}
