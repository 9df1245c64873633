//! The `cudaMalloc` cache, which the preload library turns on. It sits at the driver's entry points,
//! so the runtime above keeps its own error state, and whatever it is unsure of goes to the driver.

mod bins;
mod books;
mod chunk;
mod idle;
mod pages;
mod policy;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::time::{Duration, Instant};

use books::{Books, Offer};
use chunk::Chunk;
use idle::CHORE;
use policy::policy;

use super::Usage;
use crate::driver::stream::StreamRef;
use crate::driver::{Context, Device, pointer};
use crate::error::Result;
use crate::events::{Operation, Timer};
use crate::intercept::captures;
use crate::intercept::contexts::{self, Pin};
use crate::intercept::fence::{self, Stamp};
use crate::process::OnDrop;
use crate::registry::{self, Claim, State};
use crate::sync::{Mutex, ShortMutex};
use crate::trace;

/// For one allocation, and one more for each of these bytes: a miss costs more than all of them.
const MAX_FENCES: usize = 8;
const BYTES_FOR_A_FENCE: usize = 2 << 20;
/// About what releasing a large chunk and making it again takes.
const PATIENCE: Duration = Duration::from_millis(1);

/// Threads that are moving the fence to get a waiting chunk.
static SEEKERS: AtomicUsize = AtomicUsize::new(0);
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
    // The cheapest call that fails after a kernel's fault, as `cuMemAlloc` must.
    StreamRef(0).is_capturing().ok()?;
    let taken = BOOKS.lock().take(context, size, requested);
    let Some((base, last_requested)) = taken.or_else(|| take_after_fence(context, size, requested))
    else {
        return create_chunk(context, size, requested, create, timer).or_else(|| pass(requested));
    };
    if last_requested == requested && !is_reporting() {
        registry::set_state(base, State::Live);
    } else {
        hand_out(base, timer, Operation::AllocateHit);
    }
    Some(base)
}

#[inline]
fn is_reporting() -> bool {
    policy().debug || trace::is_on()
}

#[inline(never)]
fn hand_out(base: usize, timer: Timer, operation: Operation) {
    let Some(chunk) = BOOKS.lock().get(base) else {
        return;
    };
    if !chunk.record() {
        contexts::mark_started_late();
        disown(base);
    }
    chunk.report(timer, operation);
}

#[cold]
fn pass(requested: usize) -> Option<usize> {
    if policy().debug {
        chunk::debug_line(format_args!("pass {requested} bytes to the driver"));
    }
    None
}

#[inline(never)]
fn take_after_fence(context: Context, size: usize, requested: usize) -> Option<(usize, usize)> {
    if policy().waits {
        return None;
    }
    SEEKERS.fetch_add(1, Relaxed);
    let _leave = OnDrop(|| _ = SEEKERS.fetch_sub(1, Relaxed));
    for _ in 0..MAX_FENCES + size / BYTES_FOR_A_FENCE {
        let (device, wanted) = {
            let mut books = BOOKS.lock();
            if let taken @ Some(_) = books.take(context, size, requested) {
                return taken;
            }
            books.worth_a_fence(context, size, SEEKERS.load(Relaxed) == 1)?
        };
        let passed = fence_device(&contexts::pin()?, device, wanted).ok()?;
        let mut books = BOOKS.lock();
        books.promote(device, passed);
        let taken = books.take(context, size, requested);
        // On an idle device, other threads may have been quicker and left newer chunks.
        if taken.is_some() || passed <= wanted {
            return taken;
        }
    }
    None
}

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
    timer: Timer,
) -> Option<usize> {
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
    hand_out(base, timer, Operation::AllocateMiss);
    Some(base)
}

/// Serves a `cuMemFree` that nobody need be told of, or changes nothing and gives false.
/// It saves claiming the buffer in the registry, which [`free`] needs for the hooks' sake.
#[inline(always)]
pub fn free_unannounced(base: usize) -> bool {
    if !is_on() || is_reporting() {
        return false;
    }
    let Some((context, device)) = BOOKS.lock().owner_of_live(base) else {
        return false;
    };
    let Some(stamp) = order_after_work(context, device) else {
        return false;
    };
    let mut books = BOOKS.lock();
    let mut offer = books.offer(base, stamp, None);
    let mut deadline = None;
    while matches!(offer, Offer::NeedsRoom | Offer::Declined) {
        drop(books);
        if !give_way_to_seekers(&mut deadline) {
            return false;
        }
        books = BOOKS.lock();
        offer = books.offer(base, stamp, None);
    }
    registry::set_state(base, State::Parked);
    drop(books);
    if offer == Offer::KeptUntended {
        CHORE.request();
    }
    true
}

/// The cache is full, but they are about to take from it, which beats a release and then a miss.
#[cold]
fn give_way_to_seekers(deadline: &mut Option<Instant>) -> bool {
    let now = Instant::now();
    let is_worth_it = SEEKERS.load(Relaxed) > 0 && now < *deadline.get_or_insert(now + PATIENCE);
    is_worth_it.then(std::thread::yield_now).is_some()
}

/// Serves an announced `cuMemFree`, or hands the claim back for the driver to free the memory.
/// An `exported` buffer is never reused, since a peer may still have it open.
pub fn free(claim: Claim, exported: bool) -> Result<(), Claim> {
    let timer = Timer::start();
    let base = claim.buffer.entry.range.start;
    let Some(chunk) = BOOKS.lock().get(base) else {
        return Err(claim);
    };
    let ordered = (!exported).then(|| order_after_work(chunk.context, chunk.device));
    let kept = match ordered.flatten() {
        Some(stamp) => keep(claim, chunk, stamp, timer),
        None => Err(claim),
    };
    kept.inspect_err(|_| disown(base))
}

fn keep(claim: Claim, chunk: Chunk, stamp: Option<Stamp>, timer: Timer) -> Result<(), Claim> {
    let (mut books, mut displaced) = (BOOKS.lock(), Vec::new());
    let mut offer = books.offer(chunk.base, stamp, None);
    let mut _releasing = None;
    if offer == Offer::NeedsRoom {
        drop(books);
        _releasing = Some(RELEASING.lock());
        books = BOOKS.lock();
        offer = books.offer(chunk.base, stamp, Some(&mut displaced));
    }
    if offer == Offer::Declined {
        return Err(claim);
    }
    // With the books locked, or the chunk's next owner could come first.
    claim.park();
    chunk.report(timer, Operation::FreeToCache);
    drop(books);
    if offer == Offer::KeptUntended {
        CHORE.request();
    }
    displaced.into_iter().for_each(Chunk::release);
    Ok(())
}

/// Waits for the work that could touch the owner's memory, or gives a stamp to wait for later.
/// `None` if the memory should go to the driver instead.
#[inline(always)]
fn order_after_work(owner: Context, device: Device) -> Option<Option<Stamp>> {
    if captures::any_open() || !policy().before_keeping.verify() || !CHORE.is_available() {
        return None;
    }
    if !policy().waits && fence::is_possible() {
        return Some(Some(fence::now()));
    }
    let wait_for_all = || wait_for(owner) && (!HAS_PEERS.load(SeqCst) || wait_for_peers(device));
    let has_waited = captures::while_none(wait_for_all)?;
    if !has_waited {
        // The context has failed, and the driver should be the one to say so from now on.
        flush(|other| other == device);
    }
    has_waited.then_some(None)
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
    peers_of(device).into_iter().all(wait_for)
}

/// Whether `address` is in the cache, or on its way there. The driver would take it for live.
pub fn has(address: usize) -> bool {
    is_on() && BOOKS.lock().get(address).is_some()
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
