//! Limits the memory that blocks can keep from going back by lying in chunks that are too large.
//!
//! The driver's pool takes back every 32 MiB that no block touches, and a chunk goes only as a whole.
//! A chunk's *slack* is the most that would be lost that way, whichever of its blocks lives longest.

use std::cell::Cell;

use crate::base::config::settings;
use crate::driver::{Device, PAGE, devices};
use crate::lifecycle::budget;

/// Blocks share a chunk of up to this size at no greater risk than in the driver's pool.
pub const GRANULE: usize = 32 << 20;
/// Unless the user sets a limit, the slack may always be this part of the device.
const DEVICE_DIVISOR: usize = 512;
/// After this many chunks were made in vain to avoid slack, the program is taken to replace its
/// blocks all the time. The slack may then also be the part below of the memory that it leaves unused.
const NEEDLESS_CHUNKS: u32 = 16;
const UNUSED_DIVISOR: usize = 2;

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
pub struct ChunkSlack {
    bytes: usize,
    /// It was made because free memory would have had too much slack, and has not been vacated yet.
    avoids_slack: bool,
}

impl ChunkSlack {
    pub fn new(avoids_slack: bool) -> ChunkSlack {
        ChunkSlack {
            bytes: 0,
            avoids_slack,
        }
    }

    /// What a block of `size` bytes would add. A new chunk too may waste most of a page.
    #[inline]
    pub fn more(&self, size: usize, chunk_size: usize, is_vacant: bool) -> usize {
        let left_over = match chunk_size > GRANULE {
            true => chunk_size - size,
            false if is_vacant && size > PAGE => chunk_size % size,
            false => 0,
        };
        left_over.saturating_sub(PAGE + self.bytes)
    }
}

/// That of all chunks on one device.
#[derive(Debug, Clone, Copy, Default)]
pub struct Slack {
    bytes: usize,
    /// The chunks that were made to avoid slack and have been vacated, since memory was last short.
    pub needless_chunks: u32,
    /// What the pool of the last miss reserved beyond its peak use. That could be given back.
    surplus: usize,
}

impl Slack {
    pub fn has_room_for(&self, more: usize, device: Device) -> bool {
        let budget = budget::of(device).filter(|_| self.needless_chunks >= NEEDLESS_CHUNKS);
        let earned = budget.map_or(0, |it| (it.free() + self.surplus) / UNUSED_DIVISOR);
        let capacity = devices::get(device).map_or(0, |info| info.total_memory);
        let limit = earned.max(capacity / DEVICE_DIVISOR);
        self.bytes + more <= settings().pool_slack.unwrap_or(limit)
    }

    pub fn add(&mut self, chunk: &mut ChunkSlack, more: usize) {
        chunk.bytes += more;
        self.bytes += more;
    }

    #[inline]
    pub fn vacate(&mut self, chunk: &mut ChunkSlack) {
        let ChunkSlack {
            bytes,
            avoids_slack,
        } = std::mem::take(chunk);
        self.bytes -= bytes;
        self.needless_chunks = self.needless_chunks.saturating_add(avoids_slack.into());
    }

    /// A program that asks for much of what is left at once may next ask for all of it.
    pub fn note_miss(&mut self, size: usize, free: usize, surplus: usize) {
        self.surplus = surplus;
        if size > (free + surplus) / UNUSED_DIVISOR {
            self.needless_chunks = 0;
        }
    }
}
