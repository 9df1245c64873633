//! Pinned host memory: `cudaHostAlloc` under `--cache`, and `MPL_gpu_malloc_host` always.
//!
//! MPICH frees its staging buffers inside a stream's host function, where the driver allows no call.
//! The cache keeps such a block whatever its budget says, with or without the interception.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::mm;

use super::bins::Bins;
use super::blocks;
use super::{huge_pages, is_on};
use crate::alloc::cache::{Backend, Block, BlockRequest, Cache, KeepTerms, Usage};
use crate::base::config::{Kinds, settings};
use crate::base::error::{Error, Result};
use crate::base::worker::Next;
use crate::base::{host_memory, process};
use crate::driver::loader::output;
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Context, Device, LARGEST_SMALL, api, sys};
use crate::lifecycle::free::{self, How};
use crate::lifecycle::owner::{Freed, KeepOutcome, Memory, Owner, Registration, Store};
use crate::lifecycle::{budget, upkeep};
use crate::order::captures;
use crate::order::contexts::{self, KeepAlive};
use crate::patch::{self, Trust};
use crate::registry::events::Timer;
use crate::registry::{self, Buffer, Claim, Claimed, Kind};

/// This bit of a block's handle says that gpumem mapped its memory. The other bits are [`stamp`]'s.
const ON_HUGE_PAGES: u64 = 1;
/// gpumem sees no `malloc`, so it measures the host's free memory this often while pinned blocks are cached.
const MEASURING_INTERVAL: Duration = Duration::from_millis(250);

static OWNER: Registration = Registration::new(&PinnedBlocks, Some(&PinnedBlocks));
static CACHE: Cache = Cache::new(Backend {
    kind: Kind::Pinned,
    source: Kind::Pinned.trace_source(),
    owner: &OWNER,
    worker: &upkeep::WORKER,
    exists: blocks::exists,
    release,
    clean_up,
});
static HAS_KEPT_BY_FORCE: AtomicBool = AtomicBool::new(false);

pub fn usage() -> Usage {
    CACHE.table().usage()
}

/// Serves `cuMemHostAlloc`; `None` leaves the request to the driver. `create` calls the driver.
#[inline]
pub fn allocate(
    size: usize,
    flags: u32,
    create: impl FnOnce(usize) -> Option<usize>,
) -> Option<usize> {
    let create = |size, device| {
        make_room_for(size, device);
        let stamp = stamp();
        match huge_pages::create(size, flags, device) {
            Some(base) => Some((base, stamp | ON_HUGE_PAGES)),
            None => Some((create(size)?, stamp)),
        }
    };
    Some(blocks::serve(&CACHE, size, flags, create)?.base)
}

/// Gives a value that changes at each `fork`. A child shares the blocks that are older than it, and may read
/// one that its parent has freed, so a block is kept only if its stamp is still the current one.
#[inline]
fn stamp() -> u64 {
    process::forks() << 1
}

fn is_on_huge_pages(block: &Block) -> bool {
    block.handle & ON_HUGE_PAGES != 0
}

/// Releases the cached blocks if only they keep `size` bytes from fitting. That waits for the device.
fn make_room_for(size: usize, device: Device) {
    let cached = CACHE.table().totals(device).footprint.held;
    if cached > 0 && (1..=cached).contains(&size.saturating_sub(host_memory::measure().available)) {
        CACHE.release_waiting(device, usize::MAX);
    }
}

/// Undoes the program's `madvise` and `mprotect` of a large block, as stock's unmap would. False on failure.
fn reset_pages(block: &Block) -> bool {
    if block.size > LARGEST_SMALL {
        // SAFETY: the program has freed the block, and the advice does not change its contents.
        let _ = unsafe { mm::madvise(block.base as _, block.size, mm::Advice::LinuxDoFork) };
    }
    blocks::reset_protection(block)
}

/// Allocates for gpumem's own interfaces, in the current context. `size` must not be 0.
pub fn allocate_own(size: usize) -> Result<usize> {
    // Messages that keep growing would otherwise leave a block of every size beyond the budget.
    let rounded = size
        .checked_next_power_of_two()
        .filter(|_| HAS_KEPT_BY_FORCE.load(Relaxed));
    let too_large = || Error::OutOfMemory(format!("out of memory: no host has {size} bytes"));
    let fit = Bins::Fine
        .fit(rounded.unwrap_or(size))
        .ok_or_else(too_large)?;
    let current = Context::current()?.unwrap_or_default();
    let (context, device) = match patch::verify(Trust::MEMORY) {
        true => contexts::owner_for(current)?,
        false => (current, Context::current_device()?),
    };
    let request = BlockRequest::new(size, fit, device, Some(context), Timer::start_allocation());
    while let Some(taken) = CACHE.take_closest(&request) {
        if patch::trusts(Trust::MEMORY) || CACHE.has_gone_unseen(taken.slot) != Ok(true) {
            return Ok(CACHE.hand_out(&request, taken)?.base);
        }
        CACHE.forget(taken.slot as u32);
    }
    if let Some(size) = CACHE.note_miss(&request, settings().cache_keep) {
        let base = output(|base| api::cuMemHostAlloc(base, size, 0))?;
        if CACHE.adopt(request, base, size, stamp()).is_some() {
            return Ok(base);
        }
    }
    output(|base| api::observed::cuMemHostAlloc(base, size, 0))
}

