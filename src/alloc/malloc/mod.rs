//! The `cudaMalloc` cache, which the preload library turns on. It sits at the driver's entry points,
//! so the runtime above keeps its own error state, and whatever it is unsure of goes to the driver.

mod bins;
mod books;
mod chunk;
mod idle;
mod pages;
mod policy;

use std::sync::atomic::{AtomicBool, Ordering::*};

use books::{Books, Offer};
use chunk::Chunk;
use idle::CHORE;
use policy::policy;

use super::Usage;
use crate::driver::{Context, Device, pointer};
use crate::error::Result;
use crate::events::{Operation, Timer};
use crate::intercept::captures;
use crate::intercept::contexts::{self, Pin};
use crate::intercept::fence::{self, Stamp};
use crate::registry::{self, Claim, Kind, State};
use crate::sync::{Mutex, ShortGuard, ShortMutex};

static PRELOADED: AtomicBool = AtomicBool::new(false);
/// Whether any context has been given access to another's memory.
static HAS_PEERS: AtomicBool = AtomicBool::new(false);
static BOOKS: ShortMutex<Books> = ShortMutex::new(Books::new());
/// Held from before chunks leave the books until they are released, so that an allocation that
/// needs the room can wait for it.
static RELEASING: Mutex<()> = Mutex::new(());

pub fn turn_on() {
    PRELOADED.store(true, Relaxed);
}

#[inline]
pub fn is_on() -> bool {
    PRELOADED.load(Relaxed) && policy().enabled
}

/// Serves `cuMemAlloc`; `None` leaves the request to the driver. `create` calls the driver.
#[inline]
pub fn allocate(requested: usize, create: impl FnOnce(usize) -> Option<usize>) -> Option<usize> {
    let timer = Timer::start();
    let Some(size) = policy().bins.round(requested) else {
        return pass(requested);
    };
    if captures::any_open() || !policy().before_reuse.verify() {
        return pass(requested);
    }
    let context = Context::current().ok()??;
    let taken = BOOKS.lock().take(context, size, requested);
    let (before, operation) = match taken.or_else(|| take_after_fence(context, size, requested)) {
        Some(chunk) => (chunk, Operation::AllocateHit),
        None => match create_chunk(context, size, requested, create) {
            Some(chunk) => (chunk, Operation::AllocateMiss),
            None => return pass(requested),
        },
    };
    let chunk = Chunk {
        requested,
        ..before
    };
    if !chunk.record_live() {
        // Its free would not find its way back here.
        contexts::mark_started_late();
        disown(chunk.base);
    } else if operation == Operation::AllocateMiss || before.requested != requested {
        chunk.record_padding();
    }
    chunk.report(timer, operation);
    Some(chunk.base)
}

#[cold]
fn pass(requested: usize) -> Option<usize> {
    if policy().debug {
        chunk::debug_line(format_args!("pass {requested} bytes to the driver"));
    }
    None
}

#[inline(never)]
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

#[inline]
fn peers_of(device: Device) -> Vec<Context> {
    match HAS_PEERS.load(SeqCst) {
        true => BOOKS.lock().peers_of(device),
        false => Vec::new(),
    }
}

/// Covers every context on the device, and those with peer access to one of them.
fn fence_device(pin: &Pin, device: Device, wanted: Stamp) -> Result<Stamp> {
    let peers = peers_of(device);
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
    let chunk = Chunk {
        base,
        size,
        requested,
        context,
        device,
        buffer_id: pointer::buffer_id(base).ok().flatten().unwrap_or(0),
    };
    BOOKS.lock().adopt(chunk, cap);
    Some(chunk)
}

