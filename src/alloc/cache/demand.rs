//! The evidence that a freed block will be asked for again: a request of its size has followed a
//! free of that size within the idle time. Each such request lets the cache keep one block.

use std::time::Duration;

use crate::base::clock::Time;

#[derive(Debug, Default)]
pub struct Demand {
    /// Frees that the cache did not keep, and the time of the last.
    released: u32,
    released_at: Time,
    /// Requests that followed a free, and the time of the last such free.
    credits: u32,
    reused_from: Time,
}

impl Demand {
    /// A request has come for a block that was freed at `freed_at`.
    #[inline(always)]
    pub fn note_reuse(&mut self, freed_at: Time) {
        self.credits = self.credits.saturating_add(1);
        self.reused_from = self.reused_from.max(freed_at);
    }

    /// Says whether a cache that had kept everything would have served this request.
    pub fn note_miss(&mut self, now: Time, idle: Duration) -> bool {
        let was_wanted = self.released > 0 && now.is_within(idle, self.released_at);
        self.released = if was_wanted { self.released - 1 } else { 0 };
        if was_wanted {
            self.note_reuse(self.released_at);
        }
        was_wanted
    }

    #[inline(always)]
    pub fn is_expected(&self, now: Time, idle: Duration) -> bool {
        self.credits > 0 && now.is_within(idle, self.reused_from)
    }

    #[inline(always)]
    pub fn note_keep(&mut self) {
        self.credits = self.credits.saturating_sub(1);
    }

    pub fn note_release(&mut self, now: Time, idle: Duration) {
        self.credits = if self.is_expected(now, idle) {
            self.credits - 1
        } else {
            0
        };
        self.released = self.released.saturating_add(1);
        self.released_at = now;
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
    fn each_request_that_follows_a_free_lets_one_block_stay() {
        let mut demand = Demand::default();
        assert!(!demand.note_miss(at(0), IDLE) && !demand.is_expected(at(0), IDLE));
        demand.note_release(at(1), IDLE);
        assert!(demand.note_miss(at(2), IDLE) && !demand.note_miss(at(2), IDLE));
        assert!(demand.is_expected(at(3), IDLE));
        demand.note_keep();
        assert!(!demand.is_expected(at(3), IDLE));
    }

    #[test]
    fn evidence_older_than_the_idle_time_counts_for_nothing() {
        let mut demand = Demand::default();
        demand.note_release(at(0), IDLE);
        assert!(!demand.note_miss(at(10), IDLE));
        demand.note_reuse(at(10));
        assert!(!demand.is_expected(at(20), IDLE));
    }
}
