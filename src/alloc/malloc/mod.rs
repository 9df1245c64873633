//! The `cudaMalloc` cache, which the preload library turns on. It sits at the driver's entry points,
//! so the runtime above keeps its own error state, and whatever it is unsure of goes to the driver.

mod bins;
mod policy;

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bins::Fit;
use policy::policy;

use super::cache::{Backend, Block, Cache, Key, Taken, Terms, Usage};
use crate::base::config::Keep;
use crate::base::error::{Result, retry_once};
use crate::base::logging;
use crate::base::worker::{Idle, Next, Worker};
use crate::driver::{Context, Device, StreamRef, pointer, sys};
use crate::lifecycle::owner::{Freed, KeepOutcome, Owner, Registration};
use crate::lifecycle::{budget, release};
use crate::order::contexts::{self, KeepAlive, Known};
use crate::order::fence::{self, Epoch};
use crate::order::{barrier, captures};
use crate::patch::{self, Trust};
use crate::registry::Kind;
use crate::registry::events::{Operation, Timer};

/// One allocation moves the fence this often, and once more for each of these bytes: a miss costs
/// more than all of that.
const MAX_FENCES: usize = 8;
const BYTES_FOR_A_FENCE: usize = 2 << 20;
/// A loop that frees without waiting pays for a fence each time round. After this many it gets one
/// more block to share the fences with, up to the depth below.
const FENCES_BEFORE_GROWING: u32 = 64;
const MAX_DEPTH: usize = 4;
/// Threads that each have a block may all free at once, so only loops of smaller blocks grow then.
const LARGEST_TO_GROW_IN_COMPANY: usize = 128 << 20;
/// Where more would wait for the fence, a barrier makes it all usable at once.
const MAX_PENDING: usize = 16 << 20;

static PRELOADED: AtomicBool = AtomicBool::new(false);
static OWNER: Registration = Registration::new(&MallocOwner);
static WORKER: Worker = Worker::new("gpumem-malloc", run_once, Idle::Parks);
static CACHE: Cache = Cache::new(Backend {
    kind: Kind::Malloc,
    owner: &OWNER,
    worker: &WORKER,
    exists,
    release: release_block,
});

pub fn turn_on() {
    PRELOADED.store(true, Relaxed);
}

#[inline]
pub fn is_on() -> bool {
    PRELOADED.load(Relaxed) && policy().enabled
}

pub fn usage() -> Usage {
    CACHE.table().usage()
}

/// Serves `cuMemAlloc`; `None` leaves the request to the driver. `create` calls the driver.
#[inline]
pub fn allocate(requested: usize, create: impl FnOnce(usize) -> Option<usize>) -> Option<usize> {
    let timer = Timer::start_allocation();
    let Some(fit) = policy().bins.fit(requested) else {
        return pass(requested);
    };
    if captures::any_open() || !policy().before_reuse.verify(Trust::REUSE) {
        return pass(requested);
    }
    let context = Context::current().ok()??;
    // This is the cheapest call that fails after a kernel's fault, as `cuMemAlloc` must.
    StreamRef(0).is_capturing().ok()?;
    let (context, device) = contexts::owner_for(context).ok()?;
    let key = key_of(device, context, fit);
    let taken = CACHE
        .take(&mut CACHE.table(), key, fit.least, requested)
        .map(Taken::from);
    match taken {
        Some(taken) => Some(hand_out(
            key,
            taken,
            requested,
            Operation::AllocateHit,
            timer,
        )),
        None => allocate_slowly(device, context, requested, create, timer),
    }
}

#[inline(always)]
fn key_of(device: Device, context: Context, fit: Fit) -> Key {
    Key {
        device,
        context: Some(context),
        size_class: fit.class,
    }
}

#[inline(always)]
fn hand_out(key: Key, taken: Taken, requested: usize, operation: Operation, timer: Timer) -> usize {
    // A block that cannot be recorded is an ordinary allocation from now on.
    if CACHE
        .hand_out(key, taken, requested, operation, timer)
        .is_err()
    {
        patch::note_missed_calls();
    }
    taken.base
}

