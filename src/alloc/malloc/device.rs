//! `cudaMalloc` and `cudaMallocPitch`, and the free that does not wait.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::blocks::{self, wait_for};
use super::policy::policy;
use crate::alloc::cache::{
    ALIGNMENT, Backend, Block, BlockRequest, Cache, KeepTerms, Taken, Usage,
};
use crate::base::error::{Result, retry_once};
use crate::base::logging;
use crate::base::worker::Next;
use crate::driver::{Context, Device, LARGEST_SMALL, devices, sys};
use crate::lifecycle::owner::{Freed, KeepOutcome, Memory, Owner, Registration, Store};
use crate::lifecycle::{deferred, release, upkeep};
use crate::order::contexts::{self, KeepAlive, Known};
use crate::order::fence::{self, Epoch};
use crate::order::{barrier, captures};
use crate::patch::Trust;
use crate::registry::Kind;
use crate::registry::events::Operation;

/// One allocation advances the fence at most `MAX_FENCES` times, and once more for each `BYTES_FOR_A_FENCE`
/// of its size. A miss costs more than all of those.
const MAX_FENCES: usize = 8;
const BYTES_FOR_A_FENCE: usize = 2 << 20;
/// A loop that frees without waiting pays for a fence each time round. After this many fences it gets one
/// more block to spread them over, until `MAX_DEPTH` blocks are pending.
const FENCES_BEFORE_GROWING: u32 = 64;
const MAX_DEPTH: usize = 4;
/// A bin with live blocks grows only up to this block size, since their threads may all free at once.
const LARGEST_TO_GROW_IN_COMPANY: usize = 128 << 20;
/// Once more bytes than this would wait for the fence, a barrier makes them all usable at once.
const MAX_PENDING: usize = 16 << 20;

static OWNER: Registration = Registration::new(&DeviceBlocks, Some(&DeviceBlocks));
static CACHE: Cache = Cache::new(Backend {
    kind: Kind::Malloc,
    source: Kind::Malloc.trace_source(),
    owner: &OWNER,
    worker: &upkeep::WORKER,
    exists: blocks::exists,
    release: release_block,
    clean_up: |_| (),
});
/// The step in which the driver rounds a row up, or `None` if it has been seen to do otherwise.
static PITCH_STEP: OnceLock<Option<usize>> = OnceLock::new();

static KEEPS_SMALL: AtomicBool = AtomicBool::new(true);

/// Whether freed blocks of up to 1 MiB may still be cached.
pub fn keeps_small_blocks() -> bool {
    KEEPS_SMALL.load(Relaxed)
}

/// Stops caching such blocks. Call this when a peer keeps a small buffer mapped for good: a cached block would move
/// later buffers onto that mapping, and the peer would have to close it where it need not on stock.
pub fn stop_keeping_small_blocks() {
    KEEPS_SMALL.store(false, Relaxed);
}

pub fn usage() -> Usage {
    CACHE.table().usage()
}

/// Serves `cuMemAlloc`; `None` leaves the request to the driver. `create` calls the driver.
#[inline]
pub fn allocate(size: usize, create: impl FnOnce(usize) -> Option<usize>) -> Option<usize> {
    let request = (policy().bins.fit(size)).and_then(|fit| blocks::request(size, fit));
    let taken = request.and_then(|request| match CACHE.take(&request) {
        Some(taken) => CACHE.hand_out(&request, taken).ok(),
        None => allocate_slowly(request, create),
    });
    taken.map(|taken| taken.base).or_else(|| pass(size))
}

#[inline(never)]
fn allocate_slowly(
    request: BlockRequest,
    create: impl FnOnce(usize) -> Option<usize>,
) -> Option<Taken> {
    if let Some(taken) = take_after_fence(&request).or_else(|| CACHE.take_closest(&request)) {
        return CACHE.hand_out(&request, taken).ok();
    }
    // Without stream-ordered frees, giving a block back would wait for the program's kernels.
    let has_pools = sys::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED;
    if request.key.device.attribute(has_pools).ok()? == 0
        || request.least > policy().cap.unwrap_or(usize::MAX)
    {
        return None;
    }
    if policy().debug {
        CACHE.log.get_or_init(|| log);
    }
    let size = CACHE.note_miss(&request, policy().keep)?;
    let fits = |old: usize| old.next_multiple_of(ALIGNMENT) == size;
    let base = deferred::take_back(request.key.context?, fits).or_else(|| create(size))?;
    CACHE.adopt(request, base, size, 0)
}

/// Gives the driver's pitch for rows of `width` bytes, once [`note_pitch`] has confirmed its rule.
#[inline]
pub fn pitch_for(width: usize) -> Option<usize> {
    width.checked_next_multiple_of((*PITCH_STEP.get()?)?)
}

