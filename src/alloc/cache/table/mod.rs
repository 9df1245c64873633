//! A cache's blocks, live and cached, and its free lists. The table makes no driver call.
//!
//! A freed block may be *pending*: it waits for the GPU work before its free, and then perhaps for zeroing.
//! After that it is *clean*, and the newest clean block of a bin is reused first. A *spent* block is never
//! reused, because peers may still use it or have let go of it. A `pop_` method takes a block off the lists,
//! and its caller must release the block or list it again.

mod slot;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use slab::Slab;
pub use slot::Slot;

use super::block::{BinKey, Block, BlockRequest};
use super::demand::Demand;
use super::pages::{Footprint, Pages, Place, Stage, bytes_taken};
use crate::base::clock::Time;
use crate::base::sync::{address_of, prefetch_pair};
use crate::driver::{Context, Device};
use crate::lifecycle::budget::{self, Budget};
use crate::lifecycle::owner::Registration;
use crate::order::fence::Epoch;

/// A request looks at this many of a bin's newest blocks.
const SEARCH_DEPTH: usize = 8;
/// Live and cached blocks together may pass the program's own peak by the peak divided by this.
const SURPLUS_DIVISOR: usize = 4;
/// Any program may pass its peak by this many bytes, since a small one's share is only a few pages.
const LEAST_SURPLUS: usize = 32 << 20;
/// Oversized blocks leave the waste limit divided by this to the pages that small blocks keep.
const SCATTER_DIVISOR: usize = 8;

/// One block's record. A `BlockRecord`, a `Bin` and a `Shelf` each keep a warm call's fields in two cache lines.
#[repr(align(128))]
struct BlockRecord {
    block: Block,
    bin: usize,
    place: Place,
    stage: Stage,
    is_spent: bool,
    freed_at: Time,
}

impl BlockRecord {
    /// The memory that the driver has given the block.
    #[inline(always)]
    fn taken(&self) -> usize {
        bytes_taken(self.block.size)
    }

    /// The memory that the driver would have given the block's present owner.
    #[inline(always)]
    fn needed(&self) -> usize {
        bytes_taken(self.block.requested)
    }

    #[inline(always)]
    fn waste(&self) -> usize {
        self.taken().saturating_sub(self.needed())
    }

    #[inline(always)]
    fn fits(&self, wanted: Wanted, pages: &Pages) -> bool {
        self.block.size >= wanted.size
            && self.taken() - bytes_taken(wanted.size) <= wanted.spare
            && !self.is_spent
            && (wanted.may_reopen || !pages.would_reopen(self.place))
    }
}

/// What a block must offer to serve a request.
#[derive(Clone, Copy)]
struct Wanted {
    size: usize,
    /// The most bytes that the block may waste.
    spare: usize,
    /// Whether a small block may lie in a page that has no live one.
    may_reopen: bool,
}

/// The address of the entry in slot `other`. Indexing would read the entry, and so wait for its cache line.
#[inline(always)]
fn address_beside(entries: &Slab<BlockRecord>, known: usize, other: usize) -> usize {
    let distance = other
        .wrapping_sub(known)
        .wrapping_mul(size_of::<BlockRecord>());
    address_of(&entries[known]).wrapping_add(distance)
}

#[repr(align(128))]
struct Bin {
    key: BinKey,
    /// The slots of the clean blocks, oldest first.
    clean: VecDeque<usize>,
    pending: usize,
    live: usize,
}

