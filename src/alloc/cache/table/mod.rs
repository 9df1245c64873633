//! A cache's blocks, live and cached, and its free lists. It makes no driver call.
//!
//! A freed block may be *pending*: it waits for the GPU work before its free, and then perhaps for
//! zeroing. After that it is *clean*, and the newest clean block of a bin is reused first.
//! A *spent* block is never reused, because peers may still use it or have let go of it.

use std::collections::VecDeque;
use std::time::Duration;

use slab::Slab;

use super::demand::Demand;
use super::pages::{Footprint, Pages, Place, Use};
use crate::base::clock::Time;
use crate::base::sync::{Map, address_of, new_map, prefetch_pair};
use crate::driver::{Context, Device};
use crate::order::fence::Epoch;

/// A request looks at this many of its bin's newest blocks.
const SEARCH_DEPTH: usize = 8;
/// Small requests take larger blocks only while all live ones together waste less than this.
const MAX_SMALL_WASTE: usize = 16 << 20;

/// Blocks with one key can stand in for each other, if they are large enough.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub device: Device,
    pub context: Option<Context>,
    pub size_class: usize,
}

#[derive(Debug, Clone, Copy)]
pub struct Block {
    pub base: usize,
    pub size: usize,
    /// Its present owner, or its last, asked for this much.
    pub requested: usize,
    pub device: Device,
    pub context: Option<Context>,
    /// This is 0 if the driver would not say.
    pub driver_id: u64,
    /// A VMM block's handle stays open, as NCCL's does.
    pub handle: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    Live,
    Pending,
    Clean,
}

/// This and the next two each fill one pair of cache lines, which one prefetch brings.
#[repr(align(128))]
struct Entry {
    block: Block,
    bin: usize,
    place: Place,
    stage: Stage,
    is_spent: bool,
    freed_at: Time,
}

impl Entry {
    /// A larger block has its pages to itself, and so costs what stock's would.
    #[inline(always)]
    fn waste_for(&self, size: usize) -> usize {
        match self.place {
            Place::SharedPage { .. } => self.block.size.saturating_sub(size),
            Place::OwnPages { .. } => 0,
        }
    }

    #[inline(always)]
    fn fits(&self, size: usize, spare: usize) -> bool {
        self.block.size >= size && self.waste_for(size) <= spare && !self.is_spent
    }
}

/// Where the entry in slot `other` is. Looking it up would read it, and so wait for its cache line.
#[inline(always)]
fn address_beside(entries: &Slab<Entry>, known: usize, other: usize) -> usize {
    let distance = other.wrapping_sub(known).wrapping_mul(size_of::<Entry>());
    address_of(&entries[known]).wrapping_add(distance)
}

#[repr(align(128))]
struct Bin {
    key: Key,
    /// Oldest first.
    clean: VecDeque<usize>,
    pending: usize,
    live: usize,
    demand: Demand,
}

impl Bin {
    #[cold]
    fn take_older(&mut self, entries: &Slab<Entry>, size: usize, spare: usize) -> Option<usize> {
        let mut newest = self.clean.iter().rev().take(SEARCH_DEPTH);
        let depth = newest.position(|&slot| entries[slot].fits(size, spare))?;
        self.clean.remove(self.clean.len() - 1 - depth)
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Totals {
    pub blocks: usize,
    pub bytes: usize,
    pub pending_bytes: usize,
    pub footprint: Footprint,
}

#[derive(Default)]
#[repr(align(128))]
struct DeviceLists {
    totals: Totals,
    /// The pending blocks that wait for the fence, oldest first.
    waiting: VecDeque<(usize, Epoch)>,
    /// The pending blocks that wait to be replaced, oldest first.
    spent: VecDeque<usize>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub live_blocks: u64,
    pub live_bytes: u64,
    pub rounding_waste_bytes: u64,
    pub cached_blocks: u64,
    pub cached_bytes: u64,
    pub pending_bytes: u64,
    pub hits: u64,
    pub misses: u64,
}

/// How many blocks of one bin there are.
#[derive(Default)]
pub struct BinCounts {
    pub pending: usize,
    pub live: usize,
}

/// One block, with all that changes with it.
pub struct Slot<'a> {
    pub index: usize,
    entry: &'a mut Entry,
    bin: &'a mut Bin,
    lists: &'a mut DeviceLists,
    pages: &'a mut Pages,
    small_waste: &'a mut usize,
}

impl Slot<'_> {
    #[inline(always)]
    pub fn block(&self) -> &Block {
        &self.entry.block
    }

    #[inline(always)]
    pub fn demand(&mut self) -> &mut Demand {
        &mut self.bin.demand
    }

    /// The bytes that the cache pins on the block's device.
    #[inline(always)]
    pub fn pinned(&self) -> usize {
        self.lists.totals.footprint.pinned
    }

