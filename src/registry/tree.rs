//! A radix tree of disjoint address ranges, which readers walk without a lock or a write.
//!
//! Two fixed levels resolve an address to 1 MiB. Below that, a slot is split sixteen ways only where
//! two ranges share it, so depth and size follow the crowding. Nodes and records live in pools that
//! are never freed: a reader that races the writer reads stale words, and the version tells it so.

use std::ops::{ControlFlow, Range};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use once_cell::race::OnceBox;

use super::entry::{ADDRESS_LIMIT, Entry};
use crate::sync::atomic::{AtomicU32, AtomicU64, fence};

const REGION_SHIFT: u32 = 32;
const TOP_SHIFT: u32 = 20;
const FAN_SHIFT: u32 = 4;
const FAN: usize = 1 << FAN_SHIFT;
const CHUNK: usize = 4096;
const CHUNKS: usize = 4096;
/// The most records the tree holds. Each needs fewer than four nodes of its own on average.
pub const CAPACITY: usize = 1 << 22;
/// The most nodes that one insertion adds: a full chain at each end.
const NODES_PER_INSERT: usize = 2 * (TOP_SHIFT / FAN_SHIFT) as usize;

/// 0 is empty, an odd value names a record, and an even value names a node.
type Slot = AtomicU32;
type Region = [Slot; 1 << (REGION_SHIFT - TOP_SHIFT)];

#[derive(Default)]
#[repr(align(64))]
struct Node([Slot; FAN]);

#[derive(Default)]
#[repr(align(16))]
struct Record([AtomicU64; 2]);

struct Pool<T>([OnceBox<[T; CHUNK]>; CHUNKS]);

fn boxed_array<T: Default, const N: usize>() -> Box<[T; N]> {
    let items: Box<[T]> = (0..N).map(|_| T::default()).collect();
    items
        .try_into()
        .unwrap_or_else(|_| unreachable!("collected N items"))
}

impl<T: Default> Pool<T> {
    const fn new() -> Self {
        Pool([const { OnceBox::new() }; CHUNKS])
    }

    #[inline(always)]
    fn get(&self, index: u32) -> Option<&T> {
        let index = index as usize;
        Some(&self.0[index / CHUNK % CHUNKS].get()?[index % CHUNK])
    }

    fn at(&self, index: u32) -> &T {
        let index = index as usize;
        &self.0[index / CHUNK].get_or_init(boxed_array)[index % CHUNK]
    }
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
        self.0 << 1 | 1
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
    nodes: Pool<Node>,
    records: Pool<Record>,
}

impl Tree {
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Tree {
        Tree {
            version: Version(AtomicU64::new(0)),
            regions: [const { OnceBox::new() }; ADDRESS_LIMIT >> REGION_SHIFT],
            nodes: Pool::new(),
            records: Pool::new(),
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
        let mut shift = TOP_SHIFT;
        while slot & 1 == 0 {
            if slot == 0 {
                return None;
            }
            shift = shift.checked_sub(FAN_SHIFT)?;
            slot = self.nodes.get(slot >> 1)?.0[(address >> shift) % FAN].load(Relaxed);
        }
        let entry = self.records.get(slot >> 1)?.load();
        entry
            .range
            .contains(&address)
            .then_some((RecordId(slot >> 1), entry))
    }

    pub fn entry(&self, id: RecordId) -> Entry {
        self.records.at(id.0).load()
    }

    /// Changes anything but the range. That is one word, so readers need no warning.
    pub fn retag(&self, _: &mut Writer, id: RecordId, entry: &Entry) {
        debug_assert_eq!(self.entry(id).range, entry.range);
        self.records.at(id.0).0[0].store(entry.pack()[0], Release);
    }

    /// The range must overlap no record. `None` if the entry cannot be recorded.
    pub fn insert(&self, writer: &mut Writer, entry: &Entry) -> Option<RecordId> {
        let has_room = writer.records.in_use() < CAPACITY
            && writer.nodes.in_use() + NODES_PER_INSERT < CHUNK * CHUNKS;
        if !entry.fits() || !has_room {
            return None;
        }
        let id = RecordId(writer.records.take());
        self.write(|| {
            for (word, value) in self.records.at(id.0).0.iter().zip(entry.pack()) {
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
            let region = self.regions[index >> (REGION_SHIFT - TOP_SHIFT)].get_or_init(boxed_array);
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
        if occupant & 1 == 1 {
            let index = writer.nodes.take();
            let occupied = self.entry(RecordId(occupant >> 1)).range;
            for (child, _) in span.children(self.nodes.at(index), &occupied) {
                child.store(occupant, Relaxed);
            }
            slot.store(index << 1, Relaxed);
        }
        for (child, span) in span.children(self.nodes.at(slot.load(Relaxed) >> 1), range) {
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
        let node = self.nodes.at(index);
        for (child, span) in span.children(node, range) {
            self.erase(writer, child, span, range, id);
        }
        let mut occupants = node
            .0
            .iter()
            .map(|child| child.load(Relaxed))
            .filter(|&v| v != 0);
        let only = occupants.next().unwrap_or(0);
        if only == 0 || (only & 1 == 1 && occupants.all(|other| other == only)) {
            node.0.iter().for_each(|child| child.store(0, Relaxed));
            slot.store(only, Relaxed);
            writer.nodes.free.push(index);
        }
    }

    fn search(&self, slot: &Slot, span: Span, range: &Range<usize>) -> ControlFlow<RecordId> {
        let value = slot.load(Relaxed);
        if value & 1 == 1 {
            let id = RecordId(value >> 1);
            if overlap(&self.entry(id).range, range) {
                return ControlFlow::Break(id);
            }
        } else if value != 0 {
            for (child, span) in span.children(self.nodes.at(value >> 1), range) {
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
