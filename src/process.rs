//! Living inside somebody else's process: `fork`, exit and background threads.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::sync::Apart;

/// How long exit waits for a background thread to come out of the driver.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

static FORKED: AtomicBool = AtomicBool::new(false);
static EXITING: AtomicBool = AtomicBool::new(false);
static THREADS_IN_DRIVER: Apart<AtomicUsize> = Apart(AtomicUsize::new(0));
/// One bit for each descriptor that a forked child closes.
static PRIVATE_FDS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
static HIGHEST_PRIVATE_FD: AtomicUsize = AtomicUsize::new(0);

/// Call before the first use of CUDA. A child forked from then on cannot use CUDA, has none of our
/// threads and may have inherited a held lock, so it must stay out of all our state.
pub fn watch_forks() {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.swap(true, AcqRel) {
        // SAFETY: the handler is async-signal-safe, and the library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(enter_child)) };
    }
}

extern "C" fn enter_child() {
    FORKED.store(true, Relaxed);
    let words = HIGHEST_PRIVATE_FD.load(Relaxed) / 64 + 1;
    for (index, word) in PRIVATE_FDS.iter().take(words).enumerate() {
        let bits = word.swap(0, Relaxed);
        for bit in (0..64).filter(|bit| bits >> bit & 1 == 1) {
            // SAFETY: the descriptor is ours, and the child never reaches its owner again.
            unsafe { libc::close((index * 64 + bit) as i32) };
        }
    }
}

#[inline]
pub fn is_forked_child() -> bool {
    FORKED.load(Relaxed)
}

#[inline]
pub fn refuse_in_forked_child() -> Result<()> {
    match is_forked_child() {
        true => Err(forked()),
        false => Ok(()),
    }
}

#[cold]
fn forked() -> Error {
    Error::NoDevice("CUDA cannot be used in a child forked after its first use".into())
}

/// A descriptor that a forked child does not keep: its copy would hide this process's death from
/// peers, or hold on to device memory.
#[derive(Debug)]
pub struct PrivateFd(OwnedFd);

impl PrivateFd {
    pub fn new(fd: OwnedFd) -> PrivateFd {
        let number = fd.as_raw_fd() as usize;
        if let Some(word) = PRIVATE_FDS.get(number / 64) {
            HIGHEST_PRIVATE_FD.fetch_max(number, SeqCst);
            word.fetch_or(1 << (number % 64), SeqCst);
        }
        PrivateFd(fd)
    }
}

impl AsFd for PrivateFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        let number = self.0.as_raw_fd() as usize;
        if let Some(word) = PRIVATE_FDS.get(number / 64) {
            word.fetch_and(!(1 << (number % 64)), SeqCst);
        }
    }
}

/// Starts a background thread that receives none of the program's signals.
pub fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> Result<std::thread::Thread> {
    static EXIT_HANDLER: Once = Once::new();
    // Registered after the driver's own handlers, so it runs before them.
    EXIT_HANDLER.call_once(|| at_exit(hold_threads_back));

    // SAFETY: all-zero is a valid signal set, and both sets outlive the calls.
    let previous = unsafe {
        let (mut all, mut previous) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut previous);
        previous
    };
    let spawned = std::thread::Builder::new().name(name.into()).spawn(body);
    // SAFETY: `previous` is the set that the call above filled.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &previous, std::ptr::null_mut()) };
    spawned
        .map(|handle| handle.thread().clone())
        .map_err(|error| Error::Limit(format!("cannot start the {name} thread: {error}")))
}

pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the library is never unloaded, so the handler stays callable.
    unsafe { libc::atexit(handler) };
}

/// Runs a background thread's driver calls, unless the process is exiting and the driver with it.
pub fn unless_exiting<T>(work: impl FnOnce() -> T) -> Option<T> {
    THREADS_IN_DRIVER.fetch_add(1, SeqCst);
    let _leave = OnDrop(|| {
        THREADS_IN_DRIVER.fetch_sub(1, SeqCst);
    });
    (!EXITING.load(SeqCst)).then(work)
}

extern "C" fn hold_threads_back() {
    EXITING.store(true, SeqCst);
    let started = Instant::now();
    while !is_forked_child()
        && THREADS_IN_DRIVER.load(SeqCst) > 0
        && started.elapsed() < EXIT_PATIENCE
    {
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// Runs its closure when it goes out of scope.
pub struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    #[inline]
    fn drop(&mut self) {
        (self.0)();
    }
}
