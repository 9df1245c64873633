//! A radix tree of disjoint address ranges, which readers walk without a lock or a write.
//!
//! Two fixed levels resolve an address to 1 MiB. Below that, a slot is split sixteen ways only where
//! two ranges share it, so depth and size follow the crowding. Nodes and records live in pools that
//! are never freed: a reader that races the writer reads stale words, and the version tells it so.

use std::ops::{ControlFlow, Range};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use once_cell::race::{OnceBox, OnceRef};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::entry::{ADDRESS_LIMIT, Entry};
use crate::sync::atomic::{AtomicU32, AtomicU64, fence};

const REGION_SHIFT: u32 = 32;
const TOP_SHIFT: u32 = 20;
const FAN_SHIFT: u32 = 4;
const FAN: usize = 1 << FAN_SHIFT;
/// The most records, and the most nodes, that the tree holds.
pub const CAPACITY: usize = 1 << 20;
/// The most nodes that one insertion adds: a full chain at each end.
const NODES_PER_INSERT: usize = 2 * (TOP_SHIFT / FAN_SHIFT) as usize;

/// An odd value names a node, and an even one a record. Record 0 has an empty range for ever, so a
/// slot of 0 is empty with no test of its own.
type Slot = AtomicU32;
type Region = [Slot; 1 << (REGION_SHIFT - TOP_SHIFT)];

#[repr(align(64))]
struct Node([Slot; FAN]);

#[repr(align(16))]
struct Record([AtomicU64; 2]);

/// Flat, so that each step of a walk is one load. Only the pages in use take memory.
struct Pools {
    nodes: [Node; CAPACITY],
    records: [Record; CAPACITY],
}

impl Pools {
    /// Never unmapped.
    fn map() -> Option<&'static Pools> {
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
    fn node(&self, slot: u32) -> &Node {
        &self.nodes[(slot >> 1) as usize % CAPACITY]
    }

    #[inline(always)]
    fn record(&self, id: RecordId) -> &Record {
        &self.records[id.0 as usize % CAPACITY]
    }
}

fn new_region() -> Box<Region> {
    // Built on the heap: a query may run on a user-level thread with a small stack.
    let slots: Box<[Slot]> = (0..1 << (REGION_SHIFT - TOP_SHIFT))
        .map(|_| Slot::default())
        .collect();
    slots
        .try_into()
        .unwrap_or_else(|_| unreachable!("a region has that many slots"))
}

fn is_node(slot: u32) -> bool {
    slot & 1 == 1
}

/// Hands out the indices of a pool, from 1.
#[derive(Default)]
struct Indices {
    highest: u32,
    free: Vec<u32>,
}

impl Indices {
    const fn new() -> Indices {
        Indices {
            highest: 0,
            free: Vec::new(),
        }
    }

    fn take(&mut self) -> u32 {
        self.free.pop().unwrap_or_else(|| {
            self.highest += 1;
            self.highest
        })
    }

    fn in_use(&self) -> usize {
        self.highest as usize - self.free.len()
    }
}

/// The writer's own state. Holding it mutably is what makes a thread the only writer.
#[derive(Default)]
pub struct Writer {
    nodes: Indices,
    records: Indices,
}

impl Writer {
    pub const fn new() -> Writer {
        Writer {
            nodes: Indices::new(),
            records: Indices::new(),
        }
    }

    pub fn records(&self) -> usize {
        self.records.in_use()
    }

    #[cfg(test)]
    pub fn nodes(&self) -> usize {
        self.nodes.in_use()
    }
}

/// Names a record while it is in the tree.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RecordId(pub u32);

impl RecordId {
    fn as_slot(self) -> u32 {
        self.0 << 1
    }
}

/// The writer was at work during a read.
#[derive(Debug, PartialEq, Eq)]
pub struct Raced;

#[repr(align(64))]
struct Version(AtomicU64);

pub struct Tree {
    /// Odd while the writer is at work.
    version: Version,
    regions: [OnceBox<Region>; ADDRESS_LIMIT >> REGION_SHIFT],
    pools: OnceRef<'static, Pools>,
}

impl Tree {
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Tree {
        Tree {
            version: Version(AtomicU64::new(0)),
            regions: [const { OnceBox::new() }; ADDRESS_LIMIT >> REGION_SHIFT],
            pools: OnceRef::new(),
        }
    }