impl Bin {
    /// Gives the position in `clean` of the newest block that fits.
    #[cold]
    fn position(
        &self,
        entries: &Slab<BlockRecord>,
        pages: &Pages,
        wanted: Wanted,
    ) -> Option<usize> {
        let mut newest = self.clean.iter().rev().take(SEARCH_DEPTH);
        let depth = newest.position(|&slot| entries[slot].fits(wanted, pages))?;
        Some(self.clean.len() - 1 - depth)
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Totals {
    pub pending_bytes: usize,
    pub footprint: Footprint,
    /// `live` is what the live blocks would take under stock, and `waste` what they take beyond that.
    pub live: usize,
    pub waste: usize,
    /// The most that the program and its unfinished work have used at once.
    peak: usize,
}

impl Totals {
    /// The most that may be cached once the program has `size` bytes more.
    #[inline(always)]
    pub fn room_after(&self, size: usize) -> usize {
        let live = self.live.saturating_add(size);
        let peak = self.peak.max(live.saturating_add(self.pending_bytes));
        (peak - live + (peak / SURPLUS_DIVISOR).max(LEAST_SURPLUS)).saturating_sub(self.waste)
    }
}

/// What a table has on one device, or in host memory.
#[derive(Default)]
#[repr(C, align(128))]
struct Shelf {
    totals: Totals,
    demand: Demand,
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

/// Where a table's held bytes count.
#[derive(Clone, Copy)]
pub struct Account {
    pub owner: &'static Registration,
    /// Host memory has one budget and one shelf, whichever device a block belongs to.
    pub is_host: bool,
}

impl Account {
    #[inline(always)]
    pub fn budget(&self, device: Device) -> Option<&'static Budget> {
        match self.is_host {
            true => Some(budget::of_host()),
            false => budget::of(device),
        }
    }
}

pub struct Table {
    entries: Slab<BlockRecord>,
    bins: Slab<Bin>,
    by_key: BTreeMap<BinKey, usize>,
    /// The last request's bin, which spares a loop of like requests the search.
    last_bin: usize,
    shelves: Vec<Shelf>,
    pages: Pages,
    account: Account,
    hits: u64,
    misses: u64,
    /// Whether the background thread will look again without being woken.
    pub is_scheduled: bool,
}

impl Table {
    pub const fn new(account: Account) -> Table {
        Table {
            entries: Slab::new(),
            bins: Slab::new(),
            by_key: BTreeMap::new(),
            last_bin: usize::MAX,
            shelves: Vec::new(),
            pages: Pages::new(),
            account,
            hits: 0,
            misses: 0,
            is_scheduled: false,
        }
    }

    #[inline(always)]
    fn shelf_of(&self, device: Device) -> usize {
        if self.account.is_host {
            0
        } else {
            device.0 as usize
        }
    }

    #[inline(always)]
    fn shelf(&self, device: Device) -> Option<&Shelf> {
        self.shelves.get(self.shelf_of(device))
    }

    #[inline(always)]
    pub fn block(&self, slot: usize) -> Block {
        self.entries[slot].block
    }

    /// As [`Self::block`], for a slot that another thread may have emptied.
    pub fn get(&self, slot: usize) -> Option<Block> {
        self.entries.get(slot).map(|entry| entry.block)
    }

    #[inline(always)]
    pub fn totals(&self, device: Device) -> Totals {
        self.shelf(device)
            .map_or_else(Totals::default, |shelf| shelf.totals)
    }

    pub fn devices(&self) -> impl Iterator<Item = Device> + use<> {
        (0..self.shelves.len() as i32).map(Device)
    }

    /// Gives the numbers of pending and of live blocks in a bin.
    pub fn counts(&self, key: BinKey) -> (usize, usize) {
        let bin = self.by_key.get(&key).map(|&bin| &self.bins[bin]);
        bin.map_or((0, 0), |bin| (bin.pending, bin.live))
    }

    #[inline(always)]
    pub fn slot(&mut self, index: usize) -> Slot<'_> {
        let shelf = self.shelf_of(self.entries[index].block.device);
        let entry = &mut self.entries[index];
        Slot {
            index,
            bin: &mut self.bins[entry.bin],
            shelf: &mut self.shelves[shelf],
            entry,
            pages: &mut self.pages,
            account: &self.account,
        }
    }

    /// Makes a clean block of the request's own bin live again, if that keeps the waste of all live blocks
    /// within the budget's limit.
    #[inline(always)]
    pub fn take(&mut self, request: &BlockRequest) -> Option<Slot<'_>> {
        let key = request.key;
        let last = self.bins.get(self.last_bin);
        if last.is_none_or(|bin| bin.key != key) {
            self.last_bin = self.find_bin(key)?;
        }
        let wanted = self.wanted(request, self.account.budget(key.device)?.waste_limit);
        let index = self.pop_fitting(self.last_bin, wanted)?;
        Some(self.make_live(index, Stage::Clean, request.size))
    }

    #[inline(always)]
    fn wanted(&self, request: &BlockRequest, waste_limit: usize) -> Wanted {
        let waste = self.totals(request.key.device).waste + self.pages.scattered();
        Wanted {
            size: request.least,
            spare: (waste_limit - waste_limit / SCATTER_DIVISOR).saturating_sub(waste),
            may_reopen: waste <= waste_limit,
        }
    }

