//! A background thread that maintains a cache, and sleeps without a timer when there is no work.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::*};
use std::time::{Duration, Instant};

use rustix::thread::futex::{self, Flags};

use super::process;
use super::sync::CachePadded;

/// Waking a thread costs the caller several times a warm free. So for a while after the last
/// request (first column) a polling worker looks by itself, at this interval (second column).
const POLL_AFTER_REQUEST: [(Duration, Duration); 2] = [
    (Duration::from_millis(20), Duration::from_micros(50)),
    (Duration::from_millis(200), Duration::from_millis(1)),
];
/// The interval between looks at work that waits for the GPU grows from `FASTEST_POLL` to `SLOWEST_POLL`.
const FASTEST_POLL: Duration = Duration::from_millis(1);
const SLOWEST_POLL: Duration = Duration::from_millis(50);

/// When a worker should run again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Next {
    Now,
    /// More work is likely to come, so polling starts again at its fastest.
    Soon,
    /// The work waits for the GPU.
    Poll,
    At(Instant),
    WhenRequested,
}

impl Next {
    /// Gives the next run for memory that becomes idle once `left` has passed. With zero left, a release has
    /// failed and must be tried again.
    pub fn after(left: Option<Duration>) -> Next {
        match left {
            Some(Duration::ZERO) => Next::Poll,
            left => left
                .and_then(|left| Instant::now().checked_add(left))
                .map_or(Next::WhenRequested, Next::At),
        }
    }
}

/// What a worker does between requests.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Idle {
    /// The worker polls for a while, because its requests are frequent and need a run soon.
    Polls,
    Parks,
}

pub struct Worker {
    name: &'static str,
    run_once: fn() -> Next,
    idle: Idle,
    has_thread: OnceLock<bool>,
    has_stopped: AtomicBool,
    /// A hint for a thread that is awake. Before the thread parks, it runs once in any case.
    requested: CachePadded<AtomicBool>,
    /// A futex, which is 1 while the thread will not look again soon unless it is woken.
    parked: AtomicU32,
}

impl Worker {
    pub const fn new(name: &'static str, run_once: fn() -> Next, idle: Idle) -> Worker {
        Worker {
            name,
            run_once,
            idle,
            has_thread: OnceLock::new(),
            has_stopped: AtomicBool::new(false),
            requested: CachePadded::new(AtomicBool::new(false)),
            parked: AtomicU32::new(0),
        }
    }

    /// Whether the thread will serve a request. The first call starts the thread.
    #[inline]
    pub fn is_running(&'static self) -> bool {
        let has_thread = self.has_thread.get_or_init(|| {
            let started = process::spawn(self.name, || self.run());
            started
                .inspect_err(|error| log::warn!("{error}; not caching"))
                .is_ok()
        });
        *has_thread && !self.has_stopped.load(Relaxed)
    }

    /// Has the thread run soon. Call this after queueing work under a lock that the run takes too.
    #[inline]
    pub fn request(&self) {
        // A plain store does not make the caller wait for the line to come from the other core.
        self.requested.store(true, Release);
        if self.parked.load(SeqCst) == 1 && self.parked.swap(0, SeqCst) == 1 {
            let _ = futex::wake(&self.parked, Flags::PRIVATE, 1);
        }
    }

    fn run(&self) {
        let _stop = process::OnDrop(|| self.has_stopped.store(true, Relaxed));
        let mut last_request = Instant::now();
        let mut next = Next::WhenRequested;
        loop {
            // A needless run or write would pull the callers' cache lines over to this core.
            if self.requested.load(Relaxed) && self.requested.swap(false, Acquire) {
                last_request = Instant::now();
                next = Next::Now;
            }
            let quiet = last_request.elapsed();
            let polling = POLL_AFTER_REQUEST
                .iter()
                .find(|(period, _)| quiet < *period && self.idle == Idle::Polls);
            // The run takes the callers' lock: either it sees their work, or they see this flag.
            if polling.is_none() {
                self.parked.store(1, SeqCst);
            }
            if polling.is_none() || next <= Next::At(Instant::now()) {
                let Some(wanted) = process::unless_exiting(self.run_once) else {
                    return;
                };
                next = wanted;
                if next == Next::Soon {
                    last_request = Instant::now();
                }
            }
            match polling {
                Some(_) if next == Next::Now => {}
                Some(&(_, interval)) => std::thread::sleep(interval),
                None => self.park(next, quiet),
            }
        }
    }

    fn park(&self, next: Next, quiet: Duration) {
        let timeout = match next {
            Next::Now => Some(Duration::ZERO),
            Next::Soon => Some(FASTEST_POLL),
            Next::Poll => Some((quiet / 8).clamp(FASTEST_POLL, SLOWEST_POLL)),
            Next::At(time) => Some(time - Instant::now()),
            Next::WhenRequested => None,
        };
        let timeout = timeout.and_then(|timeout| timeout.try_into().ok());
        let _ = futex::wait(&self.parked, Flags::PRIVATE, 1, timeout.as_ref());
        self.parked.store(0, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_worker_that_has_panicked_is_not_running() {
        static WORKER: Worker = Worker::new("gpumem-test", || panic!("on purpose"), Idle::Parks);
        let deadline = Instant::now() + Duration::from_secs(60);
        while WORKER.is_running() {
            assert!(Instant::now() < deadline);
            std::thread::yield_now();
        }
        assert_eq!(WORKER.has_thread.get(), Some(&true));
    }
}
