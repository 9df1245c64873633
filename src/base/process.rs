//! Living inside somebody else's process: `fork`, exit and background threads.

use std::ffi::{CString, c_void};
use std::os::fd::{BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{null, null_mut};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::*};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use rustix::fs::{self, AtFlags, StatxFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::base::error::{Error, Result};
use crate::base::sync::{CachePadded, retry_for};

/// How long exit waits for a background thread to come out of the driver.
const EXIT_PATIENCE: Duration = Duration::from_secs(2);

static FORKED: AtomicBool = AtomicBool::new(false);
static FORKS: AtomicU64 = AtomicU64::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);
static THREADS_IN_DRIVER: CachePadded<AtomicUsize> = CachePadded::new(AtomicUsize::new(0));
/// By number, the identity of each descriptor that a forked child closes, and 0 for the others.
static PRIVATE_FDS: [AtomicU64; 1 << 20] = [const { AtomicU64::new(0) }; 1 << 20];
static HIGHEST_PRIVATE_FD: AtomicUsize = AtomicUsize::new(0);

/// Starts to follow forks. Call this before the first use of CUDA. A child forked from then on cannot use
/// CUDA, has none of our threads and may have inherited a held lock, so it must stay out of all our state.
pub fn watch_forks() {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    if !WATCHING.swap(true, AcqRel) {
        // SAFETY: the handlers are async-signal-safe, and the library is never unloaded.
        unsafe { libc::pthread_atfork(None, Some(count_fork), Some(enter_child)) };
    }
}

extern "C" fn count_fork() {
    FORKS.fetch_add(1, Relaxed);
}

/// The number of children that this process has forked since its first use of CUDA.
#[inline]
pub fn forks() -> u64 {
    FORKS.load(Relaxed)
}

extern "C" fn enter_child() {
    FORKED.store(true, Relaxed);
    let count = HIGHEST_PRIVATE_FD.load(Relaxed) + 1;
    for (number, entry) in PRIVATE_FDS.iter().take(count).enumerate() {
        let (number, identity) = (number as RawFd, entry.load(Relaxed));
        if identity != 0 && identity == identity_of(number) {
            // SAFETY: the descriptor is ours, and its owner checks before it uses the number again.
            unsafe { libc::close(number) };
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

/// A descriptor of gpumem's own. A forked child does not keep it, because its copy would hide this
/// process's death from peers, or hold on to device memory. A program may close it and get the number
/// again for a file of its own, so every use first checks which file it is.
#[derive(Debug)]
pub struct PrivateFd {
    number: RawFd,
    identity: u64,
}

/// Gives a value that tells open files apart by device and inode, or 0 if `number` is not open.
pub fn identity_of(number: RawFd) -> u64 {
    // SAFETY: asking about a number harms no file, whoever has it.
    let fd = unsafe { BorrowedFd::borrow_raw(number) };
    // `fstat` asks for the times too, which makes the next write slow, and NFS flush the file.
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let found = match fs::statx(fd, c"", flags, StatxFlags::INO) {
        Err(Errno::NOSYS) => fs::fstat(fd).map(|stat| (stat.st_dev, stat.st_ino)),
        found => found.map(|stat| {
            (
                fs::makedev(stat.stx_dev_major, stat.stx_dev_minor),
                stat.stx_ino,
            )
        }),
    };
    found.map_or(0, |(device, inode)| {
        (device.rotate_right(20) ^ inode).max(1)
    })
}

impl PrivateFd {
    pub fn new(fd: OwnedFd) -> PrivateFd {
        let number = fd.into_raw_fd();
        let identity = identity_of(number);
        if let Some(entry) = PRIVATE_FDS.get(number as usize) {
            HIGHEST_PRIVATE_FD.fetch_max(number as usize, SeqCst);
            entry.store(identity, SeqCst);
        }
        PrivateFd { number, identity }
    }

    /// Borrows the descriptor, or fails with `BADF` if the program has closed it.
    pub fn get(&self) -> rustix::io::Result<BorrowedFd<'_>> {
        match identity_of(self.number) == self.identity {
            true => Ok(self.to_poll()),
            false => Err(Errno::BADF),
        }
    }

    /// Borrows the descriptor unchecked. Use this only to poll, which does somebody else's file no harm.
    pub fn to_poll(&self) -> BorrowedFd<'_> {
        // SAFETY: gpumem closes the descriptor only when `self` is dropped.
        unsafe { BorrowedFd::borrow_raw(self.number) }
    }
}

impl Drop for PrivateFd {
    fn drop(&mut self) {
        if let Some(entry) = PRIVATE_FDS.get(self.number as usize) {
            let _ = entry.compare_exchange(self.identity, 0, SeqCst, SeqCst);
        }
        if self.get().is_ok() {
            // SAFETY: the descriptor is still ours, and nothing uses it after this.
            unsafe { libc::close(self.number) };
        }
    }
}

/// Gives the process at the other end of a socket. Its pid is 0 outside our PID namespace, which the
/// type that rustix gives cannot hold.
pub fn peer_of(socket: BorrowedFd) -> Option<libc::ucred> {
    getsockopt(&socket, PeerCredentials).ok().map(Into::into)
}

/// Keeps `signals` from this thread while the result lives.
pub fn block_signals(signals: &SigSet) -> impl Drop + use<> {
    let earlier = signals.thread_swap_mask(SigmaskHow::SIG_BLOCK);
    OnDrop(move || _ = earlier.and_then(|mask| mask.thread_set_mask()))
}

/// Starts a background thread that receives none of the program's signals.
///
/// `std::thread` would call `dlsym`, and so wait for any library constructor that is running. That
/// constructor may in turn be waiting for a lock that our caller holds.
pub fn spawn<F: FnOnce() + Send + 'static>(name: &'static str, body: F) -> Result<()> {
    extern "C" fn run<F: FnOnce()>(argument: *mut c_void) -> *mut c_void {
        // SAFETY: `spawn` gave this box away to the new thread.
        let (name, body) = *unsafe { Box::from_raw(argument.cast::<(&str, F)>()) };
        let _ = rustix::thread::set_name(&CString::new(name).unwrap_or_default());
        if catch_unwind(AssertUnwindSafe(body)).is_err() {
            log::error!("the {name} thread has stopped after an internal error");
        }
        null_mut()
    }

    stop_threads_at_exit();
    let argument = Box::into_raw(Box::new((name, body)));
    // SAFETY: the box goes to the thread, or is dropped if there is none.
    unsafe {
        let thread = create_thread(run::<F>, argument.cast()).map_err(|cause| {
            drop(Box::from_raw(argument));
            Error::Limit(format!("cannot start the {name} thread: {cause}"))
        })?;
        libc::pthread_detach(thread);
    }
    Ok(())
}

