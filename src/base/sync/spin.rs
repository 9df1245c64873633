//! A lock for sections of some tens of nanoseconds on the warm paths.
//!
//! A sleeping mutex needs a second atomic instruction at its unlock, to see whether anybody sleeps,
//! and that is a large part of such a section. Here waiters poll instead, so a store unlocks.

use std::time::Duration;

use super::mutex::Guard;
use super::rank::Rank;

const SPINS: u32 = 64;
/// A waiter sleeps this long after its spins, since the holder may need this very core.
const PAUSE: Duration = Duration::from_micros(20);

pub struct SpinMutex<T>(Rank, spin::mutex::SpinMutex<T>);

pub type SpinGuard<'a, T> = Guard<spin::mutex::SpinMutexGuard<'a, T>>;

impl<T> SpinMutex<T> {
    pub const fn new(rank: Rank, value: T) -> Self {
        SpinMutex(rank, spin::mutex::SpinMutex::new(value))
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<SpinGuard<'_, T>> {
        let (inner, _held) = (self.1.try_lock()?, self.0.hold());
        Some(Guard { inner, _held })
    }

    #[inline(always)]
    #[track_caller]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        drop(self.0.wait());
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    fn wait(&self) -> SpinGuard<'_, T> {
        loop {
            for _ in 0..SPINS {
                if !self.1.is_locked()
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
