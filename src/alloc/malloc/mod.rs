//! The `cudaMalloc` cache, which the preload library turns on. It sits at the driver's entry points,
//! so the runtime above keeps its own error state, and whatever it is unsure of goes to the driver.

mod bins;
mod books;
mod chunk;

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use bins::Bins;
use books::Books;
use chunk::Chunk;

use super::Usage;
use crate::chore::{Chore, Next};
use crate::config::{self, settings};
use crate::driver::pointer::{self, Location};
use crate::driver::{Context, Device};
use crate::error::Result;
use crate::events::{Operation, Timer};
use crate::intercept::captures;
use crate::intercept::contexts::{self, Pin};
use crate::intercept::fence::{self, Stamp};
use crate::registry::{self, Buffer, Claim, Kind};
use crate::sync::Mutex;

struct Policy {
    enabled: bool,
    bins: Bins,
    cap: Option<usize>,
    waits: bool,
    debug: bool,
}

static PRELOADED: AtomicBool = AtomicBool::new(false);
static BOOKS: Mutex<Books> = Mutex::new(Books::new());
/// Held while chunks are released, so that an allocation that needs the room can wait for it.
static RELEASING: Mutex<()> = Mutex::new(());
static CHORE: Chore = Chore::new("gpumem-malloc", tend, false);

pub fn turn_on() {
    PRELOADED.store(true, Relaxed);
}

#[inline]
fn policy() -> &'static Policy {
    static POLICY: OnceLock<Policy> = OnceLock::new();
    POLICY.get_or_init(|| {
        // Which contexts can reach an allocation is known only if every call was seen.
        let is_late = contexts::started_late();
        if settings().malloc_cache && is_late {
            log::warn!(
                "the cudaMalloc cache is off: CUDA was in use before gpumem could follow it"
            );
        }
        Policy {
            enabled: settings().malloc_cache && !is_late,
            bins: Bins::from_environment(),
            cap: config::count("CCCL_ALLOC_MAX_CACHED_MB")
                .map(|mebibytes| mebibytes.saturating_mul(1 << 20)),
            waits: settings().malloc_wait,
            debug: config::switch("CCCL_ALLOC_DEBUG").unwrap_or(false),
        }
    })
}

#[inline]
pub fn is_on() -> bool {
    PRELOADED.load(Relaxed) && policy().enabled
}

/// Serves `cuMemAlloc`; `None` leaves the request to the driver. `create` calls the driver.
#[inline]
pub fn allocate(requested: usize, create: impl FnOnce(usize) -> Option<usize>) -> Option<usize> {
    let timer = Timer::start();
    let size = policy()
        .bins
        .round(requested)
        .filter(|_| !captures::any_open())?;
    let context = Context::current().ok()??;
    let taken = BOOKS.lock().take(context, size, requested);
    let (chunk, operation) = match taken.or_else(|| take_after_fence(context, size, requested)) {
        Some(chunk) => (chunk, Operation::AllocateHit),
        None => (
            create_chunk(context, size, requested, create)?,
            Operation::AllocateMiss,
        ),
    };
    let buffer = Buffer::new(
        chunk.base..chunk.base + requested,
        Location::on(chunk.device),
        Kind::Plain,
    );
    registry::insert(&buffer.in_context(Some(context)));
    chunk.report(timer, operation, requested);
    Some(chunk.base)
}

fn take_after_fence(context: Context, size: usize, requested: usize) -> Option<Chunk> {
    if policy().waits {
        return None;
    }
    let (device, wanted) = BOOKS.lock().worth_a_fence(context, size)?;
    let passed = fence_device(&contexts::pin()?, device, wanted).ok()?;
    let mut books = BOOKS.lock();
    books.promote(device, passed);
    books.take(context, size, requested)
}

/// Covers every context on the device, and those with peer access to one of them.
fn fence_device(pin: &Pin, device: Device, wanted: Stamp) -> Result<Stamp> {
    let peers = BOOKS.lock().peers_of(device);
    fence::advance(
        pin,
        |known| known.device == device || peers.contains(&known.context),
        wanted,
    )
}

#[cold]
fn create_chunk(
    context: Context,
    size: usize,
    requested: usize,
    create: impl FnOnce(usize) -> Option<usize>,
) -> Option<Chunk> {
    let device = contexts::find(context)?.device;
    let cap = policy()
        .cap
        .or_else(|| device.total_memory().ok().map(super::shelf::cap_for))?;
    let base = create(Some(size).filter(|&size| size <= cap)?)?;
    let buffer_id = pointer::buffer_id(base).ok().flatten();
    let chunk = Chunk {
        base,
        size,
        context,
        device,
        buffer_id,
    };
    BOOKS.lock().adopt(chunk, requested, cap);
    Some(chunk)
}

