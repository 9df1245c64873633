//! The evidence that a freed block will be asked for again.
//!
//! A program that frees its memory once, or a framework that empties its own cache, should give the memory
//! back as under stock. So a block stays only if, within the idle time, the program has allocated at least
//! half the block's size after freeing as much.

use std::time::Duration;

use crate::base::clock::Time;

#[derive(Debug, Default)]
pub struct Demand {
    /// The largest block of the recent frees, and the time of the last of them.
    freed: usize,
    freed_at: Time,
    /// The largest size that was both freed and asked for again, and the time of that free.
    wanted: usize,
    wanted_at: Time,
}

impl Demand {
    pub const fn new() -> Demand {
        Demand {
            freed: 0,
            freed_at: Time(0),
            wanted: 0,
            wanted_at: Time(0),
        }
    }

    /// Records a free of `size` bytes, and gives its time, which is later than that of any earlier free.
    #[inline(always)]
    pub fn note_free(&mut self, size: usize, now: Time, idle: Duration) -> Time {
        let is_recent = now.is_within(idle, self.freed_at);
        self.freed = size.max(if is_recent { self.freed } else { 0 });
        self.freed_at = now.max(Time(self.freed_at.0 + 1));
        self.freed_at
    }

    /// Records that a cached block of `size` bytes has been reused.
    #[inline(always)]
    pub fn note_hit(&mut self, size: usize) {
        (self.wanted, self.wanted_at) = (self.wanted.max(size), self.freed_at);
    }

    /// Records a request that found no block. After a recent free, such a request counts as demand.
    pub fn note_miss(&mut self, size: usize, now: Time, idle: Duration) {
        if !now.is_within(idle, self.wanted_at) {
            self.wanted = 0;
        }
        if now.is_within(idle, self.freed_at) {
            self.note_hit(size.min(self.freed));
        }
    }

    /// Whether a freed block of `size` bytes is likely to be asked for again.
    #[inline(always)]
    pub fn is_expected(&self, size: usize, now: Time, idle: Duration) -> bool {
        size / 2 <= self.wanted && self.wanted > 0 && now.is_within(idle, self.wanted_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Duration = Duration::from_secs(10);

    fn at(seconds: u64) -> Time {
        Time((1000 + seconds) * 1_000_000_000)
    }

    #[test]
    fn a_request_after_a_free_vouches_for_twice_the_smaller_of_the_two() {
        for (freed, requested) in [(100, 4000), (4000, 100)] {
            let mut demand = Demand::new();
            demand.note_miss(4000, at(0), IDLE);
            demand.note_free(freed, at(1), IDLE);
            assert!(!demand.is_expected(1, at(1), IDLE));
            demand.note_miss(requested, at(2), IDLE);
            assert!(demand.is_expected(200, at(3), IDLE) && !demand.is_expected(202, at(3), IDLE));
        }
    }
}