#[inline(never)]
fn allocate_slowly(
    device: Device,
    context: Context,
    requested: usize,
    create: impl FnOnce(usize) -> Option<usize>,
    timer: Timer,
) -> Option<usize> {
    let fit = policy().bins.fit(requested)?;
    let key = key_of(device, context, fit);
    let (taken, operation) = match take_after_fence(key, fit, requested) {
        Some(taken) => (taken, Operation::AllocateHit),
        None => match create_block(key, fit, requested, create) {
            Some(created) => (created, Operation::AllocateMiss),
            None => return pass(requested),
        },
    };
    Some(hand_out(key, taken, requested, operation, timer))
}

#[cold]
fn pass(requested: usize) -> Option<usize> {
    if policy().debug {
        debug_line(format_args!("pass {requested} bytes to the driver"));
    }
    None
}

fn take_after_fence(key: Key, fit: Fit, requested: usize) -> Option<Taken> {
    static FENCES: AtomicU32 = AtomicU32::new(0);
    if policy().waits {
        return None;
    }
    for _ in 0..MAX_FENCES + fit.least / BYTES_FOR_A_FENCE {
        let mut table = CACHE.table();
        if let Some(slot) = CACHE.take(&mut table, key, fit.least, requested) {
            return Some(slot.into());
        }
        let (counts, wanted) = (table.counts(key), table.newest_epoch(key.device)?);
        drop(table);
        let may_grow = counts.pending < MAX_DEPTH
            && (counts.live == 0 || fit.least <= LARGEST_TO_GROW_IN_COMPANY);
        let is_time_to_grow =
            || FENCES.fetch_add(1, Relaxed) % FENCES_BEFORE_GROWING == FENCES_BEFORE_GROWING - 1;
        if counts.pending == 0 || (may_grow && is_time_to_grow()) {
            return None;
        }
        let passed = advance_fence(key.device, wanted).ok()??;
        let taken = CACHE
            .take(&mut CACHE.table(), key, fit.least, requested)
            .map(Taken::from);
        // On an idle device, other threads may have been quicker and left newer blocks.
        if taken.is_some() || passed <= wanted {
            return taken;
        }
    }
    None
}

/// Ends the waiting of the blocks that it can. Gives `None` while a context is being destroyed.
fn advance_fence(device: Device, wanted: Epoch) -> Result<Option<Epoch>> {
    let Some(alive) = contexts::keep_alive() else {
        return Ok(None);
    };
    let passed = fence::advance(&alive, |known| known.reaches(device), wanted)?;
    end_waiting(device, passed);
    Ok(Some(passed))
}

fn end_waiting(device: Device, passed: Epoch) {
    let mut table = CACHE.table();
    while let Some(slot) = table.pop_ready(device, passed) {
        table.slot(slot).push_clean();
    }
}

/// Says whether blocks on the device still wait.
fn poll_waiting(device: Device) -> Result<bool> {
    let wanted = CACHE.table().newest_epoch(device);
    wanted.map_or(Ok(false), |wanted| {
        Ok(advance_fence(device, wanted)?.is_none_or(|passed| passed <= wanted))
    })
}

#[cold]
fn create_block(
    key @ Key {
        device, context, ..
    }: Key,
    fit: Fit,
    requested: usize,
    create: impl FnOnce(usize) -> Option<usize>,
) -> Option<Taken> {
    // Without stream-ordered frees, giving a block back would wait for the program's kernels.
    let has_pools = device
        .attribute(sys::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)
        .ok()?
        != 0;
    has_pools.then(|| CACHE.prepare(device))?.ok()?;
    contexts::own_stream(&contexts::keep_alive_soon()?, context?).ok()?;
    let is_reused = CACHE.note_miss(key) || policy().keep == Keep::Always;
    let size = if is_reused { fit.roomy } else { fit.least };
    if size > budget::of(device)?.cap(policy().cap) {
        return None;
    }
    let base = create(size)?;
    let driver_id = pointer::buffer_id(base).ok().flatten().unwrap_or(0);
    let block = Block {
        base,
        size,
        requested,
        device,
        context,
        driver_id,
        handle: 0,
    };
    if policy().debug {
        CACHE.log.get_or_init(|| log);
    }
    let taken = CACHE.add(key, block);
    budget::note_allocation(device, size);
    Some(taken)
}