/// Compares the driver's first pitch with the texture alignment, which all devices must share.
pub fn note_pitch(width: usize, pitch: usize) {
    let step_of = |device: Device| {
        device
            .attribute(sys::CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT)
            .ok()
    };
    PITCH_STEP.get_or_init(|| {
        let mut steps = devices::each().ok()?.map(step_of);
        let step = steps.next()??;
        let is_right = width.checked_next_multiple_of(step as usize) == Some(pitch);
        (is_right && steps.all(|other| other == Some(step))).then_some(step as usize)
    });
}

#[cold]
fn pass(requested: usize) -> Option<usize> {
    if policy().debug {
        debug_line(format_args!("pass {requested} bytes to the driver"));
    }
    None
}

fn take_after_fence(request: &BlockRequest) -> Option<Taken> {
    static FENCES: AtomicU32 = AtomicU32::new(0);
    let BlockRequest { key, least, .. } = *request;
    if policy().waits {
        return None;
    }
    for _ in 0..MAX_FENCES + least / BYTES_FOR_A_FENCE {
        let mut table = CACHE.table();
        if let Some(slot) = table.take(request) {
            return Some(slot.hit());
        }
        let ((pending, live), wanted) = (table.counts(key), table.newest_epoch(key.device)?);
        drop(table);
        let may_grow = pending < MAX_DEPTH && (live == 0 || least <= LARGEST_TO_GROW_IN_COMPANY);
        let is_time_to_grow =
            || FENCES.fetch_add(1, Relaxed) % FENCES_BEFORE_GROWING == FENCES_BEFORE_GROWING - 1;
        if pending == 0 || (may_grow && is_time_to_grow()) {
            return None;
        }
        let passed = advance_fence(key.device, wanted).ok()??;
        let taken = CACHE.take(request);
        // On an idle device, other threads may have been quicker and left newer blocks.
        if taken.is_some() || passed <= wanted {
            return taken;
        }
    }
    None
}

/// Advances the fence, and makes clean the blocks that it has passed. Gives `None` while a context is ending.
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

/// Advances the fence, and says whether blocks on `device` still wait for it.
fn poll_waiting(device: Device) -> Result<bool> {
    let wanted = CACHE.table().newest_epoch(device);
    wanted.map_or(Ok(false), |wanted| {
        Ok(advance_fence(device, wanted)?.is_none_or(|passed| passed <= wanted))
    })
}

/// Orders a block's reuse after the work that could touch it. Gives `Some(None)` if the host has waited, as
/// in `cuMemFree`, or the GPU will; an epoch to wait for later; or `None` if the driver should free the
/// block.
#[inline(always)]
fn order_after_work(freed: &Freed, terms: &KeepTerms) -> Option<Option<Epoch>> {
    let buffer = &freed.claim.buffer;
    let (owner, device, size) = (
        buffer.context?,
        buffer.entry.location.device,
        buffer.range().len(),
    );
    let may_keep = !captures::any_open()
        && (size > LARGEST_SMALL || keeps_small_blocks())
        && policy().before_keeping.verify(Trust::REUSE)
        && upkeep::WORKER.is_running()
        && CACHE.would_keep(freed, terms);
    if !may_keep {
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

#[cold]
fn wait_for_peers(device: Device) -> bool {
    let peers = contexts::list(|known| known.is_peer_of(device));
    peers.into_iter().all(wait_for)
}

fn release_block(alive: &KeepAlive, block: &Block) -> Result<()> {
    let context = block.context.unwrap_or_default();
    barrier::wait(alive)?;
    retry_once(|| release::free_without_waiting(alive, context, block.base))
}

struct DeviceBlocks;

impl Owner for DeviceBlocks {
    fn keep(&self, freed: Freed) -> KeepOutcome {
        let terms = KeepTerms {
            own_cap: policy().cap,
            ..KeepTerms::clean(policy().keep)
        };
        match order_after_work(&freed, &terms) {
            Some(epoch) => CACHE.keep(freed, KeepTerms { epoch, ..terms }),
            None => KeepOutcome::Declined,
        }
    }

    fn forget(&self, slot: u32) {
        CACHE.forget(slot);
    }
}

impl Store for DeviceBlocks {
    fn shrink(&self, memory: Memory, bytes: usize) {
        if let Memory::Device(device) = memory {
            let _ = poll_waiting(device);
            CACHE.shrink_to(device, bytes);
        }
    }

    fn maintain(&self) -> Next {
        let devices = CACHE.table().devices();
        let failures = devices
            .filter(|&device| poll_waiting(device).is_err())
            .count();
        match CACHE.release_idle() {
            // Polling would not mend the fence soon, but clean blocks must still go when they are idle.
            Next::Poll if failures > 0 => Next::At(Instant::now() + Duration::from_secs(1)),
            next => next,
        }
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
        CACHE.cached_bytes(device)
    }

    fn context_ended(&self, context: Context) {
        CACHE.context_ended(context);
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
