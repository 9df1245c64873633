//! One block's changes of stage, and the counts that follow them.

use super::{Bin, BlockRecord, Shelf};
use crate::alloc::cache::block::{Block, Taken};
use crate::alloc::cache::pages::{Pages, Stage};
use crate::base::clock::{Time, coarse_time};
use crate::base::config::settings;
use crate::base::sync::address_of;
use crate::lifecycle::budget::Budget;
use crate::order::fence::{self, Epoch};
use crate::registry::OwnerId;
use crate::registry::events::Operation;

/// A borrow of one block, and of every count and list that changes with its stage.
pub struct Slot<'a> {
    pub index: usize,
    pub(super) entry: &'a mut BlockRecord,
    pub(super) bin: &'a mut Bin,
    pub(super) shelf: &'a mut Shelf,
    pub(super) pages: &'a mut Pages,
}

impl Slot<'_> {
    #[inline(always)]
    pub fn block(&self) -> &Block {
        &self.entry.block
    }

    /// Gives the budget of the block's memory, and the cache's id there.
    #[inline(always)]
    pub fn budget(&self) -> Option<(&'static Budget, OwnerId)> {
        self.shelf.budget
    }

    /// Gives a block that has just been taken from the cache, so that the table's lock can go.
    #[inline(always)]
    pub fn hit(self) -> Taken {
        Taken {
            slot: self.index,
            base: self.entry.block.base,
            operation: Operation::AllocateHit,
        }
    }

    /// Records the free of the block, and gives a time that is later than that of any earlier free.
    #[inline(always)]
    pub fn note_free(&mut self, now: Time) -> Time {
        let size = self.entry.block.size;
        self.shelf
            .demand
            .note_free(size, now, settings().cache_idle)
    }

    /// Whether the block is likely to be asked for again.
    #[inline(always)]
    pub fn is_expected(&self, now: Time) -> bool {
        let size = self.entry.block.size;
        self.shelf
            .demand
            .is_expected(size, now, settings().cache_idle)
    }

    /// The bytes that would be held if this live block were cached too.
    #[inline(always)]
    pub fn held_if_cached(&self) -> usize {
        self.shelf.totals.footprint.held + self.pages.cost(self.entry.place)
    }

    /// The most that the cache may hold once this live block is cached, by the program's own peak.
    #[inline(always)]
    pub fn room_if_cached(&self) -> usize {
        self.shelf.totals.room_after(0) + self.entry.taken()
    }

    pub fn set_handle(&mut self, handle: u64) {
        self.entry.block.handle = handle;
    }

    /// The addresses outside the table itself that taking this block again would use.
    #[inline(always)]
    pub fn addresses(&self) -> [usize; 4] {
        let newest = self.bin.clean.as_slices().0.as_ptr_range().end.addr();
        [
            address_of(self.entry),
            address_of(self.bin),
            address_of(self.shelf),
            newest,
        ]
    }

    /// Changes the block's stage and every count with it, the budget's too.
    #[inline(always)]
    pub(super) fn change_stage(&mut self, from: Stage, to: Stage) {
        let (totals, size) = (&mut self.shelf.totals, self.entry.block.size);
        let shift = |count: &mut usize, amount: usize, (was, is): (bool, bool)| {
            *count = *count + usize::from(is) * amount - usize::from(was) * amount;
        };
        let live = (from == Stage::Live, to == Stage::Live);
        let pending = (from == Stage::Pending, to == Stage::Pending);
        shift(&mut totals.pending_bytes, size, pending);
        shift(&mut self.bin.pending, 1, pending);
        shift(&mut self.bin.live, 1, live);
        shift(&mut totals.live, self.entry.needed(), live);
        shift(&mut totals.waste, self.entry.waste(), live);
        if live.1 {
            totals.peak = totals.peak.max(totals.live + totals.pending_bytes);
        }
        self.pages
            .change(self.entry.place, from, to, &mut totals.footprint);
        if from.is_cached() != to.is_cached()
            && let Some((budget, owner)) = self.shelf.budget
        {
            budget.set_held(owner, totals.footprint.held);
        }
        self.entry.stage = to;
    }

    /// Caches a live block. With an epoch it waits for the work before that; without, it is clean.
    #[inline(always)]
    pub fn put(&mut self, epoch: Option<Epoch>, now: Time) {
        match epoch {
            Some(_) => self.change_stage(Stage::Live, Stage::Pending),
            None => self.change_stage(Stage::Live, Stage::Clean),
        }
        self.list(epoch, now);
    }

    /// Caches a live block as pending, and on no list.
    pub fn put_pending(&mut self, now: Time) {
        self.change_stage(Stage::Live, Stage::Pending);
        self.entry.freed_at = now;
    }

    #[inline(always)]
    pub fn mark_spent(&mut self) {
        self.entry.is_spent = true;
    }

    /// Returns a block to the lists after it was taken off them and not released.
    pub fn put_back(&mut self) {
        let is_pending = self.entry.stage == Stage::Pending;
        self.list(is_pending.then(fence::now), coarse_time());
    }

    /// As [`Self::put_back`], for a block that must not be reused.
    pub fn put_back_spent(&mut self) {
        self.mark_spent();
        self.put_back();
    }

    #[inline(always)]
    fn list(&mut self, epoch: Option<Epoch>, now: Time) {
        self.entry.freed_at = now;
        let Some(epoch) = epoch else {
            return self.bin.clean.push_back(self.index);
        };
        if self.entry.is_spent {
            return self.shelf.spent.push_back(self.index);
        }
        let waiting = &mut self.shelf.waiting;
        // Threads come here out of order, and the last epoch must cover those before it.
        let epoch = waiting.back().map_or(epoch, |&(_, last)| last.max(epoch));
        waiting.push_back((self.index, epoch));
    }

    /// Makes a pending block clean. Its work must have ended, and it must be on no list.
    pub fn push_clean(&mut self) {
        self.change_stage(Stage::Pending, Stage::Clean);
        self.bin.clean.push_back(self.index);
    }
}
