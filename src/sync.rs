//! Locks, atomics and maps. In a model check, loom schedules the locks and atomics named here.

#[cfg(all(test, loom))]
pub mod model;
#[cfg(not(all(test, loom)))]
mod mutex;
mod prefetch;
#[cfg(not(all(test, loom)))]
mod short;

#[cfg(not(all(test, loom)))]
pub use {
    mutex::Mutex,
    short::{ShortGuard, ShortMutex},
    std::sync::{MutexGuard, atomic},
};

#[cfg(all(test, loom))]
pub use model::{Mutex, Mutex as ShortMutex, MutexGuard, MutexGuard as ShortGuard, atomic};

pub use prefetch::{Trail, address_of, prefetch};

use std::sync::TryLockError;

/// The guard of a `try_` call on any standard lock.
pub fn unless_busy<G>(attempt: Result<G, TryLockError<G>>) -> Option<G> {
    match attempt {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// A hash map that can be built in a `static`, with a hash that suits addresses and ids.
pub type Map<K, V> = std::collections::HashMap<K, V, rustc_hash::FxBuildHasher>;

pub const fn new_map<K, V>() -> Map<K, V> {
    Map::with_hasher(rustc_hash::FxBuildHasher)
}

/// Keeps only a success, so that a passing fault does not last for the life of the process.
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

/// Has its cache lines to itself, so that a thread that writes it slows no reader of a neighbour.
/// Cores fetch lines in pairs.
#[repr(align(128))]
pub struct Apart<T>(pub T);

impl<T> std::ops::Deref for Apart<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}