/// Waits for the work that could touch the owner's memory, as `cuMemFree` does, or has the GPU wait,
/// or gives an epoch to wait for later. Gives `None` if the memory should go to the driver instead.
#[inline(always)]
fn order_after_work(owner: Context, device: Device, size: usize) -> Option<Option<Epoch>> {
    if captures::any_open() || !policy().before_keeping.verify(Trust::REUSE) || !WORKER.is_running()
    {
        return None;
    }
    if !policy().waits && fence::is_possible() {
        // The driver refuses a free inside a stream's host function, and this call with it.
        Context::current().ok()?;
        let is_much = CACHE.table().totals(device).pending_bytes + size > MAX_PENDING;
        let Some(ordered) = is_much.then(|| barrier::insert(owner)).flatten() else {
            let is_waited_for = |it: &Known| it.context == owner || it.is_peer_of(device);
            return fence::skip_wait(is_waited_for).map(Some);
        };
        end_waiting(device, ordered);
        return Some(None);
    }
    let wait_for_all =
        || wait_for(owner) && (!contexts::any_peer_access() || wait_for_peers(device));
    captures::while_none(wait_for_all)?.then_some(None)
}

#[inline(always)]
fn wait_for(context: Context) -> bool {
    let wait = || Context::synchronize_current().is_ok();
    match Context::current() {
        Ok(Some(current)) if current == context => wait(),
        _ => context.enter().is_ok_and(|_entered| wait()),
    }
}

#[cold]
fn wait_for_peers(device: Device) -> bool {
    let peers = contexts::list(|known| known.is_peer_of(device));
    peers.into_iter().all(wait_for)
}

fn exists(block: &Block) -> bool {
    match pointer::buffer_id(block.base) {
        Ok(id) if block.driver_id != 0 => id == Some(block.driver_id),
        _ => patch::verify(Trust::MEMORY),
    }
}

fn release_block(alive: &KeepAlive, block: &Block) -> Result<()> {
    let context = block.context.unwrap_or_default();
    barrier::wait(alive)?;
    retry_once(|| release::free_without_waiting(alive, context, block.base))
}

fn run_once() -> Next {
    let devices = CACHE.table().devices();
    let has_failed = devices
        .filter(|&device| poll_waiting(device).is_err())
        .count()
        > 0;
    match CACHE.release_idle() {
        // Polling would not mend the fence soon, but clean blocks must still go when they are idle.
        Next::Poll if has_failed => Next::At(Instant::now() + Duration::from_secs(1)),
        next => next,
    }
}

struct MallocOwner;

impl Owner for MallocOwner {
    fn keep(&self, freed: Freed) -> KeepOutcome {
        let buffer = &freed.claim.buffer;
        let order =
            |context| order_after_work(context, buffer.entry.location.device, buffer.range().len());
        match buffer.context.and_then(order) {
            Some(epoch) => CACHE.keep(
                freed,
                Terms {
                    epoch,
                    own_cap: policy().cap,
                    keep: policy().keep,
                    is_spent: false,
                },
            ),
            None => KeepOutcome::Declined,
        }
    }

    fn forget(&self, slot: u32) {
        CACHE.forget(slot);
    }

    fn shrink(&self, device: Device, bytes: usize) {
        let _ = poll_waiting(device);
        CACHE.shrink(device, bytes);
    }

    /// Stock has waited for the same work at the frees, so this needs no time limit.
    fn wait_for_work(&self, device: Device, _: usize, retry: &mut dyn FnMut() -> bool) {
        let wait = || {
            let alive = contexts::keep_alive_soon()?;
            fence::wait_for_skipped(&alive, |known| known.reaches(device)).ok()
        };
        let is_any_waiting = CACHE.table().newest_epoch(device).is_some();
        if let Some(passed) = is_any_waiting.then(wait).flatten() {
            end_waiting(device, passed);
            retry();
        }
    }

    fn cached_bytes(&self, device: Device) -> usize {
        CACHE.releasable_bytes(device)
    }

    fn context_ended(&self, context: Context) {
        CACHE.forget_cached_in(context);
    }
}

fn log(block: &Block, operation: Operation) {
    let what = match operation {
        Operation::AllocateHit => "hit",
        Operation::AllocateMiss => "miss",
        Operation::FreeToCache => "keep",
        _ => "release",
    };
    let Block {
        base,
        requested,
        size,
        device,
        ..
    } = block;
    debug_line(format_args!(
        "{what} {requested} of {size} bytes at {base:#x} on {device}"
    ));
}

#[cold]
fn debug_line(text: std::fmt::Arguments) {
    logging::write_line(log::Level::Debug, format_args!("cudaMalloc cache: {text}"));
}
