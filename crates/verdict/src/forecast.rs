//! Predicts what `--cache` would save, by playing the calls of a run without it through the cache's
//! policy.
//!
//! The model follows the policy in `docs/reference/caches.md` by sizes alone. It has no clock, so it
//! never releases a block for being idle, and it applies the cache's cap only to single blocks.

use std::collections::BTreeMap;

/// A warm allocation and its free take about this long together.
const PAIR_NANOSECONDS: u64 = 1_000;
/// The cache may always hold this much beyond the program's peak.
const LEAST_ROOM: u64 = 32 << 20;
/// The forecast keeps no more blocks once it has this many different sizes.
const MAX_SIZES: usize = 1 << 16;

/// The blocks of one size that the cache would hold.
#[derive(Default)]
struct Kept {
    blocks: u64,
    /// The time that the program's frees of these blocks took.
    free_time: u64,
}

/// The forecast for one kind of memory on one device.
#[derive(Default)]
pub struct Forecast {
    kept: BTreeMap<u64, Kept>,
    /// The bytes that the cache would hold now.
    pub kept_bytes: u64,
    largest_freed: u64,
    /// The largest size that the program has allocated after freeing a block at least as large.
    largest_reused: u64,
    /// The allocations that the cache would have served.
    pub hits: u64,
    /// The total size of those allocations.
    pub hit_bytes: u64,
    /// The time that those hits would have saved.
    pub saved_ns: u64,
}

impl Forecast {
    /// Plays an allocation that took `nanoseconds`. It is a hit if a block of up to twice its size is
    /// kept.
    pub fn allocate(&mut self, size: u64, nanoseconds: u64) {
        self.largest_reused = self.largest_reused.max(size.min(self.largest_freed));
        let closest = self.kept.range(size..=size.saturating_mul(2)).next();
        let Some((&found, _)) = closest else {
            return;
        };
        let pair = nanoseconds.saturating_add(self.remove(found));
        self.hits += 1;
        self.hit_bytes = self.hit_bytes.saturating_add(size);
        self.saved_ns = self
            .saved_ns
            .saturating_add(pair.saturating_sub(PAIR_NANOSECONDS));
    }

    /// Plays a free that took `nanoseconds`, and keeps the block if the program is likely to ask for it
    /// again. `live` is what the program has in use after the free, and `peak` is its most so far.
    pub fn free(&mut self, size: u64, nanoseconds: u64, live: u64, peak: u64) {
        self.largest_freed = self.largest_freed.max(size);
        if size / 2 > self.largest_reused || self.kept.len() >= MAX_SIZES {
            return;
        }
        self.make_room(live.saturating_add(size), peak);
        let kept = self.kept.entry(size).or_default();
        kept.blocks += 1;
        kept.free_time = kept.free_time.saturating_add(nanoseconds);
        self.kept_bytes = self.kept_bytes.saturating_add(size);
    }

    /// Releases the largest blocks until the rest and `live` bytes exceed `peak` by at most a quarter,
    /// or by [`LEAST_ROOM`] if that is more.
    pub fn make_room(&mut self, live: u64, peak: u64) {
        let room = peak
            .saturating_add((peak / 4).max(LEAST_ROOM))
            .saturating_sub(live);
        while self.kept_bytes > room
            && let Some((&largest, _)) = self.kept.last_key_value()
        {
            self.remove(largest);
        }
    }

    /// Releases every kept block.
    pub fn empty(&mut self) {
        self.kept.clear();
        self.kept_bytes = 0;
    }

    /// Removes one block of a size that is kept, and gives the time of its free.
    fn remove(&mut self, size: u64) -> u64 {
        let kept = self.kept.entry(size).or_default();
        let free_time = kept.free_time / kept.blocks;
        kept.free_time -= free_time;
        kept.blocks -= 1;
        if kept.blocks == 0 {
            self.kept.remove(&size);
        }
        self.kept_bytes = self.kept_bytes.saturating_sub(size);
        free_time
    }
}