    /// As [`Self::take`], from the smallest bin that has a block, up to twice the size.
    pub fn take_closest(&mut self, request: &BlockRequest) -> Option<Slot<'_>> {
        let key = request.key;
        let mut wanted = self.wanted(request, self.account.budget(key.device)?.waste_limit);
        wanted.spare = wanted.spare.min(bytes_taken(request.least));
        let largest = BinKey {
            size_class: key.size_class.saturating_add(wanted.spare),
            ..key
        };
        let has_fit = |&(_, &bin): &(&BinKey, &usize)| {
            let position = self.bins[bin].position(&self.entries, &self.pages, wanted);
            position.is_some()
        };
        let (_, &bin) = self.by_key.range(key..=largest).find(has_fit)?;
        let index = self.pop_fitting(bin, wanted)?;
        Some(self.make_live(index, Stage::Clean, request.size))
    }

    /// As [`Self::take`], for a pending block that is on no list, and with the caller's own limit.
    pub fn take_pending(
        &mut self,
        index: usize,
        request: &BlockRequest,
        waste_limit: usize,
    ) -> Option<Slot<'_>> {
        let wanted = self.wanted(request, waste_limit);
        let fits = self.entries.get(index)?.fits(wanted, &self.pages);
        fits.then(|| self.make_live(index, Stage::Pending, request.size))
    }

    #[inline(always)]
    fn pop_fitting(&mut self, bin: usize, wanted: Wanted) -> Option<usize> {
        let bin = &mut self.bins[bin];
        let index = match self.entries[*bin.clean.back()?].fits(wanted, &self.pages) {
            true => bin.clean.pop_back()?,
            false => bin
                .clean
                .remove(bin.position(&self.entries, &self.pages, wanted)?)?,
        };
        // The background thread was the last to write the next entry, which a burst of calls needs next.
        if let Some(&next) = bin.clean.back() {
            prefetch_pair(address_beside(&self.entries, index, next));
        }
        Some(index)
    }

    #[inline(always)]
    fn make_live(&mut self, index: usize, from: Stage, requested: usize) -> Slot<'_> {
        self.hits += 1;
        let mut slot = self.slot(index);
        slot.entry.block.requested = requested;
        slot.shelf.demand.note_hit(slot.entry.block.size);
        slot.change_stage(from, Stage::Live);
        slot
    }

    #[inline(never)]
    fn find_bin(&self, key: BinKey) -> Option<usize> {
        self.by_key.get(&key).copied()
    }

    fn shelf_for(&mut self, device: Device) -> &mut Shelf {
        let index = self.shelf_of(device);
        let count = self.shelves.len().max(index + 1);
        self.shelves.resize_with(count, Shelf::default);
        &mut self.shelves[index]
    }

    fn bin_for(&mut self, key: BinKey) -> usize {
        self.shelf_for(key.device);
        let new = || {
            self.bins.insert(Bin {
                key,
                clean: VecDeque::new(),
                pending: 0,
                live: 0,
            })
        };
        *self.by_key.entry(key).or_insert_with(new)
    }

    /// Records a request that found no block, and says whether its block is likely to be reused.
    pub fn note_miss(&mut self, device: Device, size: usize, now: Time, idle: Duration) -> bool {
        let demand = &mut self.shelf_for(device).demand;
        demand.note_miss(size, now, idle);
        demand.is_expected(size, now, idle)
    }

    /// Adds a live block that the driver has just made for a request, and gives its slot.
    pub fn add(&mut self, key: BinKey, block: Block) -> usize {
        self.misses += 1;
        let bin = self.bin_for(key);
        self.add_to(bin, block)
    }

    /// Adds a live block that is to stand in for the one in `slot`.
    pub fn add_like(&mut self, slot: usize, block: Block) -> usize {
        self.add_to(self.entries[slot].bin, block)
    }

    fn add_to(&mut self, bin: usize, block: Block) -> usize {
        let slot = self.entries.insert(BlockRecord {
            block,
            bin,
            place: self.pages.place(block.base, block.size),
            stage: Stage::Absent,
            is_spent: false,
            freed_at: Time::default(),
        });
        self.slot(slot).change_stage(Stage::Absent, Stage::Live);
        slot
    }

    /// Removes a block that is live, or that has been taken off the lists.
    pub fn remove(&mut self, slot: usize) -> Block {
        let stage = self.entries[slot].stage;
        self.slot(slot).change_stage(stage, Stage::Absent);
        self.entries.remove(slot).block
    }

    /// The epoch that the fence must pass before no block on `device` waits for it.
    #[inline]
    pub fn newest_epoch(&self, device: Device) -> Option<Epoch> {
        Some(self.shelf(device)?.waiting.back()?.1)
    }

    /// Takes off the lists the next block whose earlier work ended before `passed`.
    pub fn pop_ready(&mut self, device: Device, passed: Epoch) -> Option<usize> {
        let &(slot, epoch) = self.shelf(device)?.waiting.front()?;
        if epoch >= passed {
            return None;
        }
        self.shelf_for(device).waiting.pop_front();
        Some(slot)
    }

    /// Gives a block that was freed by `time` and still waits to be replaced, or else for the fence.
    pub fn waiting_since(&self, device: Device, time: Time) -> Option<usize> {
        let shelf = self.shelf(device)?;
        let oldest = [shelf.spent.front(), shelf.waiting.front().map(|it| &it.0)];
        let mut slots = oldest.into_iter().flatten().copied();
        slots.find(|&slot| self.entries[slot].freed_at <= time)
    }

    /// Takes the block of [`Self::waiting_since`] off the lists.
    pub fn pop_waiting_since(&mut self, device: Device, time: Time) -> Option<usize> {
        let slot = self.waiting_since(device, time)?;
        match self.entries[slot].is_spent {
            true => self.pop_spent(device),
            false => Some(self.shelf_for(device).waiting.pop_front()?.0),
        }
    }

    /// Takes the oldest spent block off the lists.
    pub fn pop_spent(&mut self, device: Device) -> Option<usize> {
        let shelf = self.shelf_of(device);
        self.shelves.get_mut(shelf)?.spent.pop_front()
    }

    pub fn has_spent(&self, device: Device) -> bool {
        self.shelf(device).is_some_and(|it| !it.spent.is_empty())
    }

    fn clean_bins(&self, device: Device) -> impl Iterator<Item = (usize, &Bin)> {
        let shelf = self.shelf_of(device);
        let is_chosen =
            move |bin: &Bin| !bin.clean.is_empty() && self.shelf_of(bin.key.device) == shelf;
        self.bins.iter().filter(move |(_, bin)| is_chosen(bin))
    }

    /// The time of the free, and the bin, of the oldest clean block.
    pub fn oldest_clean(&self, device: Device) -> Option<(Time, usize)> {
        let oldest = |(index, bin): (usize, &Bin)| (self.entries[bin.clean[0]].freed_at, index);
        self.clean_bins(device).map(oldest).min()
    }

    /// Takes off the lists the oldest clean block, if it was freed by `time`.
    pub fn pop_clean_since(&mut self, device: Device, time: Time) -> Option<usize> {
        let (_, bin) = self
            .oldest_clean(device)
            .filter(|&(freed_at, _)| freed_at <= time)?;
        self.bins[bin].clean.pop_front()
    }

    /// Takes the oldest of the largest clean blocks off the lists.
    pub fn pop_largest_clean(&mut self, device: Device) -> Option<usize> {
        let (bin, _) = self
            .clean_bins(device)
            .max_by_key(|(_, bin)| bin.key.size_class)?;
        self.bins[bin].clean.pop_front()
    }

    /// Takes any clean block that `is_chosen` off the lists.
    pub fn pop_clean_where(
        &mut self,
        device: Device,
        is_chosen: impl Fn(&Block) -> bool,
    ) -> Option<usize> {
        let is_chosen = |&slot: &usize| is_chosen(&self.entries[slot].block);
        let find =
            |(index, bin): (usize, &Bin)| Some((index, bin.clean.iter().position(is_chosen)?));
        let (bin, position) = self.clean_bins(device).find_map(find)?;
        self.bins[bin].clean.remove(position)
    }

    /// Removes and gives the cached blocks of `context`. No caller may have one of them off the lists.
    pub fn remove_cached_in(&mut self, context: Context) -> Vec<Block> {
        let is_in_context = |entry: &BlockRecord| entry.block.context == Some(context);
        for shelf in &mut self.shelves {
            shelf
                .waiting
                .retain(|&(slot, _)| !is_in_context(&self.entries[slot]));
            shelf
                .spent
                .retain(|&slot| !is_in_context(&self.entries[slot]));
        }
        let is_gone =
            |(_, entry): &(usize, &BlockRecord)| is_in_context(entry) && entry.stage != Stage::Live;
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
        for (_, BlockRecord { block, stage, .. }) in &self.entries {
            let size = block.size as u64;
            if *stage == Stage::Live {
                usage.live_blocks += 1;
                usage.live_bytes += size;
                usage.rounding_waste_bytes += size - block.requested as u64;
            } else {
                usage.cached_blocks += 1;
                usage.cached_bytes += size;
                usage.pending_bytes += u64::from(*stage == Stage::Pending) * size;
            }
        }
        usage
    }
}

#[cfg(test)]
mod tests;