    /// The bytes that would be pinned if this live block were cached too.
    #[inline(always)]
    pub fn pinned_if_cached(&self) -> usize {
        self.pinned() + self.pages.cost(self.entry.place)
    }

    /// The addresses outside the table itself that taking this block again would use.
    #[inline(always)]
    pub fn addresses(&self) -> [usize; 4] {
        let newest = self.bin.clean.as_slices().0.as_ptr_range().end.addr();
        [
            address_of(self.entry),
            address_of(self.bin),
            address_of(self.lists),
            newest,
        ]
    }

    /// Every count changes here alone. `None` stands for a block that is not in the table.
    #[inline(always)]
    fn account(&mut self, from: Option<Stage>, to: Option<Stage>) {
        let (totals, size) = (&mut self.lists.totals, self.entry.block.size);
        let use_of = |stage| match stage {
            None => Use::Absent,
            Some(Stage::Live) => Use::Live,
            Some(_) => Use::Cached,
        };
        let shift = |count: &mut usize, amount: usize, (was, is): (bool, bool)| {
            *count = *count + usize::from(is) * amount - usize::from(was) * amount;
        };
        let (was, is) = (use_of(from), use_of(to));
        let cached = (was == Use::Cached, is == Use::Cached);
        let live = (was == Use::Live, is == Use::Live);
        let pending = (from == Some(Stage::Pending), to == Some(Stage::Pending));
        shift(&mut totals.blocks, 1, cached);
        shift(&mut totals.bytes, size, cached);
        shift(&mut totals.pending_bytes, size, pending);
        shift(&mut self.bin.pending, 1, pending);
        shift(&mut self.bin.live, 1, live);
        if let Place::SharedPage { .. } = self.entry.place {
            let needed = self.entry.block.requested.next_multiple_of(512);
            shift(self.small_waste, self.entry.waste_for(needed), live);
        }
        if was != is {
            self.pages
                .change(self.entry.place, was, is, &mut totals.footprint);
        }
        self.entry.stage = to.unwrap_or(self.entry.stage);
    }

    /// Caches a live block. With an epoch it waits for the work before that; without, it is clean.
    #[inline(always)]
    pub fn put(&mut self, epoch: Option<Epoch>, now: Time) {
        match epoch {
            Some(_) => self.account(Some(Stage::Live), Some(Stage::Pending)),
            None => self.account(Some(Stage::Live), Some(Stage::Clean)),
        }
        self.list(epoch, now);
    }

    #[inline(always)]
    pub fn mark_spent(&mut self) {
        self.entry.is_spent = true;
    }

    /// Lists a block again that was taken off the lists and could not be released.
    pub fn put_back(&mut self, epoch: Epoch, now: Time) {
        self.list((self.entry.stage == Stage::Pending).then_some(epoch), now);
    }

    #[inline(always)]
    fn list(&mut self, epoch: Option<Epoch>, now: Time) {
        self.entry.freed_at = now;
        let Some(epoch) = epoch else {
            return self.bin.clean.push_back(self.index);
        };
        if self.entry.is_spent {
            return self.lists.spent.push_back(self.index);
        }
        let waiting = &mut self.lists.waiting;
        // Threads come here out of order, and the last epoch must cover those before it.
        let epoch = waiting.back().map_or(epoch, |&(_, last)| last.max(epoch));
        waiting.push_back((self.index, epoch));
    }

    /// Lists a block from [`Table::pop_ready`] as clean.
    pub fn push_clean(&mut self) {
        self.account(Some(Stage::Pending), Some(Stage::Clean));
        self.bin.clean.push_back(self.index);
    }
}

pub struct Table {
    entries: Slab<Entry>,
    bins: Slab<Bin>,
    by_key: Map<Key, usize>,
    /// The last request's bin, which saves a loop the hashing.
    last_bin: usize,
    devices: Vec<DeviceLists>,
    pages: Pages,
    small_waste: usize,
    hits: u64,
    misses: u64,
    /// The background thread will look again by itself.
    pub is_scheduled: bool,
}

impl Table {
    pub const fn new() -> Table {
        Table {
            entries: Slab::new(),
            bins: Slab::new(),
            by_key: new_map(),
            last_bin: usize::MAX,
            devices: Vec::new(),
            pages: Pages::new(),
            small_waste: 0,
            hits: 0,
            misses: 0,
            is_scheduled: false,
        }
    }

    #[inline(always)]
    pub fn block(&self, slot: usize) -> Block {
        self.entries[slot].block
    }

    #[inline(always)]
    pub fn totals(&self, device: Device) -> Totals {
        let lists = self.devices.get(device.0 as usize);
        lists.map_or_else(Totals::default, |lists| lists.totals)
    }

