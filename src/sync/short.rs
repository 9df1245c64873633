//! A lock for sections of some tens of nanoseconds on the warm paths.
//!
//! A sleeping mutex needs a second atomic instruction at its unlock, to see whether anybody sleeps,
//! and that is a large part of such a section. Here waiters poll instead, so a store unlocks.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::time::Duration;

const SPINS: u32 = 64;
/// After the spins, since the holder may need this very core.
const PAUSE: Duration = Duration::from_micros(20);

#[derive(Default)]
pub struct ShortMutex<T> {
    locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through a guard, and there is one guard at a time.
unsafe impl<T: Send> Sync for ShortMutex<T> {}

pub struct ShortGuard<'a, T> {
    locked: &'a AtomicBool,
    value: &'a UnsafeCell<T>,
}

impl<T> ShortMutex<T> {
    pub const fn new(value: T) -> Self {
        ShortMutex {
            locked: AtomicBool::new(false),
            value: UnsafeCell::new(value),
        }
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<ShortGuard<'_, T>> {
        let ShortMutex { locked, value } = self;
        (!locked.swap(true, Acquire)).then(|| ShortGuard { locked, value })
    }

    #[inline(always)]
    pub fn lock(&self) -> ShortGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> ShortGuard<'_, T> {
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

impl<T> Deref for ShortGuard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for ShortGuard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard, and it is borrowed mutably.
        unsafe { &mut *self.value.get() }
    }
}

impl<T> Drop for ShortGuard<'_, T> {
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
        let count = ShortMutex::new(0);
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
