//! A background thread that tends a cache, and sleeps for good when there is nothing to tend.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::thread::Thread;
use std::time::{Duration, Instant};

use crate::process;
use crate::sync::Apart;

/// Waking a thread costs the caller several times a warm free. So for a while after the last
/// request (first column) the thread looks by itself, at this interval (second column).
const LINGER: [(Duration, Duration); 2] = [
    (Duration::from_millis(20), Duration::from_micros(50)),
    (Duration::from_millis(200), Duration::from_millis(1)),
];
/// The interval between looks at work that waits for the GPU grows from the first to the second.
const FASTEST_POLL: Duration = Duration::from_millis(1);
const SLOWEST_POLL: Duration = Duration::from_millis(50);

/// When a round wants the next one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Next {
    Now,
    /// It waits for the GPU.
    Poll,
    At(Instant),
    WhenRequested,
}

pub struct Chore {
    name: &'static str,
    round: fn() -> Next,
    /// Whether a request needs a round soon, rather than at some deadline.
    lingers: bool,
    thread: OnceLock<Option<Thread>>,
    /// Only a hint for a thread that is awake: before it dozes, it makes a round in any case.
    requested: Apart<AtomicBool>,
    /// It will not look again soon unless it is woken.
    dozing: AtomicBool,
}

impl Chore {
    pub const fn new(name: &'static str, round: fn() -> Next, lingers: bool) -> Chore {
        Chore {
            name,
            round,
            lingers,
            thread: OnceLock::new(),
            requested: Apart(AtomicBool::new(false)),
            dozing: AtomicBool::new(false),
        }
    }

    /// Starts the thread if need be. False if there can be none.
    #[inline]
    pub fn is_available(&'static self) -> bool {
        let start = || {
            let thread = process::spawn(self.name, || self.run());
            thread
                .inspect_err(|error| log::warn!("{error}; not caching"))
                .ok()
        };
        self.thread.get_or_init(start).is_some()
    }

    /// Call after queueing work under a lock that the round takes too.
    #[inline]
    pub fn request(&self) {
        // A plain store, so the caller does not wait for the line to come from the other core.
        self.requested.store(true, Release);
        if self.dozing.load(SeqCst)
            && self.dozing.swap(false, SeqCst)
            && let Some(Some(thread)) = self.thread.get()
        {
            thread.unpark();
        }
    }

    fn run(&self) {
        let mut last_request = Instant::now();
        let mut next = Next::WhenRequested;
        loop {
            // A needless round or write would pull the callers' cache lines over to this core.
            if self.requested.load(Relaxed) && self.requested.swap(false, Acquire) {
                last_request = Instant::now();
                next = Next::Now;
            }
            let quiet = last_request.elapsed();
            let lingering = LINGER
                .iter()
                .find(|(period, _)| quiet < *period && self.lingers);
            // The round takes the callers' lock: either it sees their work, or they see this flag.
            if lingering.is_none() {
                self.dozing.store(true, SeqCst);
            }
            if lingering.is_none() || next <= Next::At(Instant::now()) {
                let Some(wanted) = process::unless_exiting(self.round) else {
                    return;
                };
                next = wanted;
            }
            match lingering {
                Some(_) if next == Next::Now => {}
                Some(&(_, interval)) => std::thread::sleep(interval),
                None => self.doze(next, quiet),
            }
        }
    }

    fn doze(&self, next: Next, quiet: Duration) {
        match next {
            Next::Now => {}
            Next::Poll => std::thread::park_timeout((quiet / 8).clamp(FASTEST_POLL, SLOWEST_POLL)),
            Next::At(time) => std::thread::park_timeout(time - Instant::now()),
            Next::WhenRequested => std::thread::park(),
        }
        self.dozing.store(false, SeqCst);
    }
}
