//! The VMM blocks behind `ncclMemAlloc`, and their cache.

use std::sync::OnceLock;

use super::cleaner::Cleaner;
use super::recipe::{self, Recipe};
use crate::alloc::cache::{Backend, BlockRequest, Cache, Fit, KeepTerms, Usage};
use crate::base::config::settings;
use crate::base::error::Result;
use crate::base::sync::{PrefetchHints, get_or_try_init};
use crate::base::worker::{Idle, Next, Worker};
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Context, Device, devices};
use crate::lifecycle::free::{self, How};
use crate::lifecycle::owner::{Freed, KeepOutcome, Memory, Owner, Registration, Store};
use crate::lifecycle::pressure::{self, Request};
use crate::order::fence;
use crate::patch::{self, Trust};
use crate::registry::events::Timer;
use crate::registry::{self, Claimed, Kind};

struct PerDevice {
    recipe: Recipe,
    cleaner: Cleaner,
    /// The lines that a warm call uses, most of which the background thread wrote last after a pause.
    hints: PrefetchHints<4>,
}

static DEVICES: OnceLock<Vec<OnceLock<PerDevice>>> = OnceLock::new();
static OWNER: Registration = Registration::new(&Blocks, Some(&Blocks));
static WORKER: Worker = Worker::new("gpumem-blocks", run_once, Idle::Polls);
static CACHE: Cache = Cache::new(Backend {
    kind: Kind::Nccl,
    source: Kind::Nccl.trace_source(),
    owner: &OWNER,
    worker: &WORKER,
    exists: |_| true,
    release: |_, block| recipe::release(block),
    clean_up: |_| (),
});

fn each_device() -> impl Iterator<Item = &'static PerDevice> {
    DEVICES
        .get()
        .into_iter()
        .flatten()
        .filter_map(OnceLock::get)
}

#[inline]
fn existing(device: Device) -> Option<&'static PerDevice> {
    DEVICES.get()?.get(device.0 as usize)?.get()
}

#[cold]
fn set_up(device: Device) -> Result<&'static PerDevice> {
    let (index, count) = (devices::check(device.0)?.0 as usize, devices::count()?);
    let places = DEVICES.get_or_init(|| (0..count).map(|_| OnceLock::new()).collect());
    get_or_try_init(&places[index], || {
        let recipe = Recipe::for_device(device)?;
        let cleaner = Cleaner::new(&CACHE, device, recipe.accessors);
        Ok(PerDevice {
            recipe,
            cleaner,
            hints: PrefetchHints::default(),
        })
    })
}

fn run_once() -> Next {
    let mut has_more = false;
    for state in each_device() {
        has_more |= state.cleaner.step_in_background();
        let device = state.recipe.device;
        if CACHE.table().has_spent(device) {
            let before = CACHE.table().totals(device).pending_bytes;
            CACHE.replace_spent(device, |spent| {
                let _relaxed = RelaxedCapture::enter()?;
                state.recipe.create(spent.size, spent.requested)
            });
            let table = CACHE.table();
            has_more |= table.has_spent(device) && table.totals(device).pending_bytes < before;
        }
    }
    let next = CACHE.release_idle();
    if has_more { Next::Now } else { next }
}

/// Gives a block of at least `requested` bytes on `device`, from the cache or else from the driver.
#[inline(always)]
pub fn allocate(device: Device, requested: usize) -> Result<usize> {
    let timer = Timer::start_allocation();
    let state = existing(device).map_or_else(|| set_up(device), Ok)?;
    CACHE.prefetch();
    state.hints.prefetch();
    fence::prefetch();
    let fit = Fit::exactly(state.recipe.round(requested)?);
    let request = BlockRequest::new(requested, fit, device, None, timer);
    let mut table = CACHE.table();
    let Some(slot) = table.take(&request) else {
        drop(table);
        return allocate_slowly(state, request);
    };
    state.hints.remember(slot.addresses());
    let taken = slot.hit();
    drop(table);
    Ok(CACHE.hand_out(&request, taken)?.base)
}

