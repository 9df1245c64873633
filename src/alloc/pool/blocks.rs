//! The pool's instance of the cache, and its part in frees, in a lack of memory and in a context's end.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::state::{self, After, is_in_use, state};
use super::{carried, peers, progress, sizes};
use crate::alloc::cache::{Backend, Cache, Fate, Taken};
use crate::alloc::malloc::blocks::exists;
use crate::base::clock::coarse_time;
use crate::base::config::{Keep, settings};
use crate::base::error::retry_once;
use crate::base::worker::Next;
use crate::driver::{Context, Device, pointer};
use crate::lifecycle::owner::{Freed, KeepOutcome, Memory, Owner, Registration, Store};
use crate::lifecycle::{release, unfinished, upkeep};
use crate::registry::events::Source;
use crate::registry::{self, Kind, State};

pub static OWNER: Registration = Registration::new(&PoolBlocks, Some(&PoolBlocks));
pub static CACHE: Cache = Cache::new(Backend {
    kind: Kind::Malloc,
    source: Some(Source::Pool),
    owner: &OWNER,
    worker: &upkeep::WORKER,
    exists,
    release: |alive, block| {
        let context = block.context.unwrap_or_default();
        retry_once(|| release::free_without_waiting(alive, context, block.base))
    },
    clean_up: |block| state().remove(block.handle as usize),
});

/// Whether every freed block is worth keeping, and not only those of sizes that an MPI has used.
static KEEPS_UNSENT: AtomicBool = AtomicBool::new(false);

/// Marks the pool as in use, and sets whether it keeps blocks of sizes that no MPI has used.
#[inline]
pub fn note_use(keeps_unsent: bool) {
    if !is_in_use() || KEEPS_UNSENT.load(Relaxed) != keeps_unsent {
        KEEPS_UNSENT.store(keeps_unsent, Relaxed);
        // The pool must hear of new contexts before it makes its first block.
        OWNER.id();
        state::begin_use();
    }
}

/// Gives the key and the start of the live block that holds `address`.
fn key_at(address: usize) -> Option<(usize, usize)> {
    let buffer = registry::buffer_at(address).filter(|it| it.entry.state == State::Live)?;
    let block = CACHE.table().get(OWNER.slot_of(buffer.ownership)?)?;
    Some((block.handle as usize, block.base))
}

/// Gives the range of the pool's live block that holds `address`.
#[inline]
pub fn block_at(address: usize) -> Option<Range<usize>> {
    if !is_in_use() {
        return None;
    }
    let (key, start) = key_at(address)?;
    Some(start..start + state().blocks.get(key)?.requested)
}

/// Counts the size of the buffer at `address` as sent, if an MPI is querying it. `is_from_mpi` is slow.
pub fn note_query(address: usize, is_from_mpi: impl FnOnce() -> bool) {
    let kind = registry::find(address).map(|entry| entry.kind);
    if kind == Some(Kind::Malloc) {
        let Some((key, _)) = key_at(address) else {
            return;
        };
        let is_unsent = state().blocks.get(key).is_some_and(|it| !it.is_sent);
        if is_unsent
            && is_from_mpi()
            && let Some(block) = state().blocks.get_mut(key)
        {
            block.is_sent = true;
            sizes::note_sent(block.requested);
        }
    } else if kind.is_none_or(|kind| kind == Kind::Pooled)
        && let Ok(Some(found)) = pointer::attributes(address)
        && found.pool.is_some()
        && is_from_mpi()
    {
        sizes::note_sent(found.range.len());
    }
}

/// Gives finished blocks back. Call this after the program has waited for the GPU, as the driver does.
#[inline(always)]
pub fn note_wait_for_gpu() {
    if is_in_use() {
        for pool in state().pools.values_mut() {
            pool.floor = pool.floor.min(pool.threshold);
        }
        progress::release_finished(&CACHE);
    }
}

/// The pool keeps every freed block until its work has ended, since the driver's free would wait.
fn keep_pending(freed: Freed, is_spent: bool) -> KeepOutcome {
    let key = CACHE.table().block(freed.slot as usize).handle as usize;
    let mut state = state();
    let block = &mut state.blocks[key];
    if !std::mem::replace(&mut block.has_been_freed, true) && !block.is_sent {
        sizes::note_unsent_block(block.requested);
    }
    let is_of_use = KEEPS_UNSENT.load(Relaxed) || sizes::is_sent(block.requested);
    let (id, is_ordered) = (block.pool, !matches!(block.after, After::Nothing));
    let pool = state.pools.get(&id);
    let keep = match pool {
        Some(pool) if pool.held <= pool.threshold => Keep::Always,
        _ => settings().cache_keep,
    };
    let is_of_use = is_of_use && pool.is_some();
    let fate = match CACHE.keep_pending(&freed, keep) {
        _ if is_spent => Fate::Spent,
        _ if !is_of_use => Fate::Goes,
        fate => fate,
    };
    state.make_pending(key, fate);
    drop(state);
    CACHE.schedule(fate != Fate::Stays);
    if !is_ordered {
        progress::poll(&CACHE);
    }
    KeepOutcome::Kept
}

/// Takes back a block that the program never got.
#[cold]
pub fn put_back(taken: Taken) {
    let mut state = state();
    let key = CACHE.table().block(taken.slot).handle as usize;
    CACHE.table().slot(taken.slot).put_pending(coarse_time());
    state.make_pending(key, Fate::NeedsRoom);
}

struct PoolBlocks;

impl Owner for PoolBlocks {
    fn keep(&self, freed: Freed) -> KeepOutcome {
        keep_pending(freed, false)
    }

    fn replace(&self, freed: Freed) -> KeepOutcome {
        keep_pending(freed, true)
    }

    fn forget(&self, slot: u32) {
        CACHE.forget(slot);
    }
}

impl Store for PoolBlocks {
    fn shrink(&self, memory: Memory, bytes: usize) {
        if let Memory::Device(device) = memory {
            progress::poll(&CACHE);
            CACHE.release_each(|table| table.pop_spent(device));
            CACHE.shrink_to(device, bytes);
            if bytes == 0 {
                state().give_up_thresholds(device);
            }
            carried::unmap_freed();
        }
    }

    fn wait_for_work(&self, device: Device, size: usize, retry: &mut dyn FnMut() -> bool) {
        let pending = || progress::unfinished(&CACHE, device);
        unfinished::wait(device, size, pending, retry);
    }

    fn cached_bytes(&self, device: Device) -> usize {
        CACHE.wait_for_releases();
        let totals = CACHE.table().totals(device);
        (totals.footprint.releasable).saturating_sub(totals.pending_bytes)
    }

    fn context_began(&self) {
        if let Err(error) = peers::link() {
            log::warn!("a new context cannot reach a peer's stream-ordered memory: {error}");
        }
    }

    fn context_ended(&self, context: Context) {
        peers::context_ended(context);
        CACHE.context_ended(context);
        let mut state = state();
        state.idle_events.remove(&context);
        for (_, block) in state.blocks.iter_mut().filter(|it| it.1.context == context) {
            block.event = None;
        }
    }

    fn maintain(&self) -> Next {
        progress::poll(&CACHE);
        // A release that failed, or that a context's end held up, is repeated here.
        let devices = CACHE.table().devices();
        for device in devices.filter(|&device| CACHE.table().has_spent(device)) {
            CACHE.settle(device, settings().cache_keep);
        }
        CACHE.release_idle().min(carried::unmap_freed())
    }
}
