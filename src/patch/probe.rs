//! Proves that a call of an entry point goes through a slot, without the call reaching the driver.
//!
//! A trap stands in the slot for the length of one call. The trap answers the probing thread itself, and
//! sends every other thread on to what the slot held. It goes on doing so afterwards, in case a profiler took
//! it for the driver's function.

use std::ffi::{CStr, c_void};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::sync::{Arc, OnceLock};

use crate::base::process;
use crate::driver::sys::CUDA_ERROR_NOT_INITIALIZED;

pub const TRAP_COUNT: usize = 512;
/// A probe that takes this many ticks of 10 ms is stuck. Ticks are counted, so that a stopped
/// process loses one at most.
const PATIENCE: usize = 500;

#[repr(C)]
struct Trap {
    /// The probing thread's pointer, until the trap has answered it.
    prober: AtomicUsize,
    onward: AtomicUsize,
}

static TRAPS: [Trap; TRAP_COUNT] = [const {
    Trap {
        prober: AtomicUsize::new(0),
        onward: AtomicUsize::new(0),
    }
}; TRAP_COUNT];

#[cfg(target_arch = "x86_64")]
const TRAP_BYTES: usize = 15;
#[cfg(target_arch = "aarch64")]
const TRAP_BYTES: usize = 12;

/// The code of every trap, which keeps the arguments and the stack as they are. A trap answers with a code
/// that the stubs do not write to the driver's error log, and that makes UCX report no allocation.
#[unsafe(naked)]
extern "C" fn trap_code() {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(
        ".hidden {traps}",
        ".set .Ltrap, 0",
        ".rept {count}",
        "endbr64", ".byte 0x41, 0xbb", ".long .Ltrap", // mov r11d, offset
        ".byte 0xe9", ".long 2f - . - 4", // jmp, in its long form
        ".set .Ltrap, .Ltrap + 16",
        ".endr",
        "2: lea r10, [rip + {traps}]", "add r11, r10",
        "mov r10, fs:[0]", "cmp r10, [r11]", "je 3f", "jmp [r11 + 8]",
        "3: mov qword ptr [r11], 0", "mov eax, {answer}", "ret",
        traps = sym TRAPS, count = const TRAP_COUNT, answer = const CUDA_ERROR_NOT_INITIALIZED,
    );
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        ".hidden {traps}",
        ".set .Ltrap, 0",
        ".rept {count}",
        "bti c", "mov x17, #.Ltrap", "b 2f",
        ".set .Ltrap, .Ltrap + 16",
        ".endr",
        "2: adrp x16, {traps}", "add x16, x16, :lo12:{traps}", "add x17, x17, x16",
        // The stub's plain load of the slot must come before these loads.
        "dmb ishld", "ldp x9, x16, [x17]", "mrs x10, tpidr_el0", "cmp x9, x10", "b.eq 3f", "br x16",
        "3: str xzr, [x17]", "mov w0, #{answer}", "ret",
        traps = sym TRAPS, count = const TRAP_COUNT, answer = const CUDA_ERROR_NOT_INITIALIZED,
    );
}

fn thread_pointer() -> usize {
    let pointer;
    // SAFETY: this only reads the thread's own pointer, where the ABI keeps it.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("mov {}, fs:[0]", out(reg) pointer, options(nostack, readonly));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem));
    }
    pointer
}

#[derive(Clone, Copy)]
pub struct Probe {
    pub name: &'static CStr,
    pub entry: usize,
    pub slot: &'static AtomicUsize,
    /// The trap's index, below [`TRAP_COUNT`]. A trap serves one slot for good, and one probe at a time.
    pub trap: usize,
}

/// The first two arguments of a call that the driver refuses or ignores on a thread with no
/// context. The rest are 0, and another library's hook finds a null address there.
fn harmless_arguments(name: &CStr, scratch: usize) -> [usize; 2] {
    let is = |start: &str| name.to_bytes().starts_with(start.as_bytes());
    let takes_a_number = [
        "cuInit",
        "cuDevicePrimaryCtxRes",
        "cuDevicePrimaryCtxRel",
        "cuCheckpointProcess",
    ];
    if takes_a_number.into_iter().any(is) {
        // No flags, device or process have this number, where 0 is a valid one.
        [usize::MAX, 0]
    } else if is("cuMemAlloc") || is("cuMemHostAlloc") {
        [scratch, 0]
    } else if is("cuIpcOpenMemHandle") {
        // On aarch64 the stub copies the handle from there.
        [0, scratch]
    } else {
        [0, 0]
    }
}

impl Probe {
    fn call(&self) -> i32 {
        #[rustfmt::skip]
        type Function = unsafe extern "C" fn(
            usize, usize, usize, usize, usize, usize, usize, usize,
            usize, usize, usize, usize, usize, usize, usize, usize,
        ) -> i32;
        let mut scratch = [0usize; 8];
        let [a, b] = harmless_arguments(self.name, scratch.as_mut_ptr() as usize);
        // SAFETY: no entry point has more words of arguments, and any pointer is null or scratch.
        unsafe {
            std::mem::transmute::<usize, Function>(self.entry)(
                a, b, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0,
            )
        }
    }

