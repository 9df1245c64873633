//! Tells memory that keeps growing from memory that was allocated once and kept.
//!
//! Progress is counted in calls and not in time, because starting up takes most of a short run.
//! `docs/reference/report.md` states the rule.

/// Growth needs new highs in this many different slices of the calls since the first.
const MIN_SLICES: u32 = 4;
/// These slices must lie in this many of the four quarters.
const MIN_QUARTERS: u32 = 3;
/// Growth has stopped after this long with no new high, if that is also several times as long as it
/// lasted. Copies and the host's work leave no record, so only time tells of them.
const QUIET_NANOSECONDS: u64 = 60_000_000_000;
/// Allocations with no free or launch between them are more likely a program setting up.
const QUIET_NANOSECONDS_AFTER_BURST: u64 = 1_000_000_000;
const QUIET_FACTOR: u64 = 4;
/// What a program frees as it cleans up was growth only if it had come to this many blocks.
const MIN_BLOCKS_IF_FREED: u64 = 16;

#[derive(Debug, Clone, Copy, Default)]
pub struct Moment {
    time: u64,
    /// Allocations, frees and launches so far.
    calls: u64,
    /// Frees and launches so far.
    work: u64,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Trend {
    /// What the holder had grown to, or 0 if it was not growing.
    pub grown: u64,
    /// The holder rose to the end, but began so late, or was stopped so soon, that this may be no leak.
    pub is_undecided: bool,
}

/// How far the program has come.
#[derive(Default)]
pub struct Progress {
    now: Moment,
    pub launches: u64,
    /// The frees with which a program cleans up come after this.
    end: Moment,
    is_out_of_memory: bool,
    /// Other jobs held most of the device when it ran out, so this one may have been only setting up.
    was_crowded_out: bool,
}

impl Progress {
    fn add_work(&mut self, count: u64) {
        self.now.calls = self.now.calls.saturating_add(count);
        self.now.work = self.now.work.saturating_add(count);
    }

    pub fn allocated(&mut self, time: u64) -> Moment {
        self.now.time = time;
        self.now.calls = self.now.calls.saturating_add(1);
        (self.end, self.is_out_of_memory) = (self.now, false);
        self.now
    }

    pub fn freed(&mut self) {
        self.add_work(1);
    }

    pub fn launched(&mut self, total: u64) {
        if total > self.launches {
            self.add_work(total - self.launches);
            self.launches = total;
            (self.end, self.is_out_of_memory) = (self.now, false);
        }
    }

    /// Gives the moment of a reading, which does not move the run's end on.
    pub fn at(&self, time: u64) -> Moment {
        Moment { time, ..self.end }
    }

    pub fn end(&self) -> Moment {
        self.end
    }

    pub fn ran_out_of_memory(&mut self, time: u64, was_crowded_out: bool) {
        (self.end.time, self.is_out_of_memory) = (time, true);
        self.was_crowded_out = was_crowded_out;
    }

    pub fn finish(&mut self, time: u64) {
        if !self.is_out_of_memory {
            self.end.time = time;
        }
    }
}

/// The moments at which one holder reached a new high.
#[derive(Default)]
pub struct Highs {
    highest: u64,
    first: Moment,
    last: Moment,
    /// One bit for each slice, of two to the power of `shift` calls, that had a new high.
    slices: u64,
    shift: u32,
    before_frees: Snapshot,
}

/// What a holder had at the last allocation or launch that came before a free of its own.
#[derive(Default)]
struct Snapshot {
    calls: u64,
    bytes: u64,
    blocks: u64,
}

impl Highs {
    fn set_slices(&self) -> impl Iterator<Item = u64> {
        (0..64).filter(|slice| self.slices >> slice & 1 == 1)
    }

    pub fn note(&mut self, bytes: u64, now: Moment) {
        if bytes <= self.highest {
            return;
        }
        if self.highest == 0 {
            self.first = now;
        }
        (self.highest, self.last) = (bytes, now);
        let since_first = now.calls - self.first.calls;
        while since_first >> self.shift >= 64 {
            self.slices = self
                .set_slices()
                .fold(0, |wider, slice| wider | 1 << (slice / 2));
            self.shift += 1;
        }
        self.slices |= 1 << (since_first >> self.shift);
    }

    /// The holder has these, and is about to free one.
    pub fn note_free(&mut self, bytes: u64, blocks: u64, Moment { calls, .. }: Moment) {
        if self.before_frees.calls != calls {
            self.before_frees = Snapshot {
                calls,
                bytes,
                blocks,
            };
        }
    }

    /// The holder ends with `bytes`.
    pub fn trend(&self, bytes: u64, progress: &Progress) -> Trend {
        let (first, end, risen) = (self.first, progress.end, self.risen_bytes(bytes, progress));
        let is_in_last_quarter = |first: u64, end: u64| end - first < end / 4;
        // A library may make hundreds of allocations as it starts, so the holder must be late in the
        // frees and launches too.
        let is_late = !progress.is_out_of_memory
            && is_in_last_quarter(first.calls, end.calls)
            && is_in_last_quarter(first.work, end.work);
        let is_unsure = is_late || progress.is_out_of_memory && progress.was_crowded_out;
        Trend {
            grown: if is_unsure { 0 } else { risen },
            is_undecided: is_unsure && risen > 0,
        }
    }

    /// Gives what the holder grew to, or 0 if its highs do not look like growth.
    fn risen_bytes(&self, bytes: u64, progress: &Progress) -> u64 {
        let (first, last, end) = (self.first, self.last, progress.end);
        if !self.is_spread_until(end) || self.has_stopped_by(end) {
            return 0;
        }
        if progress.is_out_of_memory {
            return self.highest;
        }
        let was_set_up = last.work - first.work < (end.work - first.work).div_ceil(4);
        let before = &self.before_frees;
        let was_cleaned_up =
            !self.is_burst() && before.calls == end.calls && before.blocks >= MIN_BLOCKS_IF_FREED;
        let bytes = if was_cleaned_up { before.bytes } else { bytes };
        let was_freed = bytes <= self.highest / 2;
        if was_set_up || was_freed { 0 } else { bytes }
    }

    /// Whether there are enough highs, in enough quarters of the calls from the first high to `end`.
    fn is_spread_until(&self, end: Moment) -> bool {
        let window = u128::from(end.calls - self.first.calls) + 1;
        let mut quarters = 0u8;
        for slice in self.set_slices() {
            quarters |= 1 << (u128::from(slice << self.shift) * 4 / window);
        }
        self.slices.count_ones() >= MIN_SLICES && quarters.count_ones() >= MIN_QUARTERS
    }

    /// Whether the holder has been without a new high for so long that it no longer counts as growing.
    fn has_stopped_by(&self, end: Moment) -> bool {
        let quiet = end.time.saturating_sub(self.last.time);
        let enough = match self.is_burst() {
            true => QUIET_NANOSECONDS_AFTER_BURST,
            false => QUIET_NANOSECONDS,
        };
        quiet >= enough && quiet / QUIET_FACTOR > self.last.time - self.first.time
    }

    /// Whether all the highs came with no free or launch between them.
    fn is_burst(&self) -> bool {
        self.first.work == self.last.work
    }
}