#[inline(never)]
fn allocate_slowly(state: &PerDevice, request: BlockRequest) -> Result<usize> {
    let BlockRequest { key, least, .. } = request;
    let (pending, _) = CACHE.table().counts(key);
    if pending > 0 {
        state.cleaner.step_for_caller();
    }
    if let Some(taken) = CACHE.take(&request) {
        return Ok(CACHE.hand_out(&request, taken)?.base);
    }
    if settings().cache && fence::is_supported() {
        CACHE.note_miss(&request, settings().cache_keep);
        state.cleaner.prepare();
    }
    let create = || state.recipe.create(least, request.size);
    let block = pressure::make_room(Request::of(least, key.device), create)?;
    // A block that is still recorded at this address was freed unseen.
    match registry::claim_recorded(block.base, 0) {
        Claimed::Won(claim) if claim.buffer.entry.kind == Kind::Nccl => free::forget(&claim),
        Claimed::Won(claim) => claim.cancel(),
        Claimed::Refused | Claimed::Unknown => {}
    }
    Ok(CACHE.hand_out(&request, CACHE.add(key, block))?.base)
}

/// Frees the block at `address`, and says whether there was one. A block is recorded with or without the
/// interception.
#[inline(always)]
pub fn free(address: usize) -> Result<bool> {
    let Claimed::Won(claim) = &mut registry::claim_recorded(address, 0) else {
        return Ok(false);
    };
    let Some(slot) = OWNER.slot_of(claim.buffer.ownership) else {
        claim.cancel();
        return Ok(false);
    };
    // Only the interception would see stock `pncclMemFree` free a block.
    if !patch::trusts(Trust::MEMORY) {
        patch::verify(Trust::MEMORY);
        if CACHE
            .has_gone_unseen(slot)
            .inspect_err(|_| claim.cancel())?
        {
            free::forget(claim);
            return Ok(false);
        }
    }
    let release = || {
        let block = CACHE.table().block(slot);
        recipe::release(&block)
    };
    free::run(std::slice::from_mut(claim), How::Free, release).map(|()| true)
}

#[inline(always)]
fn keep(freed: Freed, is_spent: bool) -> KeepOutcome {
    if !(settings().cache
        && patch::trusts(Trust::REUSE)
        && fence::is_possible()
        && WORKER.is_running())
    {
        return KeepOutcome::Declined;
    }
    let terms = KeepTerms {
        epoch: Some(fence::now()),
        is_spent,
        ..KeepTerms::clean(settings().cache_keep)
    };
    let outcome = CACHE.keep(freed, terms);
    if outcome == KeepOutcome::Kept {
        WORKER.request();
    }
    outcome
}

struct Blocks;

impl Owner for Blocks {
    fn keep(&self, freed: Freed) -> KeepOutcome {
        keep(freed, false)
    }

    fn replace(&self, freed: Freed) -> KeepOutcome {
        keep(freed, true)
    }

    fn forget(&self, slot: u32) {
        CACHE.forget(slot);
    }
}

impl Store for Blocks {
    fn shrink(&self, memory: Memory, bytes: usize) {
        CACHE.shrink(memory, bytes);
        if let Memory::Device(device) = memory
            && CACHE.cached_bytes(device) > bytes
            && let Some(state) = existing(device)
        {
            state.cleaner.release_pending();
            CACHE.shrink(memory, bytes);
        }
    }

    fn cached_bytes(&self, device: Device) -> usize {
        CACHE.cached_bytes(device)
    }

    fn context_ended(&self, context: Context) {
        each_device().for_each(|device| device.cleaner.context_ended(context));
    }
}

/// The number of devices that advertised fabric handles and then refused them.
pub fn fabric_fallbacks() -> usize {
    each_device()
        .filter(|device| device.recipe.refused_fabric())
        .count()
}

pub fn usage() -> Usage {
    CACHE.table().usage()
}