    fn arrives(&self) -> bool {
        let (trap, code) = (
            &TRAPS[self.trap],
            trap_code as *const () as usize + self.trap * TRAP_BYTES,
        );
        let arm = |held: usize| {
            // An earlier probe that is stuck has left the trap there.
            (held != code)
                .then(|| trap.onward.store(held, SeqCst))
                .and(Some(code))
        };
        let Ok(held) = self.slot.fetch_update(SeqCst, SeqCst, arm) else {
            return false;
        };
        trap.prober.store(thread_pointer(), SeqCst);
        self.call();
        // What a profiler has written meanwhile stays.
        let _ = self.slot.compare_exchange(code, held, SeqCst, SeqCst);
        trap.prober.swap(0, SeqCst) == 0
    }
}

/// Says for each probe whether it arrived. Use this only for straight stubs, where none can go astray.
pub fn run_here(probes: Vec<Probe>) -> Vec<bool> {
    probes.iter().map(Probe::arrives).collect()
}

static PREPARE_THREAD: OnceLock<fn()> = OnceLock::new();

/// Has `prepare` run first on each thread whose probes may reach the driver.
pub fn on_probing_thread(prepare: fn()) {
    PREPARE_THREAD.get_or_init(|| prepare);
}

/// As [`run_here`], for probes that pass through unknown code. On a thread of their own they find no
/// context to act on, and if that code waits for a lock of the caller's they fail rather than hang.
pub fn run_apart(probes: Vec<Probe>) -> Vec<bool> {
    type Job = Vec<(Probe, AtomicBool)>;

    // This function uses no thread-local variable, for which it could need the loader's lock.
    extern "C" fn work(job: *mut c_void) -> *mut c_void {
        // SAFETY: the thread was given this reference to own.
        let job = unsafe { Arc::from_raw(job.cast::<Job>()) };
        PREPARE_THREAD.get().inspect(|prepare| prepare());
        for (probe, has_arrived) in job.iter() {
            has_arrived.store(probe.arrives(), Release);
        }
        std::ptr::null_mut()
    }

    let job: Arc<Job> = Arc::new(probes.into_iter().map(|it| (it, false.into())).collect());
    let shared = Arc::into_raw(job.clone());
    // SAFETY: `work` takes its argument as the reference that it is, and with no thread that
    // stays ours.
    unsafe {
        match process::create_thread(work, shared as *mut _) {
            Ok(thread) => join_or_leave(thread),
            Err(_) => drop(Arc::from_raw(shared)),
        }
    }
    job.iter()
        .map(|(_, has_arrived)| has_arrived.load(Acquire))
        .collect()
}

/// Joins `thread`, or detaches it if it is stuck.
///
/// # Safety
/// The thread is joinable.
unsafe fn join_or_leave(thread: libc::pthread_t) {
    let has_ended = |_| {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
        let until = now + std::time::Duration::from_millis(10);
        let until = libc::timespec {
            tv_sec: until.as_secs().cast_signed(),
            tv_nsec: until.subsec_nanos().into(),
        };
        // SAFETY: the caller's promise, which holds until this succeeds.
        unsafe { libc::pthread_timedjoin_np(thread, std::ptr::null_mut(), &until) == 0 }
    };
    if !(0..PATIENCE).any(has_ended) {
        // SAFETY: the thread has not been joined.
        unsafe { libc::pthread_detach(thread) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    static SLOT: AtomicUsize = AtomicUsize::new(0);
    static CALLS: AtomicUsize = AtomicUsize::new(0);

    extern "C" fn driver(argument: i32) -> i32 {
        CALLS.fetch_add(1, SeqCst);
        argument + 1
    }

    extern "C" fn stub(argument: i32) -> i32 {
        // SAFETY: the slot holds `driver` or a trap.
        unsafe {
            std::mem::transmute::<usize, extern "C" fn(i32) -> i32>(SLOT.load(SeqCst))(argument)
        }
    }

    /// Has another thread call while the trap is in the slot.
    extern "C" fn crowded_stub(argument: i32) -> i32 {
        assert_eq!(std::thread::spawn(|| stub(41)).join().unwrap(), 42);
        stub(argument)
    }

    #[test]
    fn only_the_probing_thread_is_trapped_and_only_through_its_slot() {
        SLOT.store(driver as *const () as usize, SeqCst);
        let probe = |entry: extern "C" fn(i32) -> i32| Probe {
            name: c"cuMemFree_v2",
            entry: entry as usize,
            slot: &SLOT,
            trap: TRAP_COUNT - 1,
        };
        for run in [run_here, run_apart] {
            CALLS.store(0, SeqCst);
            assert_eq!(
                (run(vec![probe(stub)]), CALLS.load(SeqCst)),
                (vec![true], 0)
            );
            assert_eq!(run(vec![probe(crowded_stub), probe(driver)]), [true, false]);
            assert_eq!(CALLS.load(SeqCst), 2);
            assert_eq!(SLOT.load(SeqCst), driver as *const () as usize);
        }
    }
}