/// Serves an announced `cuMemFree`, or hands the claim back for the driver to free the memory.
/// An `exported` buffer is never reused, since a peer may still have it open.
#[inline]
pub fn free(claim: Claim, exported: bool) -> Result<(), Claim> {
    let timer = Timer::start();
    let base = claim.buffer.entry.range.start;
    let mut books = BOOKS.lock();
    let Some((chunk, requested)) = books.live(base) else {
        return Err(claim);
    };
    let may_keep =
        !exported && !captures::any_open() && books.can_hold(&chunk) && CHORE.is_available();
    let stamp = (!policy().waits && fence::is_possible()).then(fence::now);
    let mut is_ordered = stamp.is_some();
    if may_keep && !is_ordered {
        let peers = books.peers_of(chunk.device);
        drop(books);
        let waited = captures::while_none(|| wait_for_work(chunk.context, &peers));
        if matches!(waited, Some(Err(_))) {
            // The context has failed, and the driver should be the one to say so from now on.
            flush(|device| device == chunk.device);
        }
        is_ordered = waited == Some(Ok(()));
        books = BOOKS.lock();
    }
    if !(may_keep && is_ordered && books.can_hold(&chunk)) {
        books.disown(base);
        return Err(claim);
    }
    claim.park();
    chunk.report(timer, Operation::FreeToCache, requested);
    let (displaced, needs_round) = books.keep(chunk, stamp);
    drop(books);
    if needs_round {
        CHORE.request();
    }
    if !displaced.is_empty() {
        release(displaced);
    }
    Ok(())
}

fn wait_for_work(owner: Context, peers: &[Context]) -> Result<()> {
    std::iter::once(&owner)
        .chain(peers)
        .try_for_each(|context| {
            let _entered = context.enter()?;
            Context::synchronize_current()
        })
}

fn release(chunks: Vec<Chunk>) {
    let _releasing = RELEASING.lock();
    chunks.into_iter().for_each(Chunk::release);
}

/// Whether `address` is in the cache, or on its way there. The driver would take it for live.
pub fn has(address: usize) -> bool {
    is_on() && BOOKS.lock().has(address)
}

/// The allocation at `base` is an ordinary one from now on.
pub fn disown(base: usize) {
    if is_on() {
        BOOKS.lock().disown(base);
    }
}

pub fn note_peer_access(accessor: Context, owner: Context) {
    if let Some(owner) = contexts::find(owner) {
        BOOKS.lock().add_peer(accessor, owner.device);
    }
}

fn tend() -> Next {
    let Some(pin) = contexts::pin() else {
        return Next::Poll;
    };
    let devices = BOOKS.lock().devices();
    let rounds = devices.into_iter().map(|device| tend_device(&pin, device));
    rounds.min().unwrap_or(Next::WhenRequested)
}

/// A release waits for running kernels and blocks other threads' launches meanwhile, which could
/// deadlock a kernel that waits for a later one. So it is done only when the device is idle.
fn tend_device(pin: &Pin, device: Device) -> Next {
    let idle = settings().cache_idle;
    let next = BOOKS.lock().next_round(device, idle);
    if !matches!(next, Next::Now | Next::Poll) {
        return next;
    }
    let now = fence::now();
    let passed = fence_device(pin, device, now).ok();
    let _releasing = RELEASING.lock();
    let mut books = BOOKS.lock();
    let mut doomed = match passed {
        Some(passed) => {
            books.promote(device, passed);
            Vec::new()
        }
        None => books.take_waiting(device),
    };
    let is_quiet = passed.is_none_or(|passed| now < passed);
    if is_quiet {
        doomed.append(&mut books.take_idle(device, idle));
    }
    let next = books.next_round(device, idle);
    drop(books);
    doomed.into_iter().for_each(Chunk::release);
    next.max(Next::Poll)
}

pub fn flush(chosen: impl Fn(Device) -> bool) {
    if PRELOADED.load(Relaxed) {
        let chunks = BOOKS.lock().take_all(|chunk| chosen(chunk.device));
        release(chunks);
    }
}

/// Its allocations have gone with it.
pub fn context_ended(context: Context) {
    let mut books = BOOKS.lock();
    for chunk in books.take_all(|chunk| chunk.context == context) {
        chunk.report(Timer::UNTIMED, Operation::Release, chunk.size);
    }
    books.forget_context(context);
}

pub fn cached_bytes(device: Device) -> usize {
    BOOKS.lock().cached_bytes(device)
}

pub fn usage() -> Usage {
    BOOKS.lock().usage()
}
