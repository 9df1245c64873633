//! Tells memory that keeps growing from memory that was allocated once and kept.
//!
//! Progress is counted in calls and not in time, because starting up takes most of a short run.
//! `docs/reference/report.md` states the rule.

/// Growth needs new highs in this many different slices of the calls since the holder's first high.
const MIN_SLICES: u32 = 4;
/// The slices with a high must lie in this many of the four quarters of those calls.
const MIN_QUARTERS: u32 = 3;
/// Growth has stopped after this long with no new high, if that is also [`QUIET_FACTOR`] times as long
/// as the growth lasted. Copies and the host's work leave no record, so only time shows that they went
/// on.
const QUIET_NANOSECONDS: u64 = 60_000_000_000;
/// The shorter time for allocations with no free or launch between them, which are likely to be a
/// set-up.
const QUIET_NANOSECONDS_AFTER_BURST: u64 = 1_000_000_000;
const QUIET_FACTOR: u64 = 4;
/// Memory that a program frees as it cleans up counts as growth only if it had reached this many
/// blocks.
const MIN_BLOCKS_IF_FREED: u64 = 16;
/// A line's new high counts only if it passes the last one that counted by that one divided by this. Sizes
/// that vary at random set small records all through a run.
const RISE_DIVISOR: u64 = 16;

/// A point in the run, by three measures that never fall.
#[derive(Debug, Clone, Copy, Default)]
pub struct Moment {
    time: u64,
    /// Allocations, frees and launches so far.
    calls: u64,
    /// Frees and launches so far.
    work: u64,
}

/// The judgement on one holder's highs.
#[derive(Debug, Clone, Copy, Default)]
pub struct Trend {
    /// What the holder had grown to, or 0 if it was not growing.
    pub grown: u64,
    /// Whether the holder rose to the end, but began so late, or was stopped so soon, that it may be no
    /// leak.
    pub is_undecided: bool,
}

/// How far the program has come.
#[derive(Clone, Default)]
pub struct Progress {
    now: Moment,
    /// The kernels and graphs launched so far.
    pub launches: u64,
    /// The last allocation or launch. The frees with which a program cleans up come after this moment.
    end: Moment,
    /// Whether a request has failed, and no allocation or launch has followed.
    is_out_of_memory: bool,
    /// Whether other jobs held most of the device at that failure, so that this job may have been only
    /// setting up.
    was_crowded_out: bool,
}

impl Progress {
    fn add_work(&mut self, count: u64) {
        self.now.calls = self.now.calls.saturating_add(count);
        self.now.work = self.now.work.saturating_add(count);
    }

    /// Counts an allocation, and gives its moment.
    pub fn allocated(&mut self, time: u64) -> Moment {
        self.now.time = time;
        self.now.calls = self.now.calls.saturating_add(1);
        (self.end, self.is_out_of_memory) = (self.now, false);
        self.now
    }

    /// Counts a free.
    pub fn freed(&mut self) {
        self.add_work(1);
    }

    /// Records that the process has launched `total` kernels and graphs so far.
    pub fn launched(&mut self, total: u64) {
        if total > self.launches {
            self.add_work(total - self.launches);
            self.launches = total;
            (self.end, self.is_out_of_memory) = (self.now, false);
        }
    }

    /// Gives the moment of a reading at `time`. A reading does not count as progress.
    pub fn at(&self, time: u64) -> Moment {
        Moment { time, ..self.end }
    }

    /// Gives the moment of the last allocation or launch.
    pub fn end(&self) -> Moment {
        self.end
    }

    /// Records a failed request. Unless an allocation or a launch follows, the run ends at `time`.
    pub fn ran_out_of_memory(&mut self, time: u64, was_crowded_out: bool) {
        (self.end.time, self.is_out_of_memory) = (time, true);
        self.was_crowded_out = was_crowded_out;
    }

    /// Ends the run at `time`, unless it has ended by running out of memory.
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
    /// The last high that was counted in `slices`.
    counted: u64,
    first: Moment,
    last: Moment,
    /// One bit for each slice, of two to the power of `shift` calls, that had a new high.
    slices: u64,
    shift: u32,
    before_frees: Snapshot,
}

/// What a holder had before its first free since the last allocation or launch.
#[derive(Default)]
struct Snapshot {
    /// The number of calls up to that allocation or launch.
    calls: u64,
    bytes: u64,
    blocks: u64,
}

impl Highs {
    fn set_slices(&self) -> impl Iterator<Item = u64> {
        (0..64).filter(|slice| self.slices >> slice & 1 == 1)
    }

    /// Records that the holder has `bytes` at the moment `now`, which counts only if that is a new
    /// high.
    pub fn note(&mut self, bytes: u64, now: Moment) {
        self.note_beyond(self.counted, bytes, now);
    }

    /// As [`Self::note`], but a slight rise does not count towards growth.
    pub fn note_unless_slight(&mut self, bytes: u64, now: Moment) {
        self.note_beyond(self.counted + self.counted / RISE_DIVISOR, bytes, now);
    }

    fn note_beyond(&mut self, least: u64, bytes: u64, now: Moment) {
        if bytes <= self.highest {
            return;
        }
        if self.highest == 0 {
            self.first = now;
        }
        (self.highest, self.last) = (bytes, now);
        if bytes <= least {
            return;
        }
        self.counted = bytes;
        let since_first = now.calls - self.first.calls;
        while since_first >> self.shift >= 64 {
            self.slices = self
                .set_slices()
                .fold(0, |wider, slice| wider | 1 << (slice / 2));
            self.shift += 1;
        }
        self.slices |= 1 << (since_first >> self.shift);
    }

    /// Records the `bytes` and `blocks` that the holder has just before it frees one. The moment is
    /// that of the last allocation or launch, and only the first free after it is recorded.
    pub fn note_free(&mut self, bytes: u64, blocks: u64, Moment { calls, .. }: Moment) {
        if self.before_frees.calls != calls {
            self.before_frees = Snapshot {
                calls,
                bytes,
                blocks,
            };
        }
    }

    /// Judges whether the holder was growing, given that it has `bytes` at the end of the run.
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
