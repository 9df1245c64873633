//! A background thread that tends a cache, and sleeps for good when there is nothing to tend.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::thread::Thread;
use std::time::{Duration, Instant};

use crate::process;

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
    requested: AtomicBool,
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
            requested: AtomicBool::new(false),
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
        if !self.requested.load(SeqCst) {
            self.requested.store(true, SeqCst);
        }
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
            if self.requested.load(SeqCst) && self.requested.swap(false, SeqCst) {
                last_request = Instant::now();
                next = Next::Now;
            }
            if next <= Next::At(Instant::now()) {
                let Some(wanted) = process::unless_exiting(self.round) else {
                    return;
                };
                next = wanted;
            }
            if next != Next::Now {
                self.rest(next, last_request.elapsed());
            }
        }
    }

    fn rest(&self, next: Next, quiet: Duration) {
        if let Some(&(_, interval)) = LINGER
            .iter()
            .find(|(period, _)| quiet < *period && self.lingers)
        {
            return std::thread::sleep(interval);
        }
        self.dozing.store(true, SeqCst);
        match next {
            _ if self.requested.load(SeqCst) => {}
            Next::Now | Next::Poll => {
                std::thread::park_timeout((quiet / 8).clamp(FASTEST_POLL, SLOWEST_POLL))
            }
            Next::At(time) => std::thread::park_timeout(time - Instant::now()),
            Next::WhenRequested => std::thread::park(),
        }
        self.dozing.store(false, SeqCst);
    }
}
