//! Keeps a call that must not wait from running beside a free that does.
//!
//! While one thread is in `cuMemFree` or a call like it, the driver holds up other threads'
//! allocations and events until the GPU is idle. Its own stream-ordered calls are not held up, so
//! gpumem's may not be either.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::base::process::OnDrop;
use crate::base::sync::CachePadded;

static FREEING: CachePadded<AtomicUsize> = CachePadded(AtomicUsize::new(0));
static EXCLUDING: CachePadded<AtomicUsize> = CachePadded(AtomicUsize::new(0));
static IS_STALLED: AtomicBool = AtomicBool::new(false);

/// While this lives, none of the program's waiting frees begins. Its holder must not wait for the GPU.
pub struct Excluded(());

/// Gives `None` while such a free is under way.
#[inline]
pub fn exclude() -> Option<Excluded> {
    if FREEING.load(SeqCst) > 0 {
        return None;
    }
    EXCLUDING.fetch_add(1, SeqCst);
    let excluded = Excluded(());
    (FREEING.load(SeqCst) == 0).then_some(excluded)
}

/// As [`exclude`], after waiting for the frees. They may be waiting for work that waits for this thread,
/// so once a wait has timed out, no call waits again until one of them has ended.
pub fn exclude_within(timeout: Duration) -> Option<Excluded> {
    let began = Instant::now();
    loop {
        let excluded = exclude();
        if excluded.is_some() || IS_STALLED.load(SeqCst) {
            return excluded;
        }
        IS_STALLED.store(began.elapsed() >= timeout, SeqCst);
        std::thread::sleep(Duration::from_micros(100));
    }
}

impl Drop for Excluded {
    #[inline]
    fn drop(&mut self) {
        EXCLUDING.fetch_sub(1, SeqCst);
    }
}

/// Runs a free of the program's that may wait for the GPU.
pub fn admit<T>(free: impl FnOnce() -> T) -> T {
    FREEING.fetch_add(1, SeqCst);
    let _done = OnDrop(|| {
        FREEING.fetch_sub(1, SeqCst);
        IS_STALLED.store(false, SeqCst);
    });
    while EXCLUDING.load(SeqCst) > 0 {
        std::thread::yield_now();
    }
    free()
}
