//! Limits the memory that blocks can keep from going back by lying in chunks that are too large.
//!
//! The driver's pool takes back every 32 MiB that no block touches, and a chunk goes only as a whole.
//! A chunk's *slack* is the most that would be lost that way, whichever of its blocks lives longest.

use std::cell::Cell;
use std::collections::VecDeque;
use std::time::Duration;

use crate::base::clock::{Time, coarse_time};
use crate::base::config::settings;
use crate::driver::{Device, PAGE, devices};

/// A block that outlives its neighbours keeps this much more in the driver's pool, on average.
pub const GRANULE: usize = 32 << 20;
/// Unless the user sets a limit, the slack may be this part of the device.
const DEVICE_DIVISOR: usize = 512;
/// Sizes keep changing if this many have taken slack, been refused it or met a full device, the
/// last new one within the time below.
const CHANGING_SIZES: usize = 16;
const RECENT: Duration = Duration::from_secs(60);
const REMEMBERED_SIZES: usize = 256;

/// Which chunks a request may be served from.
#[derive(Clone, Copy)]
pub enum Fit<'a> {
    /// Those that keep the slack within its limit. The cell is set if that rules one out.
    Close(&'a Cell<bool>),
    Any,
}

impl Fit<'_> {
    pub fn allows(self, has_room: impl FnOnce() -> bool) -> bool {
        match self {
            Fit::Close(has_refused) if !has_room() => {
                has_refused.set(true);
                false
            }
            _ => true,
        }
    }
}

#[derive(Default)]
pub struct ChunkSlack(usize);

impl ChunkSlack {
    /// What a block of `size` bytes would add. A new chunk too may waste most of a page.
    #[inline]
    pub fn more(&self, size: usize, chunk_size: usize, is_vacant: bool) -> usize {
        let left_over = match chunk_size - size > GRANULE {
            true => chunk_size - size,
            false if is_vacant && size > PAGE => chunk_size % size,
            false => 0,
        };
        left_over.saturating_sub(PAGE + self.0)
    }
}

/// That of all chunks on one device.
#[derive(Debug, Clone, Copy, Default)]
pub struct Slack(usize);

impl Slack {
    pub fn room(&self, device: Device) -> usize {
        let capacity = devices::get(device).map_or(0, |info| info.total_memory);
        let limit = settings().pool_slack.unwrap_or(capacity / DEVICE_DIVISOR);
        limit.saturating_sub(self.0)
    }

    pub fn add(&mut self, chunk: &mut ChunkSlack, more: usize) {
        chunk.0 += more;
        self.0 += more;
    }

    #[inline]
    pub fn vacate(&mut self, chunk: &mut ChunkSlack) {
        self.0 -= std::mem::take(&mut chunk.0);
    }
}

/// Decides whether a request on a full device waits for freed chunks, or takes any fit in them.
///
/// Sizes that recur settle in the chunks that they find. Changing ones fill the device whenever the
/// host is ahead of the GPU, and their slack would have no limit.
pub struct SlackWaits {
    /// Oldest first.
    sizes: VecDeque<usize>,
    last_new_size: Option<Time>,
    last_timeout: Option<Time>,
}

impl SlackWaits {
    pub const fn new() -> SlackWaits {
        SlackWaits {
            sizes: VecDeque::new(),
            last_new_size: None,
            last_timeout: None,
        }
    }

    pub fn note_size(&mut self, size: usize, now: Time) {
        if !self.sizes.contains(&size) {
            if self.sizes.len() == REMEMBERED_SIZES {
                self.sizes.pop_front();
            }
            self.sizes.push_back(size);
            self.last_new_size = Some(now);
        }
    }

    /// This is for the warm path, which needs only to reach the count.
    #[inline]
    pub fn note_slack(&mut self, size: usize) {
        if self.sizes.len() < CHANGING_SIZES && !self.sizes.contains(&size) {
            self.note_size(size, coarse_time());
        }
    }

    /// It notes the size too.
    pub fn allow(&mut self, size: usize, now: Time) -> bool {
        self.note_size(size, now);
        let is_recent = |time: Option<Time>| time.is_some_and(|time| now.is_within(RECENT, time));
        self.sizes.len() >= CHANGING_SIZES
            && is_recent(self.last_new_size)
            && !is_recent(self.last_timeout)
    }

    /// The work may be waiting for the program, so the next requests do not wait for it.
    pub fn note_timeout(&mut self, now: Time) {
        self.last_timeout = Some(now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(seconds: u64) -> Time {
        Time((1000 + seconds) * 1_000_000_000)
    }

    #[test]
    fn requests_wait_only_while_new_sizes_come_and_waits_end_in_time() {
        let mut waits = SlackWaits::new();
        assert!((0..100).all(|step| !waits.allow(step % 15, at(0))));
        assert!(waits.allow(15, at(0)) && waits.allow(3, at(59)));
        assert!(!waits.allow(3, at(61)) && waits.allow(16, at(61)));
        waits.note_timeout(at(62));
        assert!(!waits.allow(17, at(121)) && waits.allow(18, at(123)));
    }

    #[test]
    fn sizes_that_have_changed_already_wait_at_the_first_full_device() {
        let mut waits = SlackWaits::new();
        (0..15).for_each(|size| waits.note_size(size, at(0)));
        assert!(waits.allow(15, at(1)));
    }
}
