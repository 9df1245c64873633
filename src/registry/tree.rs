//! A radix tree of disjoint address ranges, which readers walk without a lock or a write.
//!
//! Two fixed levels resolve an address to 2 MiB. Below that, a slot is split sixteen ways only where
//! two ranges share it, so depth and size follow the crowding. A slot names a record only if their
//! addresses overlap. A version number tells a reader that it raced the writer.

use std::cell::Cell;
use std::ops::{ControlFlow, Range, RangeInclusive};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use once_cell::race::{OnceBox, OnceRef};
use slab::Slab;

use super::entry::{ADDRESS_LIMIT, Entry, State};
use super::pools::{CAPACITY, FAN, FAN_SHIFT, Pools, REACH, RecordId, Slot, is_node};
use crate::base::sync::CachePadded;
use crate::base::sync::atomic::{AtomicU64, fence};

const REGION_SHIFT: u32 = 32;
/// A top slot spans the driver's page. The smallest buffers, of 512 bytes, fill one slot three levels down.
const TOP_SHIFT: u32 = 21;
const LEVELS: usize = TOP_SHIFT.div_ceil(FAN_SHIFT) as usize;
/// The most nodes that one insertion adds: a full chain at each end.
const NODES_PER_INSERT: usize = 2 * LEVELS;
const _: () = assert!(1 << TOP_SHIFT <= REACH);

type Region = [Slot; 1 << (REGION_SHIFT - TOP_SHIFT)];

fn new_region() -> Box<Region> {
    // Built on the heap: a query may run on a user-level thread with a small stack.
    let slots: Box<[Slot]> = (0..1 << (REGION_SHIFT - TOP_SHIFT))
        .map(|_| Slot::default())
        .collect();
    slots
        .try_into()
        .unwrap_or_else(|_| unreachable!("a region has that many slots"))
}

/// The writer's own state. Holding it mutably is what makes a thread the only writer.
pub struct TreeWriter {
    /// The indices of the nodes that are in use.
    pub nodes: Slab<()>,
    /// The last lookup, kept until the slots change. An allocation and its free repeat the same address.
    last_walk: Cell<Option<(usize, RecordId)>>,
}

impl TreeWriter {
    pub const fn new() -> TreeWriter {
        TreeWriter {
            nodes: Slab::new(),
            last_walk: Cell::new(None),
        }
    }
}

/// The writer was at work during a read.
#[derive(Debug, PartialEq, Eq)]
pub struct Raced;

pub struct Tree {
    /// The version is odd while the writer is at work.
    version: CachePadded<AtomicU64>,
    regions: [OnceBox<Region>; ADDRESS_LIMIT >> REGION_SHIFT],
    pools: OnceRef<'static, Pools>,
}

impl Tree {
    #[allow(clippy::new_without_default)]
    pub const fn new() -> Tree {
        Tree {
            version: CachePadded::new(AtomicU64::new(0)),
            regions: [const { OnceBox::new() }; ADDRESS_LIMIT >> REGION_SHIFT],
            pools: OnceRef::new(),
        }
    }

