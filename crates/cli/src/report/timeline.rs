//! Memory over time in a fixed number of steps, which widen as the trace goes on and keep every peak.

use super::stacks::SiteIndex;

const MAX_STEPS: u64 = 512;

/// The bytes in one place at one time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Level {
    pub in_use: u64,
    /// The bytes in use together with those that a cache keeps.
    pub held: u64,
}

impl Level {
    /// Gives the higher of each of the two figures.
    pub fn max(self, other: Level) -> Level {
        Level {
            in_use: self.in_use.max(other.in_use),
            held: self.held.max(other.held),
        }
    }
}

/// A block whose life is known. The greater of two is the one that did more to raise the level.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Allocation {
    pub is_unfreed: bool,
    /// The block's size times its life.
    pub weight: u128,
    /// The block's life.
    pub nanoseconds: u64,
    pub site: SiteIndex,
}

/// One place's level over time, in at most [`MAX_STEPS`] steps of equal length.
#[derive(Debug, Default)]
pub struct Timeline {
    /// A step lasts two to the power of this many nanoseconds.
    shift: u32,
    /// The highest level during each step.
    pub steps: Vec<Level>,
    /// The greatest of the allocations that were made during each step.
    pub largest: Vec<Option<Allocation>>,
    last: Level,
}

impl Timeline {
    /// Gives the current length of a step.
    pub fn step_nanoseconds(&self) -> u64 {
        1 << self.shift
    }

    /// Records the level from `time` on. `time` must not be earlier than in any call before.
    pub fn set(&mut self, time: u64, level: Level) {
        self.extend_to(time);
        if let Some(step) = self.steps.last_mut() {
            *step = step.max(level);
        }
        self.last = level;
    }

    /// Records, once its life is over, a block that was allocated at `time`.
    pub fn allocated(&mut self, time: u64, allocation: Allocation) {
        if let Some(largest) = self.largest.get_mut((time >> self.shift) as usize) {
            *largest = Some(allocation).max(*largest);
        }
    }

    /// Carries the last level on to `time`, and widens the steps if they do not reach that far. `time`
    /// must not be earlier than in any call before.
    pub fn extend_to(&mut self, time: u64) {
        while time >> self.shift >= MAX_STEPS {
            self.shift += 1;
            let pairs = self.steps.chunks(2);
            self.steps = pairs
                .map(|pair| pair[0].max(pair[pair.len() - 1]))
                .collect();
            let pairs = self.largest.chunks(2);
            self.largest = pairs
                .map(|pair| pair[0].max(pair[pair.len() - 1]))
                .collect();
        }
        self.steps
            .resize((time >> self.shift) as usize + 1, self.last);
        self.largest.resize(self.steps.len(), None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_brief_peak_survives_any_widening() {
        let level = |bytes| Level {
            in_use: bytes,
            held: bytes,
        };
        let mut timeline = Timeline::default();
        timeline.set(1000, level(900));
        timeline.set(1001, level(5));
        timeline.extend_to(u64::MAX);
        assert_eq!(timeline.steps.len(), 512);
        assert_eq!(timeline.steps[0], level(900));
        assert!(timeline.steps[1..].iter().all(|&step| step == level(5)));
    }
}