/// Serves an announced `cuMemFree`, or hands the claim back for the driver to free the memory.
/// An `exported` buffer is never reused, since a peer may still have it open.
#[inline]
pub fn free(claim: Claim, exported: bool) -> Result<(), Claim> {
    let timer = Timer::start();
    let entry = &claim.buffer.entry;
    let (base, device) = (entry.range.start, entry.location.device);
    let (Kind::Plain, Some(context)) = (entry.kind, claim.buffer.context) else {
        return Err(claim);
    };
    let stamp = (!policy().waits && fence::is_possible()).then(fence::now);
    // Waiting before we know that it is a chunk saves a lock, and the driver would wait anyway.
    let may_keep = !exported
        && !captures::any_open()
        && policy().before_keeping.verify()
        && CHORE.is_available()
        && (stamp.is_some() || wait_for_work(context, device));
    if !may_keep {
        disown(base);
        return Err(claim);
    }
    let mut books = BOOKS.lock();
    match books.offer(base, stamp, None) {
        Offer::Kept(chunk, needs_round) => {
            park(books, claim, chunk, needs_round, timer);
            Ok(())
        }
        Offer::NeedsRoom => {
            drop(books);
            keep_displacing(claim, stamp, timer)
        }
        Offer::Declined => {
            drop(books);
            disown(base);
            Err(claim)
        }
    }
}

/// The books stay locked until the records are made, or the chunk's next owner could come first.
#[inline]
fn park(books: ShortGuard<Books>, claim: Claim, chunk: Chunk, needs_round: bool, timer: Timer) {
    claim.park();
    chunk.report(timer, Operation::FreeToCache);
    drop(books);
    if needs_round {
        CHORE.request();
    }
}

#[cold]
fn keep_displacing(claim: Claim, stamp: Option<Stamp>, timer: Timer) -> Result<(), Claim> {
    let base = claim.buffer.entry.range.start;
    let _releasing = RELEASING.lock();
    let (mut books, mut displaced) = (BOOKS.lock(), Vec::new());
    let Offer::Kept(chunk, needs_round) = books.offer(base, stamp, Some(&mut displaced)) else {
        drop(books);
        disown(base);
        return Err(claim);
    };
    park(books, claim, chunk, needs_round, timer);
    displaced.into_iter().for_each(Chunk::release);
    Ok(())
}

/// Whether all work that could touch the owner's memory is known to have ended.
#[inline]
fn wait_for_work(owner: Context, device: Device) -> bool {
    let wait = |context: Context| {
        let _entered = context.enter()?;
        Context::synchronize_current()
    };
    let peers = peers_of(device);
    let wait_for_all = || wait(owner).and_then(|()| peers.into_iter().try_for_each(wait));
    match captures::while_none(wait_for_all) {
        Some(Ok(())) => true,
        Some(Err(_)) => {
            // The context has failed, and the driver should be the one to say so from now on.
            flush(|other| other == device);
            false
        }
        None => false,
    }
}

/// Whether `address` is in the cache, or on its way there. The driver would take it for live.
pub fn has(address: usize) -> bool {
    is_on() && BOOKS.lock().has(address)
}

/// The allocation at `base` is an ordinary one from now on.
pub fn disown(base: usize) {
    let disowned = is_on().then(|| BOOKS.lock().disown(base));
    if let Some(chunk) = disowned.flatten() {
        chunk.forget_padding();
    }
}

pub fn note_peer_access(accessor: Context, owner: Context) {
    if let Some(owner) = contexts::find(owner) {
        BOOKS.lock().add_peer(accessor, owner.device);
        HAS_PEERS.store(true, SeqCst);
    }
}

pub fn flush(chosen: impl Fn(Device) -> bool) {
    if PRELOADED.load(Relaxed) {
        let _releasing = RELEASING.lock();
        let chunks = BOOKS.lock().take_all(|chunk| chosen(chunk.device));
        chunks.into_iter().for_each(Chunk::release);
    }
}

/// Its allocations have gone with it.
pub fn context_ended(context: Context) {
    let mut books = BOOKS.lock();
    for chunk in books.take_all(|chunk| chunk.context == context) {
        chunk.report(Timer::UNTIMED, Operation::Release);
    }
    books.forget_context(context);
}

/// What a flush would give back to the device.
pub fn cached_bytes(device: Device) -> usize {
    let cached = BOOKS.lock().cached_ranges(device);
    pages::released_by(cached.into_iter(), || {
        let staying = registry::select(|buffer| {
            buffer.entry.location.device == device && buffer.entry.state != State::Parked
        });
        staying.iter().map(registry::Buffer::range).collect()
    })
}

pub fn usage() -> Usage {
    BOOKS.lock().usage()
}