/// Has the background threads leave the driver at exit, before the exit handlers that are registered by now, such
/// as the driver's own. The threads go on serving other processes during the handlers that are registered later.
pub fn stop_threads_at_exit() {
    static EXIT_HANDLER: Once = Once::new();
    EXIT_HANDLER.call_once(|| at_exit(wait_for_threads_to_leave_driver));
}

/// Puts off a `pthread_cancel` of this thread while the result lives. A cancellation unwinds the stack by force,
/// which would abort the process at gpumem's frames.
#[inline(always)]
pub fn defer_cancellation() -> impl Drop {
    const PTHREAD_CANCEL_DISABLE: i32 = 1;
    unsafe extern "C" {
        safe fn pthread_setcancelstate(state: i32, earlier: &mut i32) -> i32;
    }
    let mut earlier = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut earlier);
    OnDrop(move || _ = pthread_setcancelstate(earlier, &mut 0))
}

/// Starts a joinable thread with every signal blocked.
///
/// # Safety
/// `run` may be called with `argument` on another thread.
pub unsafe fn create_thread(
    run: extern "C" fn(*mut c_void) -> *mut c_void,
    argument: *mut c_void,
) -> std::io::Result<libc::pthread_t> {
    let (_blocked, mut thread) = (block_signals(&SigSet::all()), 0);
    // SAFETY: the caller's promise.
    match unsafe { libc::pthread_create(&mut thread, null(), run, argument) } {
        0 => Ok(thread),
        code => Err(std::io::Error::from_raw_os_error(code)),
    }
}

/// The largest file that `ulimit -f` allows. Growing any file beyond that, even one in memory, ends the
/// process with `SIGXFSZ`.
pub fn max_file_bytes() -> u64 {
    getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX)
}

pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: the library is never unloaded, so the handler stays callable.
    unsafe { libc::atexit(handler) };
}

/// Tries a lock for a tenth of a second. An exit handler cannot wait for good, since `exit` may come
/// from a signal handler that interrupted the lock's holder.
pub fn retry_briefly<T>(try_lock: impl Fn() -> Option<T>) -> Option<T> {
    retry_for(Duration::from_millis(100), try_lock)
}

/// Runs a background thread's driver calls, or gives `None` at exit, when the driver may have shut down.
pub fn unless_exiting<T>(work: impl FnOnce() -> T) -> Option<T> {
    THREADS_IN_DRIVER.fetch_add(1, SeqCst);
    let _leave = OnDrop(|| {
        THREADS_IN_DRIVER.fetch_sub(1, SeqCst);
    });
    (!EXITING.load(SeqCst)).then(work)
}

extern "C" fn wait_for_threads_to_leave_driver() {
    EXITING.store(true, SeqCst);
    let started = Instant::now();
    while !is_forked_child()
        && THREADS_IN_DRIVER.load(SeqCst) > 0
        && started.elapsed() < EXIT_PATIENCE
    {
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// A guard that runs its closure when it goes out of scope.
pub struct OnDrop<F: FnMut()>(pub F);

impl<F: FnMut()> Drop for OnDrop<F> {
    #[inline]
    fn drop(&mut self) {
        (self.0)();
    }
}
