//! Keeps a call that must not wait from running beside a free that does.
//!
//! While one thread is in `cuMemFree`, or in a call like it such as a module's load, the driver holds up
//! other threads' allocations and events until the GPU is idle. The driver's own stream-ordered calls are not
//! held up, so gpumem's may not be either.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::base::process::OnDrop;
use crate::base::sync::CachePadded;

struct Gate {
    /// The frees that are in the driver or on their way there.
    wanting: AtomicUsize,
    /// The frees that have passed the gate.
    admitted: AtomicUsize,
    excluding: AtomicUsize,
    is_stalled: AtomicBool,
}

static GATE: CachePadded<Gate> = CachePadded::new(Gate {
    wanting: AtomicUsize::new(0),
    admitted: AtomicUsize::new(0),
    excluding: AtomicUsize::new(0),
    is_stalled: AtomicBool::new(false),
});
const PAUSE: Duration = Duration::from_micros(20);

/// While this guard lives, none of the program's waiting frees begins. Its holder must not wait for the GPU.
pub struct Excluded(());

impl Excluded {
    #[inline]
    fn new() -> Excluded {
        GATE.excluding.fetch_add(1, SeqCst);
        Excluded(())
    }
}

impl Drop for Excluded {
    #[inline]
    fn drop(&mut self) {
        GATE.excluding.fetch_sub(1, SeqCst);
    }
}

/// Keeps waiting frees from beginning, or gives `None` at once if one is under way.
#[inline]
pub fn exclude() -> Option<Excluded> {
    let excluded = (GATE.wanting.load(SeqCst) == 0).then(Excluded::new);
    excluded.filter(|_| GATE.admitted.load(SeqCst) == 0)
}

/// As [`exclude`], but waits up to `timeout` for the frees that have begun. Those may wait for work that
/// waits for this thread, so after a timeout no call waits again until a free has ended.
pub fn exclude_within(timeout: Duration) -> Option<Excluded> {
    let (began, excluded) = (Instant::now(), Excluded::new());
    while GATE.admitted.load(SeqCst) > 0 {
        if GATE.is_stalled.load(SeqCst) || began.elapsed() >= timeout {
            GATE.is_stalled.store(true, SeqCst);
            return None;
        }
        std::thread::sleep(PAUSE);
    }
    Some(excluded)
}

/// Runs a free of the program's that may wait for the GPU.
pub fn admit<T>(free: impl FnOnce() -> T) -> T {
    GATE.wanting.fetch_add(1, SeqCst);
    GATE.admitted.fetch_add(1, SeqCst);
    let _done = OnDrop(|| {
        GATE.admitted.fetch_sub(1, SeqCst);
        GATE.wanting.fetch_sub(1, SeqCst);
        GATE.is_stalled.store(false, SeqCst);
    });
    while GATE.excluding.load(SeqCst) > 0 {
        GATE.admitted.fetch_sub(1, SeqCst);
        std::thread::sleep(PAUSE);
        GATE.admitted.fetch_add(1, SeqCst);
    }
    free()
}
