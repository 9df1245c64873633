//! Where the tree keeps its nodes and records. Nothing here is ever freed, so a reader that races
//! the writer reads stale words at worst.

use std::ops::Range;
use std::sync::atomic::Ordering::{Relaxed, Release};

use rustix::mm::{self, MapFlags, ProtFlags};

use super::entry::{Entry, State};
use crate::base::sync::atomic::{AtomicU32, AtomicU64};

/// The most records, and the most nodes, that the tree holds.
pub const CAPACITY: usize = 1 << 20;
pub const FAN_SHIFT: u32 = 4;
pub const FAN: usize = 1 << FAN_SHIFT;

/// A summary has this many bits for a range's length, and as many of its start.
const SHORT_BITS: u32 = 24;
const SHORT_MASK: usize = (1 << SHORT_BITS) - 1;
/// The length in the summary of any range that is this long or longer.
const LONG: usize = 1 << (SHORT_BITS - 1);
/// How far from a record's range an address may lie when [`Pools::entry_at`] is asked.
#[allow(dead_code, reason = "Rust 1.88 misses its use in an assertion")]
pub const REACH: usize = 1 << (SHORT_BITS - 2);

/// An odd value names a node, and an even one a record. Record 0 has an empty range for ever, so a
/// slot of 0 is empty with no test of its own.
pub type Slot = AtomicU32;

#[inline(always)]
pub fn is_node(slot: u32) -> bool {
    slot & 1 == 1
}

#[repr(align(64))]
pub struct Node(pub [Slot; FAN]);

/// Names a record while it is in the tree.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RecordId(pub u32);

impl RecordId {
    #[inline(always)]
    pub fn in_slot(slot: u32) -> RecordId {
        RecordId(slot >> 1)
    }

    #[inline(always)]
    pub fn as_slot(self) -> u32 {
        self.0 << 1
    }

    /// Names the record that has `key` in the writer's slab. Record 0 is never given out.
    #[inline(always)]
    pub fn of_key(key: usize) -> RecordId {
        RecordId(key as u32 + 1)
    }

    #[inline(always)]
    pub fn key(self) -> usize {
        (self.0 as usize).wrapping_sub(1)
    }

    #[inline(always)]
    fn index(self) -> usize {
        self.0 as usize % CAPACITY
    }
}

/// The nodes and records, in flat arrays so that a step of a walk is one load. Only used pages take memory.
pub struct Pools {
    nodes: [Node; CAPACITY],
    /// A record's tag, its length and the low bits of its start. Only small buffers can be many,
    /// and this is all that a query of one reads, so that far more of them fit the core's cache.
    summaries: [AtomicU64; CAPACITY],
    ranges: [[AtomicU64; 2]; CAPACITY],
}

impl Pools {
    pub fn map() -> Option<&'static Pools> {
        let (access, flags) = (
            ProtFlags::READ | ProtFlags::WRITE,
            MapFlags::PRIVATE | MapFlags::NORESERVE,
        );
        // SAFETY: a new mapping is aligned and zero, which is valid for atomics; the advice changes
        // no content.
        unsafe {
            let base =
                mm::mmap_anonymous(std::ptr::null_mut(), size_of::<Pools>(), access, flags).ok()?;
            // A huge page for each pool would be most of gpumem's memory in a typical process.
            let _ = mm::madvise(base, size_of::<Pools>(), mm::Advice::LinuxNoHugepage);
            base.cast::<Pools>().as_ref()
        }
    }

    #[inline(always)]
    pub fn node(&self, slot: u32) -> &Node {
        &self.nodes[(slot >> 1) as usize % CAPACITY]
    }

    #[inline(always)]
    pub fn range(&self, id: RecordId) -> Range<usize> {
        let [start, end] = &self.ranges[id.index()];
        start.load(Relaxed) as usize..end.load(Relaxed) as usize
    }

    pub fn set_range(&self, id: RecordId, range: &Range<usize>) {
        let [start, end] = &self.ranges[id.index()];
        start.store(range.start as u64, Relaxed);
        end.store(range.end as u64, Relaxed);
    }

    /// Publishes the record's entry. Only one word changes, so the tree's version need not.
    #[inline(always)]
    pub fn show(&self, id: RecordId, entry: &Entry) {
        let (start, length) = (entry.range.start & SHORT_MASK, entry.range.len().min(LONG));
        let place = (length << SHORT_BITS | start) as u64;
        self.summaries[id.index()].store(place << u16::BITS | u64::from(entry.tag()), Release);
    }

    /// Changes the state of a record, which must be shown.
    #[inline(always)]
    pub fn set_state(&self, id: RecordId, state: State) {
        let summary = &self.summaries[id.index()];
        let others = summary.load(Relaxed) & !u64::from(State::MASK);
        summary.store(others | u64::from(state.bits()), Release);
    }

    /// Makes readers find nothing in the record until it is shown again.
    #[inline(always)]
    pub fn hide(&self, id: RecordId) {
        self.summaries[id.index()].store(0, Release);
    }

    /// The record's entry if it holds `address`, which lies within [`REACH`] of its range.
    #[inline(always)]
    pub fn entry_at(&self, id: RecordId, address: usize) -> Option<Entry> {
        let summary = self.summaries[id.index()].load(Relaxed);
        let place = (summary >> u16::BITS) as usize;
        let (start, length) = match place >> SHORT_BITS {
            LONG => {
                let range = self.range(id);
                (range.start, range.end.wrapping_sub(range.start))
            }
            length => {
                let offset = address.wrapping_sub(place) & SHORT_MASK;
                (address.wrapping_sub(offset), length)
            }
        };
        (address.wrapping_sub(start) < length)
            .then(|| Entry::from_tag(start..start.wrapping_add(length), summary as u16))
    }
}
