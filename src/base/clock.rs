//! A clock for the warm paths.

use std::time::Duration;

/// Nanoseconds of monotonic time. One word compares far more cheaply than a `Duration`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Time(pub u64);

impl Time {
    pub const MAX: Time = Time(u64::MAX);

    /// The time from `earlier` to `self`, or zero if `earlier` is in fact later.
    pub fn since(self, earlier: Time) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }

    #[inline(always)]
    pub fn is_within(self, span: Duration, of_earlier: Time) -> bool {
        u128::from(self.0.saturating_sub(of_earlier.0)) < span.as_nanos()
    }

    pub fn back_by(self, span: Duration) -> Time {
        let span = u64::try_from(span.as_nanos()).unwrap_or(u64::MAX);
        Time(self.0.saturating_sub(span))
    }
}

/// Reads a monotonic clock that is a few milliseconds coarse, and several times cheaper than `Instant`.
///
/// rustix's clocks call `dlsym` at their first use, which must never happen under one of our locks.
#[inline(always)]
pub fn coarse_time() -> Time {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the place is valid for writing.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time) };
    Time(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}
