//! Closing the mappings that have ended, without waiting for the program's kernels.
//!
//! VMM and pool mappings close at once. Closing a `cudaMalloc` mapping waits for the GPU and blocks
//! launches meanwhile, so it is done only while the process has no GPU work (see [`launches`]).

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::time::{Duration, Instant};

use super::cache::CACHE;
use super::memory::ImportedMemory;
use super::mirror;
use crate::base::process::PrivateFd;
use crate::base::sync::{Mutex, Rank};
use crate::base::worker::{Idle, Next, Worker};
use crate::order::{contexts, launches};

/// The background thread waits this long before a close, which would hold up the exporter's next allocation
/// and message. This is also the time between two looks at a busy GPU.
const MALLOC_DELAY: Duration = Duration::from_millis(5);
/// When memory is short, launches are held back at least this long for the context's work to run out.
pub const DRAIN_TIME: Duration = Duration::from_millis(30);
/// The table of an exporter that can send no notices is read this often.
const POLL_WITHOUT_NOTICES: Duration = Duration::from_millis(100);

/// This lock is held across each open and close of `cudaMalloc` memory. The driver can refuse a page as
/// already mapped when two threads open or close buffers in it at once. Background threads only try the lock.
pub static MALLOC_IMPORTS: Mutex<()> = Mutex::new(Rank::ImportMalloc, ());
/// This lock is held while VMM and pool mappings close, so whoever gets it knows that none is half closed.
static CLOSING_OTHERS: Mutex<()> = Mutex::new(Rank::ImportClose, ());
static DESCRIPTOR_TO_CLOSE: Mutex<Option<PrivateFd>> = Mutex::new(Rank::Leaf, None);
static BYTES_BEING_CLOSED: AtomicUsize = AtomicUsize::new(0);
/// The time of the background thread's next attempt at the `cudaMalloc` mappings that are waiting now.
static DUE: Mutex<Option<Instant>> = Mutex::new(Rank::Leaf, None);
static IS_URGENT: AtomicBool = AtomicBool::new(false);
static WORKER: Worker = Worker::new("gpumem-import", run_once, Idle::Parks);

/// Has the background thread close what has ended.
pub fn request() {
    if WORKER.is_running() {
        WORKER.request();
    }
}

/// As [`request`], for an exporter that is out of memory.
pub fn request_urgently() {
    IS_URGENT.store(true, Relaxed);
    request();
}

/// Has the background thread close `fd`. If another is waiting, the caller closes that, so none pile up.
pub fn close_descriptor_later(fd: PrivateFd) {
    if WORKER.is_running() {
        let earlier = DESCRIPTOR_TO_CLOSE.lock().replace(fd);
        WORKER.request();
        drop(earlier);
    }
}

fn has_malloc_to_close() -> bool {
    launches::can_hold_back() && CACHE.lock().to_close.iter().any(ImportedMemory::is_malloc)
}

fn run_once() -> Next {
    CACHE.lock().catch_up_with_all();
    close_others();
    let (is_urgent, now) = (IS_URGENT.swap(false, Relaxed), Instant::now());
    let is_due = DUE.lock().take_if(|due| *due <= now).is_some();
    if is_due || is_urgent {
        drain_and_close(DRAIN_TIME * u32::from(is_urgent));
    }
    let due = has_malloc_to_close().then(|| *DUE.lock().get_or_insert(now + MALLOC_DELAY));
    let gets_no_notices = CACHE.lock().has_lost_subscription();
    let poll = gets_no_notices.then(|| now + POLL_WITHOUT_NOTICES);
    due.or(poll).map_or(Next::WhenRequested, Next::At)
}

/// Has the background thread close what the calling thread could not.
pub fn leave_the_rest() {
    if !CACHE.lock().to_close.is_empty() {
        request();
    }
}

fn close(memory: ImportedMemory) {
    // A device reset may have gone unseen, or the program may have closed the mapping itself.
    if memory.has_vanished() == Ok(true) {
        memory.forget();
    }
}

/// Closes the ended VMM and pool mappings, and the descriptor that may be waiting.
pub fn close_others() {
    let closing = CLOSING_OTHERS.lock();
    let descriptor = DESCRIPTOR_TO_CLOSE.lock().take();
    drop(descriptor);
    drop(closing);
    close_ended_others();
}

/// As [`close_others`], but leaves the descriptor, which is slow to close.
pub fn close_ended_others() {
    let alive = contexts::keep_alive();
    let _closing = CLOSING_OTHERS.lock();
    let may_close =
        |it: &ImportedMemory| !it.is_malloc() && (alive.is_some() || it.context().is_none());
    let ended = CACHE.lock().take_ended(usize::MAX, may_close);
    ended.into_iter().for_each(close);
    mirror::unmap_released_segments();
}

/// Closes the ended `cudaMalloc` mappings on a thread of the program, whatever the GPU is doing.
pub fn close_backlog() {
    CACHE.lock().catch_up_with_all();
    let _alone = MALLOC_IMPORTS.lock();
    close_mallocs(usize::MAX);
}

/// Closes up to `limit` ended `cudaMalloc` mappings. The caller must hold [`MALLOC_IMPORTS`].
fn close_mallocs(limit: usize) {
    let mut cache = CACHE.lock();
    let ended = cache.take_ended(limit, ImportedMemory::is_malloc);
    BYTES_BEING_CLOSED.store(ended.iter().map(|it| it.range.len()).sum(), Relaxed);
    let is_any_left = cache.backlog() > 0;
    drop(cache);
    // The next mapping to end gets the whole delay, in which the MPI's next open is likely to close it.
    DUE.lock().take_if(|_| !is_any_left);
    ended.into_iter().for_each(close);
    BYTES_BEING_CLOSED.store(0, Relaxed);
}

/// The bytes of peers' freed `cudaMalloc` memory that this process still maps, and will close on an idle GPU.
pub fn backlog() -> usize {
    let cache = CACHE.lock();
    cache.backlog() + BYTES_BEING_CLOSED.load(Relaxed)
}

/// Closes the ended `cudaMalloc` mappings, as long as the GPU is idle.
pub fn close_malloc_when_idle() {
    drain_and_close(Duration::ZERO);
}

/// As [`close_malloc_when_idle`], but holds launches back for up to `patience` until the GPU is idle.
/// The program's work is let through after each mapping, so no launch waits for more than one close.
pub fn drain_and_close(patience: Duration) {
    let (mut deadline, mut held_back) = (Instant::now() + patience, None);
    while has_malloc_to_close() {
        if close_one_if_idle(&mut held_back) {
            (deadline, held_back) = (Instant::now() + patience, None);
        } else if Instant::now() >= deadline {
            return;
        } else {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

/// Closes one mapping if the GPU is idle. The caller keeps `held_back`, so work can run out between attempts.
fn close_one_if_idle(held_back: &mut Option<launches::HeldBack>) -> bool {
    let (Some(alive), Some(_alone)) = (contexts::keep_alive(), MALLOC_IMPORTS.try_lock()) else {
        return false;
    };
    *held_back = held_back.take().or_else(launches::hold_back);
    let is_idle = held_back.as_ref().is_some_and(|held| held.is_idle(&alive));
    if is_idle {
        close_mallocs(1);
    }
    is_idle
}