    /// Gives a number that changes with every insertion and removal.
    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Acquire)
    }

    #[inline(always)]
    pub fn read(&self, address: usize) -> Result<Option<Entry>, Raced> {
        let before = self.version.load(Acquire);
        let found = self.walk(address);
        let found = found.and_then(|(pools, id)| pools.entry_at(id, address));
        fence(Acquire);
        if self.version.load(Relaxed) != before & !1 {
            return Err(Raced);
        }
        Ok(found)
    }

    #[inline(always)]
    pub fn find(&self, writer: &TreeWriter, address: usize) -> Option<(RecordId, Entry)> {
        let id = self.recall_or_walk(writer, address)?;
        Some((id, self.pools().entry_at(id, address)?))
    }

    /// Gives the record whose range is exactly `range`, hidden or not.
    #[inline(always)]
    pub fn exactly(&self, writer: &TreeWriter, range: &Range<usize>) -> Option<RecordId> {
        let id = self.recall_or_walk(writer, range.start)?;
        (self.range(id) == *range && !range.is_empty()).then_some(id)
    }

    #[inline(always)]
    fn recall_or_walk(&self, writer: &TreeWriter, address: usize) -> Option<RecordId> {
        match writer.last_walk.get() {
            Some((last, id)) if last == address => Some(id),
            _ => self.walk_and_remember(writer, address),
        }
    }

    #[inline(never)]
    fn walk_and_remember(&self, writer: &TreeWriter, address: usize) -> Option<RecordId> {
        let (_, id) = self.walk(address)?;
        writer.last_walk.set(Some((address, id)));
        Some(id)
    }

    /// The only record that could hold `address`.
    #[inline(always)]
    fn walk(&self, address: usize) -> Option<(&Pools, RecordId)> {
        let region = self.regions.get(address >> REGION_SHIFT)?.get()?;
        let mut slot = region[(address >> TOP_SHIFT) % region.len()].load(Relaxed);
        let pools = self.pools.get()?;
        let mut span = Span::top(address);
        // A fixed count unrolls, and bounds a walk that the writer has sent in a circle.
        for _ in 0..LEVELS {
            if !is_node(slot) {
                break;
            }
            let index = span.index_of(address);
            slot = pools.node(slot).0[index].load(Relaxed);
            span = span.child(index);
        }
        Some((pools, RecordId::in_slot(slot)))
    }

    /// Gives the pools, and panics if nothing has been inserted yet.
    #[inline(always)]
    fn pools(&self) -> &Pools {
        self.pools
            .get()
            .expect("the first insertion mapped the pools")
    }

    #[inline(always)]
    pub fn range(&self, id: RecordId) -> Range<usize> {
        self.pools().range(id)
    }

    /// Gives the record's entry, or `None` while the record is hidden.
    pub fn entry(&self, id: RecordId) -> Option<Entry> {
        self.pools().entry_at(id, self.range(id).start)
    }

    /// Changes anything but the range, and shows the record if it was hidden.
    #[inline(always)]
    pub fn retag(&self, _: &mut TreeWriter, id: RecordId, entry: &Entry) {
        debug_assert_eq!(self.range(id), entry.range);
        self.pools().show(id, entry);
    }

    #[inline(always)]
    pub fn set_state(&self, _: &mut TreeWriter, id: RecordId, state: State) {
        self.pools().set_state(id, state);
    }

    /// Removes the record for readers and for [`Self::find`], but lets it keep its slots.
    #[inline(always)]
    pub fn hide(&self, _: &mut TreeWriter, id: RecordId) {
        self.write(|| self.pools().hide(id));
    }

    /// Adds `entry` under an unused `id`. Its range must overlap no record. Gives `None` if it cannot be recorded.
    pub fn insert(&self, writer: &mut TreeWriter, id: RecordId, entry: &Entry) -> Option<RecordId> {
        let has_room =
            (id.0 as usize) < CAPACITY && writer.nodes.len() + NODES_PER_INSERT < CAPACITY;
        if !entry.fits() || !has_room {
            return None;
        }
        let pools = self.pools.get_or_try_init(|| Pools::map().ok_or(())).ok()?;
        self.write(|| {
            pools.set_range(id, &entry.range);
            pools.show(id, entry);
            let mut edit = Edit::new(pools, writer, id);
            self.for_top_slots(&entry.range, |slot, span| edit.place(slot, span));
        });
        Some(id)
    }

    pub fn remove(&self, writer: &mut TreeWriter, id: RecordId) {
        let mut edit = Edit::new(self.pools(), writer, id);
        self.write(|| self.for_top_slots(&self.range(id), |slot, span| edit.erase(slot, span)));
    }

    /// The lowest record that overlaps `range`, hidden or not.
    pub fn first_in(&self, _: &TreeWriter, range: &Range<usize>) -> Option<RecordId> {
        let range = range.start..range.end.min(ADDRESS_LIMIT);
        let mut start = Span::top(range.start).start;
        while start < range.end && !range.is_empty() {
            let Some(region) = self.regions[start >> REGION_SHIFT].get() else {
                start = ((start >> REGION_SHIFT) + 1) << REGION_SHIFT;
                continue;
            };
            let slot = region[(start >> TOP_SHIFT) % region.len()].load(Relaxed);
            if slot != 0
                && let ControlFlow::Break(id) = self.search(slot, Span::top(start), &range)
            {
                return Some(id);
            }
            start += 1 << TOP_SHIFT;
        }
        None
    }

    fn search(&self, slot: u32, span: Span, range: &Range<usize>) -> ControlFlow<RecordId> {
        if is_node(slot) {
            for index in span.indices(range) {
                match self.pools().node(slot).0[index].load(Relaxed) {
                    0 => {}
                    child => self.search(child, span.child(index), range)?,
                }
            }
        } else if overlap(&self.range(RecordId::in_slot(slot)), range) {
            return ControlFlow::Break(RecordId::in_slot(slot));
        }
        ControlFlow::Continue(())
    }

    /// Advances the version alone, when memory has come or gone and no record has changed.
    #[inline(always)]
    pub fn touch(&self, _: &mut TreeWriter) {
        self.write(|| {});
    }

    #[inline(always)]
    fn write(&self, change: impl FnOnce()) {
        let version = self.version.load(Relaxed) | 1;
        self.version.store(version, Relaxed);
        fence(Release);
        change();
        self.version.store(version + 1, Release);
    }

    #[inline]
    fn for_top_slots(&self, range: &Range<usize>, mut visit: impl FnMut(&Slot, Span)) {
        for index in range.start >> TOP_SHIFT..((range.end - 1) >> TOP_SHIFT) + 1 {
            let region = self.regions[index >> (REGION_SHIFT - TOP_SHIFT)].get_or_init(new_region);
            visit(&region[index % region.len()], Span::top(index << TOP_SHIFT));
        }
    }
}

