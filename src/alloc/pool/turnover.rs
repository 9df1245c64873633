//! Tells which chunks are unlikely to be used again, in a pool whose sizes keep changing.
//!
//! Such a chunk is *transient*. It goes in the background once it is idle, so that the allocation
//! that would have replaced it need not pay for its release.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use crate::base::worker::Next;

/// A pool that has replaced this many chunks since it was last trimmed has sizes that keep changing.
const REPLACED_CHUNKS: usize = 16;

#[derive(Default)]
pub struct Turnover {
    replaced: usize,
    /// The sizes of the chunks that have left such a pool, oldest first, and their sum.
    released: VecDeque<usize>,
    released_bytes: usize,
    /// The limit on that sum, since the pool could not have kept more.
    most_reserved: usize,
}

impl Turnover {
    fn is_changing(&self) -> bool {
        self.replaced >= REPLACED_CHUNKS
    }

    pub fn note_replaced(&mut self, chunks: usize) {
        self.replaced += chunks;
    }

    pub fn note_release(&mut self, size: usize, reserved: usize) {
        if !self.is_changing() {
            return;
        }
        self.most_reserved = self.most_reserved.max(reserved);
        self.released.push_back(size);
        self.released_bytes += size;
        while self.released_bytes > self.most_reserved {
            self.forget(0);
        }
    }

    fn forget(&mut self, at: usize) {
        self.released_bytes -= self.released.remove(at).unwrap_or(0);
    }

    /// The size of a chunk that would have served, had it stayed. Making that one again lets sizes
    /// that vary a little settle on the largest.
    pub fn released_within(&self, sizes: &RangeInclusive<usize>) -> Option<usize> {
        let released = self.released.iter().copied();
        released.filter(|size| sizes.contains(size)).min()
    }

    /// Says whether a new chunk is transient. One whose size has come back is not.
    pub fn note_chunk(&mut self, size: usize) -> bool {
        let known = self.released.iter().rposition(|&other| other == size);
        known.inspect(|&at| self.forget(at)).is_none() && self.is_changing()
    }
}

/// Lets a loop of frees wake the background thread once, and not each time.
pub struct Sweep {
    is_scheduled: bool,
    is_asked: bool,
}

impl Sweep {
    pub const fn new() -> Sweep {
        Sweep {
            is_scheduled: false,
            is_asked: false,
        }
    }

    /// Says whether the thread must be woken.
    #[inline]
    pub fn ask(&mut self) -> bool {
        self.is_asked = true;
        !std::mem::replace(&mut self.is_scheduled, true)
    }

    /// Gives the thread's next look.
    pub fn finish(&mut self, has_released: bool, has_work_left: bool) -> Next {
        let is_active = std::mem::take(&mut self.is_asked) || has_released;
        self.is_scheduled = is_active || has_work_left;
        match (is_active, has_work_left) {
            (true, _) => Next::Soon,
            (false, true) => Next::Poll,
            (false, false) => Next::WhenRequested,
        }
    }
}
