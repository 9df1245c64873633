//! Runs a property with a fixed seed, and a cap on each case's memory and time.

use std::alloc::{GlobalAlloc, Layout, System};
use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestCaseResult, TestRunner};

/// The most heap that one case may add, on all threads together.
const MEMORY_CAP: usize = 2 << 20;
/// Long enough for a loaded machine, and shorter than the IPC timeout that the tests set.
pub const TIME_CAP: Duration = Duration::from_secs(30);

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let before = LIVE.fetch_add(layout.size(), Relaxed);
        PEAK.fetch_max(before + layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

/// The right to the process's heap count, descriptors and environment.
pub struct Fuzzer {
    _alone: MutexGuard<'static, ()>,
}

impl Fuzzer {
    pub fn new() -> Fuzzer {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        Fuzzer {
            _alone: ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner),
        }
    }

    pub fn set_variable(&self, name: &str, value: &str) {
        // SAFETY: no other test is running, and gpumem's threads are idle between tests.
        unsafe { std::env::set_var(name, value) };
    }

    pub fn remove_variable(&self, name: &str) {
        // SAFETY: as above.
        unsafe { std::env::remove_var(name) };
    }

    pub fn run<S: Strategy>(&self, inputs: S, property: impl Fn(S::Value) -> TestCaseResult) {
        let mut config = Config {
            failure_persistence: None,
            ..Config::default()
        };
        if config.rng_seed == RngSeed::Random {
            config.rng_seed = RngSeed::Fixed(1);
        }
        let (started, cases) = mpsc::sync_channel(1);
        std::thread::spawn(move || abort_on_hang(cases));
        let outcome = TestRunner::new(config).run(&inputs, |input| {
            started.send(format!("{input:?}")).unwrap();
            let before = LIVE.load(Relaxed);
            PEAK.store(before, Relaxed);
            property(input)?;
            let added = PEAK.load(Relaxed) - before;
            prop_assert!(added <= MEMORY_CAP, "the case took {added} bytes");
            Ok(())
        });
        outcome.unwrap_or_else(|failure| panic!("{failure}"));
    }
}

fn abort_on_hang(cases: mpsc::Receiver<String>) {
    let mut current = String::new();
    loop {
        match cases.recv_timeout(TIME_CAP) {
            Ok(next) => current = next,
            Err(RecvTimeoutError::Disconnected) => return,
            Err(RecvTimeoutError::Timeout) => {
                // The test harness would hide a line from `eprintln!`.
                let _ = writeln!(std::io::stderr(), "this case hangs: {current}");
                std::process::abort();
            }
        }
    }
}

/// Text made of `pieces` and a few arbitrary characters.
pub fn text_of(pieces: &'static [&'static str]) -> impl Strategy<Value = String> {
    let piece = prop_oneof![
        9 => prop::sample::select(pieces).prop_map(String::from),
        1 => any::<char>().prop_map(String::from),
    ];
    prop::collection::vec(piece, 0..8).prop_map(|pieces| pieces.concat())
}

/// One change to a message.
#[derive(Debug, Clone)]
pub enum Damage {
    Flip {
        at: usize,
        bits: u8,
    },
    /// Overwrites an aligned 32-bit word.
    Word {
        at: usize,
        value: u32,
    },
    Resize(usize),
}

impl Damage {
    /// Up to three, each within `range` or of the length.
    pub fn several(range: std::ops::Range<usize>) -> impl Strategy<Value = Vec<Damage>> {
        let value = prop_oneof![0..10u32, Just(u32::MAX), (0..32).prop_map(|n| 1u32 << n)];
        let one = prop_oneof![
            4 => (range.clone(), 1..=u8::MAX).prop_map(|(at, bits)| Damage::Flip { at, bits }),
            4 => (range, value).prop_map(|(at, value)| Damage::Word { at: at & !3, value }),
            1 => prop_oneof![0..200usize, Just(60_000)].prop_map(Damage::Resize),
        ];
        prop::collection::vec(one, 0..4)
    }

    pub fn apply(all: &[Damage], original: &[u8]) -> Vec<u8> {
        let mut bytes = original.to_vec();
        for damage in all {
            match *damage {
                Damage::Flip { at, bits } if at < bytes.len() => bytes[at] ^= bits,
                Damage::Word { at, value } if at + 4 <= bytes.len() => {
                    bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
                }
                Damage::Resize(length) => bytes.resize(length, 0),
                _ => {}
            }
        }
        bytes
    }
}