/// Puts one record into slots, or takes it out of them.
struct Edit<'a> {
    pools: &'a Pools,
    nodes: &'a mut Slab<()>,
    record: u32,
    range: Range<usize>,
}

impl<'a> Edit<'a> {
    fn new(pools: &'a Pools, writer: &'a mut TreeWriter, id: RecordId) -> Edit<'a> {
        writer.last_walk.set(None);
        Edit {
            pools,
            nodes: &mut writer.nodes,
            record: id.as_slot(),
            range: pools.range(id),
        }
    }

    #[inline(always)]
    fn place(&mut self, slot: &Slot, span: Span) {
        match slot.load(Relaxed) {
            0 => slot.store(self.record, Relaxed),
            _ => self.place_below(slot, span),
        }
    }

    #[inline(never)]
    fn place_below(&mut self, slot: &Slot, span: Span) {
        let occupant = slot.load(Relaxed);
        if !is_node(occupant) {
            let node = (self.nodes.insert(()) as u32) << 1 | 1;
            let occupied = span.indices(&self.pools.range(RecordId::in_slot(occupant)));
            fill(&self.pools.node(node).0[occupied], occupant);
            slot.store(node, Relaxed);
        }
        self.for_children(slot.load(Relaxed), span, self.record, Edit::place);
    }

    #[inline(always)]
    fn erase(&mut self, slot: &Slot, span: Span) {
        match slot.load(Relaxed) == self.record {
            true => slot.store(0, Relaxed),
            false => self.erase_below(slot, span),
        }
    }

    #[inline(never)]
    fn erase_below(&mut self, slot: &Slot, span: Span) {
        let node = slot.load(Relaxed);
        self.for_children(node, span, 0, Edit::erase);
        let children = &self.pools.node(node).0;
        let values = children.each_ref().map(|child| child.load(Relaxed));
        let only = values.iter().fold(0, |all, value| all | value);
        let is_alone = |alone, &value| alone & ((value == 0) | (value == only));
        if !is_node(only) && values.iter().fold(true, is_alone) {
            fill(children, 0);
            slot.store(only, Relaxed);
            self.nodes.remove((node >> 1) as usize);
        }
    }

    /// Applies `end` to the range's first and last child, which alone can be shared. The rest get `inner`.
    #[inline(always)]
    fn for_children(&mut self, node: u32, span: Span, inner: u32, end: fn(&mut Self, &Slot, Span)) {
        let children = &self.pools.node(node).0;
        let (first, last) = span.indices(&self.range).into_inner();
        end(self, &children[first], span.child(first));
        if first < last {
            fill(&children[first + 1..last], inner);
            end(self, &children[last], span.child(last));
        }
    }
}

#[inline(always)]
fn fill(slots: &[Slot], value: u32) {
    slots.iter().for_each(|slot| slot.store(value, Relaxed));
}

/// The addresses of one slot.
#[derive(Clone, Copy)]
struct Span {
    start: usize,
    /// The slot spans `1 << shift` addresses.
    shift: u32,
}

impl Span {
    #[inline(always)]
    fn top(address: usize) -> Span {
        Span {
            start: address >> TOP_SHIFT << TOP_SHIFT,
            shift: TOP_SHIFT,
        }
    }

    #[inline(always)]
    fn child(self, index: usize) -> Span {
        let shift = self.shift.saturating_sub(FAN_SHIFT);
        let start = self.start + (index << shift);
        Span { start, shift }
    }

    /// The child that holds one of these addresses.
    #[inline(always)]
    fn index_of(self, address: usize) -> usize {
        ((address % (1 << self.shift)) >> self.child(0).shift) % FAN
    }

    /// The children that `range` touches, which is at least one.
    #[inline(always)]
    fn indices(self, range: &Range<usize>) -> RangeInclusive<usize> {
        let end = range.end.min(self.start + (1 << self.shift));
        self.index_of(range.start.max(self.start))..=self.index_of(end - 1)
    }
}

pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}