    /// Changes with every insertion and removal.
    pub fn version(&self) -> u64 {
        self.version.0.load(Acquire)
    }

    #[inline(always)]
    pub fn read(&self, address: usize) -> Result<Option<Entry>, Raced> {
        let before = self.version.0.load(Acquire);
        let found = self.walk(address);
        fence(Acquire);
        if self.version.0.load(Relaxed) != before & !1 {
            return Err(Raced);
        }
        Ok(found.map(|(_, entry)| entry))
    }

    pub fn find(&self, _: &Writer, address: usize) -> Option<(RecordId, Entry)> {
        self.walk(address)
    }

    #[inline(always)]
    fn walk(&self, address: usize) -> Option<(RecordId, Entry)> {
        let region = self.regions.get(address >> REGION_SHIFT)?.get()?;
        let mut slot = region[(address >> TOP_SHIFT) % region.len()].load(Relaxed);
        let pools = self.pools.get()?;
        // A fixed count unrolls, and bounds a walk that the writer has sent in a circle.
        for level in (0..TOP_SHIFT / FAN_SHIFT).rev() {
            if !is_node(slot) {
                break;
            }
            slot = pools.node(slot).0[(address >> (level * FAN_SHIFT)) % FAN].load(Relaxed);
        }
        let id = RecordId(slot >> 1);
        let entry = pools.record(id).load();
        entry.range.contains(&address).then_some((id, entry))
    }

    /// For use once something has been inserted.
    fn pools(&self) -> &Pools {
        self.pools
            .get()
            .expect("the first insertion mapped the pools")
    }

    pub fn entry(&self, id: RecordId) -> Entry {
        self.pools().record(id).load()
    }

    /// Changes anything but the range. That is one word, so readers need no warning.
    pub fn retag(&self, _: &mut Writer, id: RecordId, entry: &Entry) {
        debug_assert_eq!(self.entry(id).range, entry.range);
        self.pools().record(id).0[0].store(entry.pack()[0], Release);
    }

    /// The range must overlap no record. `None` if the entry cannot be recorded.
    pub fn insert(&self, writer: &mut Writer, entry: &Entry) -> Option<RecordId> {
        let has_room = writer.records.in_use() + 1 < CAPACITY
            && writer.nodes.in_use() + NODES_PER_INSERT < CAPACITY;
        if !entry.fits() || !has_room {
            return None;
        }
        self.pools.get_or_try_init(|| Pools::map().ok_or(())).ok()?;
        let id = RecordId(writer.records.take());
        self.write(|| {
            for (word, value) in self.pools().record(id).0.iter().zip(entry.pack()) {
                word.store(value, Relaxed);
            }
            self.for_top_slots(&entry.range, |slot, start| {
                self.place(writer, slot, Span(start, TOP_SHIFT), &entry.range, id);
            });
        });
        Some(id)
    }

    pub fn remove(&self, writer: &mut Writer, id: RecordId) {
        let range = self.entry(id).range;
        self.write(|| {
            self.for_top_slots(&range, |slot, start| {
                self.erase(writer, slot, Span(start, TOP_SHIFT), &range, id);
            });
        });
        writer.records.free.push(id.0);
    }

    /// The lowest record that overlaps `range`.
    pub fn first_in(&self, _: &Writer, range: &Range<usize>) -> Option<RecordId> {
        let range = range.start..range.end.min(ADDRESS_LIMIT);
        let mut start = range.start >> TOP_SHIFT << TOP_SHIFT;
        while start < range.end && !range.is_empty() {
            let Some(region) = self.regions[start >> REGION_SHIFT].get() else {
                start = ((start >> REGION_SHIFT) + 1) << REGION_SHIFT;
                continue;
            };
            let slot = &region[(start >> TOP_SHIFT) % region.len()];
            if slot.load(Relaxed) != 0
                && let ControlFlow::Break(id) = self.search(slot, Span(start, TOP_SHIFT), &range)
            {
                return Some(id);
            }
            start += 1 << TOP_SHIFT;
        }
        None
    }

    /// Marks a change of the world that left the tree as it was.
    pub fn touch(&self, _: &mut Writer) {
        self.write(|| {});
    }