    pub fn devices(&self) -> impl Iterator<Item = Device> + use<> {
        (0..self.devices.len() as i32).map(Device)
    }

    pub fn counts(&self, key: Key) -> BinCounts {
        let bin = self.by_key.get(&key).map(|&bin| &self.bins[bin]);
        bin.map_or_else(BinCounts::default, |&Bin { pending, live, .. }| BinCounts {
            pending,
            live,
        })
    }

    #[inline(always)]
    pub fn slot(&mut self, index: usize) -> Slot<'_> {
        let entry = &mut self.entries[index];
        Slot {
            index,
            bin: &mut self.bins[entry.bin],
            lists: &mut self.devices[entry.block.device.0 as usize],
            entry,
            pages: &mut self.pages,
            small_waste: &mut self.small_waste,
        }
    }

    /// Makes a clean block of at least `size` bytes live again.
    #[inline(always)]
    pub fn take(&mut self, key: Key, size: usize, requested: usize) -> Option<Slot<'_>> {
        if self
            .bins
            .get(self.last_bin)
            .is_none_or(|bin| bin.key != key)
        {
            self.last_bin = self.find_bin(key.device, key.context, key.size_class)?;
        }
        let bin = &mut self.bins[self.last_bin];
        let spare = MAX_SMALL_WASTE.saturating_sub(self.small_waste);
        let mut index = bin.clean.pop_back()?;
        if !self.entries[index].fits(size, spare) {
            bin.clean.push_back(index);
            index = bin.take_older(&self.entries, size, spare)?;
        }
        // The background thread wrote the next block's entry last, and a burst is about to.
        if let Some(&next) = bin.clean.back() {
            prefetch_pair(address_beside(&self.entries, index, next));
        }
        self.hits += 1;
        let mut slot = Slot {
            index,
            entry: &mut self.entries[index],
            bin,
            lists: &mut self.devices[key.device.0 as usize],
            pages: &mut self.pages,
            small_waste: &mut self.small_waste,
        };
        slot.entry.block.requested = requested;
        slot.bin.demand.note_reuse(slot.entry.freed_at);
        slot.account(Some(Stage::Clean), Some(Stage::Live));
        Some(slot)
    }

    /// The key comes in parts, so that a caller that does not need this keeps it in registers.
    #[inline(never)]
    fn find_bin(
        &self,
        device: Device,
        context: Option<Context>,
        size_class: usize,
    ) -> Option<usize> {
        let key = Key {
            device,
            context,
            size_class,
        };
        self.by_key.get(&key).copied()
    }

    fn bin_for(&mut self, key: Key) -> usize {
        let count = self.devices.len().max(key.device.0 as usize + 1);
        self.devices.resize_with(count, DeviceLists::default);
        let (clean, demand) = Default::default();
        let new = || {
            self.bins.insert(Bin {
                key,
                clean,
                pending: 0,
                live: 0,
                demand,
            })
        };
        *self.by_key.entry(key).or_insert_with(new)
    }

    /// Says whether the request shows that blocks with this key are asked for again.
    pub fn note_miss(&mut self, key: Key, now: Time, idle: Duration) -> bool {
        let bin = self.bin_for(key);
        let bin = &mut self.bins[bin];
        // A block is cached, but it is not ready or is too small.
        if bin.pending > 0 || !bin.clean.is_empty() {
            bin.demand.note_reuse(now);
            return true;
        }
        bin.demand.note_miss(now, idle)
    }

    /// Adds a live block that the driver has just made for a request, and gives its slot.
    pub fn add(&mut self, key: Key, block: Block) -> usize {
        self.misses += 1;
        let bin = self.bin_for(key);
        self.add_to(bin, block)
    }

    /// Adds a live block that is to stand in for the one in `slot`.
    pub fn add_like(&mut self, slot: usize, block: Block) -> usize {
        self.add_to(self.entries[slot].bin, block)
    }

    fn add_to(&mut self, bin: usize, block: Block) -> usize {
        let slot = self.entries.insert(Entry {
            block,
            bin,
            place: self.pages.place(block.base, block.size),
            stage: Stage::Live,
            is_spent: false,
            freed_at: Time::default(),
        });
        self.slot(slot).account(None, Some(Stage::Live));
        slot
    }

    /// Removes a block that is live, or that has been taken off the lists.
    pub fn remove(&mut self, slot: usize) -> Block {
        let stage = self.entries[slot].stage;
        self.slot(slot).account(Some(stage), None);
        self.entries.remove(slot).block
    }

    /// The epoch that the fence must pass to end all waiting.
    #[inline]
    pub fn newest_epoch(&self, device: Device) -> Option<Epoch> {
        Some(self.devices.get(device.0 as usize)?.waiting.back()?.1)
    }

    fn pop_waiting(
        &mut self,
        device: Device,
        is_chosen: impl Fn(&Entry, Epoch) -> bool,
    ) -> Option<usize> {
        let waiting = &mut self.devices.get_mut(device.0 as usize)?.waiting;
        let &(slot, epoch) = waiting.front()?;
        is_chosen(&self.entries[slot], epoch).then(|| waiting.pop_front())?;
        Some(slot)
    }

    /// Takes off the lists the next block whose earlier work ended before `passed`.
    pub fn pop_ready(&mut self, device: Device, passed: Epoch) -> Option<usize> {
        self.pop_waiting(device, |_, epoch| epoch < passed)
    }

    pub fn has_waited_since(&self, device: Device, time: Time) -> bool {
        self.devices.get(device.0 as usize).is_some_and(|lists| {
            let oldest = lists.waiting.front().map(|(slot, _)| slot);
            let mut oldest = oldest.into_iter().chain(lists.spent.front());
            oldest.any(|&slot| self.entries[slot].freed_at <= time)
        })
    }

    /// Takes off the lists the next pending block that was freed by `time`.
    pub fn pop_waiting_since(&mut self, device: Device, time: Time) -> Option<usize> {
        self.pop_spent_since(device, time)
            .or_else(|| self.pop_waiting(device, |entry, _| entry.freed_at <= time))
    }

    pub fn pop_spent_since(&mut self, device: Device, time: Time) -> Option<usize> {
        let spent = &mut self.devices.get_mut(device.0 as usize)?.spent;
        (self.entries[*spent.front()?].freed_at <= time).then(|| spent.pop_front())?
    }

    pub fn has_spent(&self, device: Device) -> bool {
        let lists = self.devices.get(device.0 as usize);
        lists.is_some_and(|lists| !lists.spent.is_empty())
    }

    /// The time of the free, and the bin, of the oldest clean block.
    fn oldest_clean(&self, device: Device) -> Option<(Time, usize)> {
        let on_device = self.bins.iter().filter(|(_, bin)| bin.key.device == device);
        let oldest =
            |(index, bin): (usize, &Bin)| Some((self.entries[*bin.clean.front()?].freed_at, index));
        on_device.filter_map(oldest).min()
    }

    /// Takes off the lists the oldest clean block, if it was freed by `time`.
    pub fn pop_clean_since(&mut self, device: Device, time: Time) -> Option<usize> {
        let (_, bin) = self
            .oldest_clean(device)
            .filter(|&(freed_at, _)| freed_at <= time)?;
        self.bins[bin].clean.pop_front()
    }

    pub fn oldest_clean_free(&self, device: Device) -> Option<Time> {
        self.oldest_clean(device).map(|(freed_at, _)| freed_at)
    }

    /// Removes the cached blocks of a context. None of them may be off the lists.
    pub fn remove_cached_in(&mut self, context: Context) -> Vec<Block> {
        let is_in_context = |entry: &Entry| entry.block.context == Some(context);
        for lists in &mut self.devices {
            lists
                .waiting
                .retain(|&(slot, _)| !is_in_context(&self.entries[slot]));
        }
        let is_gone =
            |(_, entry): &(usize, &Entry)| is_in_context(entry) && entry.stage != Stage::Live;
        let slots: Vec<usize> = self
            .entries
            .iter()
            .filter(is_gone)
            .map(|(slot, _)| slot)
            .collect();
        let blocks = slots.into_iter().map(|slot| self.remove(slot)).collect();
        // A bin with live blocks is needed until they are forgotten, but no request may find it.
        self.by_key.retain(|key, _| key.context != Some(context));
        self.last_bin = usize::MAX;
        self.bins.retain(|index, bin| {
            let is_in_use = self.by_key.get(&bin.key) == Some(&index);
            if !is_in_use {
                bin.clean.clear();
            }
            is_in_use || bin.live > 0
        });
        blocks
    }

    pub fn usage(&self) -> Usage {
        let mut usage = Usage {
            hits: self.hits,
            misses: self.misses,
            ..Usage::default()
        };
        for (_, Entry { block, .. }) in self
            .entries
            .iter()
            .filter(|(_, entry)| entry.stage == Stage::Live)
        {
            usage.live_blocks += 1;
            usage.live_bytes += block.size as u64;
            usage.rounding_waste_bytes += (block.size - block.requested) as u64;
        }
        for DeviceLists { totals, .. } in &self.devices {
            usage.cached_blocks += totals.blocks as u64;
            usage.cached_bytes += totals.bytes as u64;
            usage.pending_bytes += totals.pending_bytes as u64;
        }
        usage
    }
}

#[cfg(test)]
mod tests;