/// Gives the record of the cache's block that holds `address`, live or not.
pub fn block_around(address: usize) -> Option<Buffer> {
    registry::buffer_at(address).filter(|buffer| OWNER.slot_of(buffer.ownership).is_some())
}

/// Claims the cache's live block at `address`. This works without the interception too, since a block on huge
/// pages can be freed in no other way.
#[inline]
pub fn claim(address: usize) -> Option<Claim> {
    let Claimed::Won(claim) = registry::claim_recorded(address, 0) else {
        return None;
    };
    match OWNER.slot_of(claim.buffer.ownership) {
        Some(_) if patch::trusts(Trust::MEMORY) => return Some(claim),
        // Inside a host function the driver does not answer, and the block counts as still there.
        Some(slot) if CACHE.has_gone_unseen(slot) != Ok(true) => return Some(claim),
        Some(_) => free::forget(&claim),
        None => claim.cancel(),
    }
    None
}

/// Frees a claimed block. `free_host` is the driver's `cuMemFreeHost` for its address.
#[inline]
pub fn free(claim: &mut Claim, free_host: impl FnOnce() -> Result<()>) -> Result<()> {
    let (base, ownership) = (claim.buffer.range().start, claim.buffer.ownership);
    let how = match captures::forbids_unsafe_calls() {
        true => How::LikelyRefused,
        false => How::Free,
    };
    free::run(std::slice::from_mut(claim), how, || {
        let block = OWNER.slot_of(ownership).map(|it| CACHE.table().block(it));
        match block.as_ref().is_some_and(is_on_huge_pages) {
            true => api::cuMemHostUnregister(base),
            false => free_host(),
        }
    })
}

/// As [`free`], for gpumem's own interfaces. Inside a stream's host function the cache keeps the block.
pub fn free_own(claim: &mut Claim) -> Result<()> {
    let base = claim.buffer.range().start;
    let refusal = Context::current()
        .err()
        .and_then(|error| error.driver_code());
    let (Some(sys::CUDA_ERROR_NOT_PERMITTED), Some(slot)) =
        (refusal, OWNER.slot_of(claim.buffer.ownership))
    else {
        return free(claim, || api::cuMemFreeHost(base));
    };
    // The stream has got as far as this host function, so it has finished with the block.
    HAS_KEPT_BY_FORCE.store(true, Relaxed);
    let freed = Freed {
        claim,
        slot: slot as u32,
        timer: Timer::UNTIMED,
    };
    let terms = KeepTerms {
        is_forced: true,
        ..KeepTerms::clean(settings().cache_keep)
    };
    upkeep::WORKER.is_running();
    let _ = CACHE.keep(freed, terms);
    Ok(())
}

fn release(_: &KeepAlive, block: &Block) -> Result<()> {
    let _relaxed = RelaxedCapture::enter()?;
    match is_on_huge_pages(block) {
        true => api::cuMemHostUnregister(block.base),
        false => api::cuMemFreeHost(block.base),
    }
}

fn clean_up(block: &Block) {
    if is_on_huge_pages(block) {
        // SAFETY: the program has freed the block, or has ended its context.
        unsafe { huge_pages::unmap(block.base, block.size) };
    }
}

struct PinnedBlocks;

impl Owner for PinnedBlocks {
    fn keep(&self, freed: Freed) -> KeepOutcome {
        let is_cached = is_on(Kinds::PINNED)
            || (settings().cache && settings().cache_kinds.contains(Kinds::PINNED));
        let block = CACHE.table().block(freed.slot as usize);
        match is_cached && block.handle & !ON_HUGE_PAGES == stamp() && reset_pages(&block) {
            true => blocks::keep_after_waiting(&CACHE, freed),
            false => KeepOutcome::Declined,
        }
    }

    fn forget(&self, slot: u32) {
        CACHE.forget(slot);
    }
}

impl Store for PinnedBlocks {
    fn shrink(&self, memory: Memory, bytes: usize) {
        CACHE.shrink(memory, bytes);
    }

    fn context_ended(&self, context: Context) {
        CACHE.context_ended(context);
    }

    fn maintain(&self) -> Next {
        budget::of_host().note_allocation(0);
        match CACHE.release_idle() {
            Next::At(time) => Next::At(time.min(Instant::now() + MEASURING_INTERVAL)),
            next => next,
        }
    }
}
