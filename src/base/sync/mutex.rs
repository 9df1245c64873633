//! Ranked locks that sleep. They have no poisoning: one caught panic must not turn every later call
//! into another.

use std::ops::{Deref, DerefMut};
use std::sync::{self, PoisonError, TryLockError};

use super::rank::{Held, Rank};

/// A lock's own guard, and what is given up after it: the lock's rank, or in a model check loom's lock.
pub struct Guard<G, H = Held> {
    // Fields drop in this order.
    pub(super) inner: G,
    pub(super) _held: H,
}

pub type MutexGuard<'a, T> = Guard<sync::MutexGuard<'a, T>>;
pub type ReadGuard<'a, T> = Guard<sync::RwLockReadGuard<'a, T>>;
pub type WriteGuard<'a, T> = Guard<sync::RwLockWriteGuard<'a, T>>;

impl<G> Guard<G> {
    #[inline(always)]
    #[track_caller]
    fn wait(rank: Rank, lock: impl FnOnce() -> sync::LockResult<G>) -> Self {
        let _held = rank.wait();
        let inner = lock().unwrap_or_else(PoisonError::into_inner);
        Guard { inner, _held }
    }

    #[inline(always)]
    fn tried(rank: Rank, attempt: sync::TryLockResult<G>) -> Option<Self> {
        let inner = match attempt {
            Ok(guard) => guard,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        let _held = rank.hold();
        Some(Guard { inner, _held })
    }
}

impl<G: Deref, H> Deref for Guard<G, H> {
    type Target = G::Target;

    #[inline(always)]
    fn deref(&self) -> &G::Target {
        &self.inner
    }
}

impl<G: DerefMut, H> DerefMut for Guard<G, H> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.inner
    }
}

#[derive(Debug)]
pub struct Mutex<T>(Rank, sync::Mutex<T>);

impl<T> Mutex<T> {
    pub const fn new(rank: Rank, value: T) -> Self {
        Mutex(rank, sync::Mutex::new(value))
    }

    #[inline]
    #[track_caller]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        Guard::wait(self.0, || self.1.lock())
    }

    pub fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        Guard::tried(self.0, self.1.try_lock())
    }
}

pub struct RwLock<T>(Rank, sync::RwLock<T>);

impl<T> RwLock<T> {
    pub const fn new(rank: Rank, value: T) -> Self {
        RwLock(rank, sync::RwLock::new(value))
    }

    #[inline]
    #[track_caller]
    pub fn read(&self) -> ReadGuard<'_, T> {
        Guard::wait(self.0, || self.1.read())
    }

    #[track_caller]
    pub fn write(&self) -> WriteGuard<'_, T> {
        Guard::wait(self.0, || self.1.write())
    }

    #[inline]
    pub fn try_read(&self) -> Option<ReadGuard<'_, T>> {
        Guard::tried(self.0, self.1.try_read())
    }

    pub fn try_write(&self) -> Option<WriteGuard<'_, T>> {
        Guard::tried(self.0, self.1.try_write())
    }
}
