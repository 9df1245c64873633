//! A lock for sections of some tens of nanoseconds on the warm paths.
//!
//! A sleeping mutex needs a second atomic instruction at its unlock, to see whether anybody sleeps,
//! and that is a large part of such a section. Here waiters poll instead, so a store unlocks.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::time::Duration;

use super::rank::{Held, Rank};

const SPINS: u32 = 64;
/// A waiter sleeps this long after its spins, since the holder may need this very core.
const PAUSE: Duration = Duration::from_micros(20);

pub struct SpinMutex<T> {
    rank: Rank,
    locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, and there is one guard at a time.
unsafe impl<T: Send> Sync for SpinMutex<T> {}

pub struct SpinGuard<'a, T> {
    locked: &'a AtomicBool,
    value: &'a UnsafeCell<T>,
    _rank: Held,
}

impl<T> SpinMutex<T> {
    pub const fn new(rank: Rank, value: T) -> Self {
        SpinMutex {
            rank,
            locked: AtomicBool::new(false),
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        let SpinMutex {
            rank,
            locked,
            value,
        } = self;
        (!locked.swap(true, Acquire)).then(|| SpinGuard {
            locked,
            value,
            _rank: rank.hold(),
        })
    }

    #[inline(always)]
    #[track_caller]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        drop(self.rank.wait());
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> SpinGuard<'_, T> {
        loop {
            for _ in 0..SPINS {
                if !self.locked.load(Relaxed)
                    && let Some(guard) = self.try_lock()
                {
                    return guard;
                }
                std::hint::spin_loop();
            }
            std::thread::sleep(PAUSE);
        }
    }
}

impl<T> Deref for SpinGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for SpinGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard, and it is borrowed mutably.
        unsafe { &mut *self.value.get() }
    }
}

impl<T> Drop for SpinGuard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.locked.store(false, Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_update_is_lost_and_a_failed_try_does_not_unlock() {
        let count = SpinMutex::new(Rank::Leaf, 0);
        let held = count.lock();
        assert!(count.try_lock().is_none() && count.try_lock().is_none());
        drop(held);
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..20_000).for_each(|_| *count.lock() += 1));
            }
        });
        assert_eq!(*count.lock(), 80_000);
    }
}
