//! The record of each exported entry point, and what every call passes: its count and any injected failure.

use gpumem_sim_common::status::*;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// One exported symbol.
pub struct Entry {
    pub name: &'static str,
    /// The CUDA version that introduced the symbol.
    pub since: i32,
    pub stub: *const (),
    pub implementation: *const (),
    /// The slot through which the stub calls.
    pub slot: &'static AtomicPtr<()>,
    /// A profiler's wrapper, which counts the call and then calls `behind_profiler`.
    pub profiler: *const (),
    pub behind_profiler: AtomicPtr<()>,
    pub calls: AtomicU64,
}

// SAFETY: the raw pointers are addresses of functions.
unsafe impl Sync for Entry {}

impl Entry {
    pub fn per_thread_stream(&self) -> bool {
        self.name.ends_with("_ptsz") || self.name.ends_with("_ptds")
    }

    /// The name by which `cuGetProcAddress` knows the entry point.
    pub fn base_name(&self) -> &'static str {
        self.name.split('_').next().unwrap_or(self.name)
    }

    pub fn call<A: Access>(&self, body: impl FnOnce(&mut A) -> Status) -> Code {
        self.calls.fetch_add(1, Relaxed);
        guard(|| {
            self.injected_failure()?;
            body(&mut A::enter(self)?)
        })
    }

    fn injected_failure(&self) -> Status {
        if CALLS_UNTIL_FAILURE.load(Relaxed) == 0 {
            return Ok(());
        }
        let failure = failure();
        let counts = match failure.name {
            Some(name) => name == self.name,
            None => !self.name.starts_with("cuGet"),
        };
        let step = |left: u64| left.checked_sub(1);
        let due = counts && CALLS_UNTIL_FAILURE.fetch_update(Relaxed, Relaxed, step) == Ok(1);
        ensure(!due, failure.code)
    }
}

/// The first parameter of an entry point's body: what must hold for it to run.
pub trait Access: Sized {
    fn enter(entry: &Entry) -> Status<Self>;
}

/// The access of the calls that work before `cuInit`.
pub struct AnyTime;

impl Access for AnyTime {
    fn enter(_: &Entry) -> Status<Self> {
        Ok(Self)
    }
}

pub struct Failure {
    pub name: Option<&'static str>,
    pub code: Code,
}

/// The number of calls until the armed failure, or 0 while none is armed.
pub static CALLS_UNTIL_FAILURE: AtomicU64 = AtomicU64::new(0);

pub fn failure() -> MutexGuard<'static, Failure> {
    static FAILURE: Mutex<Failure> = Mutex::new(Failure {
        name: None,
        code: 0,
    });
    FAILURE.lock().unwrap_or_else(PoisonError::into_inner)
}
