//! Locks, atomics and maps.
//!
//! Every lock has a [`Rank`], and none is poisoned by a panic. [`SpinMutex`] is for the warm paths' short
//! sections, and [`Mutex`] for the rest. In a model check, loom schedules the mutexes and atomics named here,
//! but not [`RwLock`]. Only a debug build checks the ranks.

#[cfg(all(test, loom))]
pub mod model;
#[cfg_attr(all(test, loom), allow(dead_code))]
mod mutex;
mod prefetch;
mod rank;
#[cfg(not(all(test, loom)))]
mod spin;

use std::time::Duration;

#[cfg(not(all(test, loom)))]
pub use {
    mutex::Mutex,
    spin::{SpinGuard, SpinMutex},
    std::sync::atomic,
};

#[cfg(all(test, loom))]
pub use model::{Mutex, Mutex as SpinMutex, MutexGuard as SpinGuard, atomic};

pub use crossbeam_utils::CachePadded;
pub use mutex::{ReadGuard, RwLock, WriteGuard};
pub use prefetch::{PrefetchHints, address_of, prefetch, prefetch_pair};
pub use rank::{Rank, assert_no_lock_is_held};

/// A hash map that can be built in a `static`, with a hash that suits addresses and ids.
pub type Map<K, V> = std::collections::HashMap<K, V, rustc_hash::FxBuildHasher>;

pub const fn new_map<K, V>() -> Map<K, V> {
    Map::with_hasher(rustc_hash::FxBuildHasher)
}

/// Repeats `attempt` until it gives a value, or `patience` has passed.
#[inline]
pub fn retry_for<T>(patience: Duration, attempt: impl Fn() -> Option<T>) -> Option<T> {
    let after_pause = |_| {
        std::thread::sleep(Duration::from_micros(100));
        attempt()
    };
    // The pauses are counted, so that a stopped process does not use its patience up.
    attempt().or_else(|| (0..patience.as_micros() / 100).find_map(after_pause))
}

/// Repeats `attempt` for about 50 ms, for a lock whose holder could be waiting for this thread.
#[inline]
pub fn soon<T>(attempt: impl Fn() -> Option<T>) -> Option<T> {
    retry_for(Duration::from_millis(50), attempt)
}

/// Gives the cell's value, from `make` if need be. No failure is kept, and racing threads may each make one.
#[inline(always)]
pub fn get_or_try_init<T, E>(
    cell: &std::sync::OnceLock<T>,
    make: impl FnOnce() -> Result<T, E>,
) -> Result<&T, E> {
    match cell.get() {
        Some(value) => Ok(value),
        None => rarely(|| make().map(|value| cell.get_or_init(|| value))),
    }
}

#[cold]
#[inline(never)]
fn rarely<T>(work: impl FnOnce() -> T) -> T {
    work()
}
