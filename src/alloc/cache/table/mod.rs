//! A cache's blocks, live and cached, and its free lists. The table makes no driver call.
//!
//! A freed block may be *pending*: it waits for the GPU work before its free, and then perhaps for zeroing.
//! After that it is *clean*, and the newest clean block of a bin is reused first. A *spent* block is never
//! reused, because peers may still use it or have let go of it.
//!
//! This file has the records. `find.rs` chooses a block for a request, `lists.rs` chooses one to clean or to
//! release, and `slot.rs` changes a block's stage.

mod find;
mod lists;
mod slot;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use slab::Slab;
pub use slot::Slot;

use super::block::{BinKey, Block};
use super::demand::Demand;
use super::pages::{Footprint, Pages, Place, Stage, bytes_taken};
use crate::base::clock::Time;
use crate::driver::{Context, Device};
use crate::lifecycle::budget::{self, Budget};
use crate::lifecycle::owner::Registration;
use crate::order::fence::Epoch;
use crate::registry::OwnerId;

/// Live and cached blocks together may pass the program's own peak by the peak divided by this.
const SURPLUS_DIVISOR: usize = 4;
/// Any program may pass its peak by this many bytes, since a small one's share is only a few pages.
const LEAST_SURPLUS: usize = 32 << 20;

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
}

#[repr(align(128))]
struct Bin {
    key: BinKey,
    /// The slots of the clean blocks, oldest first.
    clean: VecDeque<usize>,
    pending: usize,
    live: usize,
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
    /// The budget and the cache's id there, as of the last miss. They spare a warm call the lookup.
    budget: Option<(&'static Budget, OwnerId)>,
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
        }
    }

    fn shelf_for(&mut self, device: Device) -> &mut Shelf {
        let index = self.shelf_of(device);
        let count = self.shelves.len().max(index + 1);
        self.shelves.resize_with(count, Shelf::default);
        let shelf = &mut self.shelves[index];
        shelf.budget = self
            .account
            .budget(device)
            .zip(Some(self.account.owner.id()));
        shelf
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