    fn write(&self, change: impl FnOnce()) {
        let version = self.version.0.load(Relaxed) | 1;
        self.version.0.store(version, Relaxed);
        fence(Release);
        change();
        self.version.0.store(version + 1, Release);
    }

    #[inline]
    fn for_top_slots(&self, range: &Range<usize>, mut visit: impl FnMut(&Slot, usize)) {
        for index in range.start >> TOP_SHIFT..=(range.end - 1) >> TOP_SHIFT {
            let region = self.regions[index >> (REGION_SHIFT - TOP_SHIFT)].get_or_init(new_region);
            visit(&region[index % region.len()], index << TOP_SHIFT);
        }
    }

    #[inline]
    fn place(
        &self,
        writer: &mut Writer,
        slot: &Slot,
        span: Span,
        range: &Range<usize>,
        id: RecordId,
    ) {
        match slot.load(Relaxed) {
            0 => slot.store(id.as_slot(), Relaxed),
            _ => self.place_below(writer, slot, span, range, id),
        }
    }

    fn place_below(
        &self,
        writer: &mut Writer,
        slot: &Slot,
        span: Span,
        range: &Range<usize>,
        id: RecordId,
    ) {
        let occupant = slot.load(Relaxed);
        if !is_node(occupant) {
            let node = writer.nodes.take() << 1 | 1;
            let occupied = self.entry(RecordId(occupant >> 1)).range;
            for (child, _) in span.children(self.pools().node(node), &occupied) {
                child.store(occupant, Relaxed);
            }
            slot.store(node, Relaxed);
        }
        for (child, span) in span.children(self.pools().node(slot.load(Relaxed)), range) {
            self.place(writer, child, span, range, id);
        }
    }

    #[inline]
    fn erase(
        &self,
        writer: &mut Writer,
        slot: &Slot,
        span: Span,
        range: &Range<usize>,
        id: RecordId,
    ) {
        match slot.load(Relaxed) {
            value if value == id.as_slot() => slot.store(0, Relaxed),
            _ => self.erase_below(writer, slot, span, range, id),
        }
    }

    fn erase_below(
        &self,
        writer: &mut Writer,
        slot: &Slot,
        span: Span,
        range: &Range<usize>,
        id: RecordId,
    ) {
        let index = slot.load(Relaxed) >> 1;
        let node = self.pools().node(slot.load(Relaxed));
        for (child, span) in span.children(node, range) {
            self.erase(writer, child, span, range, id);
        }
        let mut occupants = node
            .0
            .iter()
            .map(|child| child.load(Relaxed))
            .filter(|&v| v != 0);
        let only = occupants.next().unwrap_or(0);
        if !is_node(only) && occupants.all(|other| other == only) {
            node.0.iter().for_each(|child| child.store(0, Relaxed));
            slot.store(only, Relaxed);
            writer.nodes.free.push(index);
        }
    }

    fn search(&self, slot: &Slot, span: Span, range: &Range<usize>) -> ControlFlow<RecordId> {
        let value = slot.load(Relaxed);
        if !is_node(value) {
            let id = RecordId(value >> 1);
            if value != 0 && overlap(&self.entry(id).range, range) {
                return ControlFlow::Break(id);
            }
        } else {
            for (child, span) in span.children(self.pools().node(value), range) {
                self.search(child, span, range)?;
            }
        }
        ControlFlow::Continue(())
    }
}

impl Record {
    #[inline(always)]
    fn load(&self) -> Entry {
        Entry::unpack([self.0[0].load(Relaxed), self.0[1].load(Relaxed)])
    }
}

/// The addresses of one slot: where they start, and the log of their number.
#[derive(Clone, Copy)]
struct Span(usize, u32);

impl Span {
    /// The children of this slot's node that `range` touches.
    fn children<'a>(
        self,
        node: &'a Node,
        range: &Range<usize>,
    ) -> impl Iterator<Item = (&'a Slot, Span)> + use<'a> {
        let Span(start, shift) = self;
        let shift = shift - FAN_SHIFT;
        let first = range.start.saturating_sub(start) >> shift;
        let last = ((range.end - 1 - start) >> shift).min(FAN - 1);
        (first..last + 1).map(move |index| (&node.0[index], Span(start + (index << shift), shift)))
    }
}

pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}
