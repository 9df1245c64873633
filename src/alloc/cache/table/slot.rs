//! One block's changes of stage, and the counts that follow them.

use super::{Account, Bin, BlockRecord, Shelf, Stage};
use crate::alloc::cache::block::{Block, Taken};
use crate::alloc::cache::demand::Demand;
use crate::alloc::cache::pages::{Pages, Use};
use crate::base::clock::Time;
use crate::base::sync::address_of;
use crate::order::fence::Epoch;
use crate::registry::events::Operation;

/// A borrow of one block, and of every count and list that changes with its stage.
pub struct Slot<'a> {
    pub index: usize,
    pub(super) entry: &'a mut BlockRecord,
    pub(super) bin: &'a mut Bin,
    pub(super) shelf: &'a mut Shelf,
    pub(super) pages: &'a mut Pages,
    pub(super) account: &'a Account,
}

impl Slot<'_> {
    #[inline(always)]
    pub fn block(&self) -> &Block {
        &self.entry.block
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

    #[inline(always)]
    pub fn demand(&mut self) -> &mut Demand {
        &mut self.shelf.demand
    }

    /// The bytes that the cache holds on the block's device.
    #[inline(always)]
    pub fn held(&self) -> usize {
        self.shelf.totals.footprint.held
    }

    /// The bytes that would be held if this live block were cached too.
    #[inline(always)]
    pub fn held_if_cached(&self) -> usize {
        self.held() + self.pages.cost(self.entry.place)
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

    /// Changes the block's stage and every count with it, the budget's too. `None` stands for a block that is not in the table.
    #[inline(always)]
    pub(super) fn change_stage(&mut self, from: Option<Stage>, to: Option<Stage>) {
        let (totals, size) = (&mut self.shelf.totals, self.entry.block.size);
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
        shift(&mut totals.live, self.entry.needed(), live);
        shift(&mut totals.waste, self.entry.waste(), live);
        if live.1 {
            totals.peak = totals.peak.max(totals.live + totals.pending_bytes);
        }
        if was != is {
            self.pages
                .change(self.entry.place, was, is, &mut totals.footprint);
        }
        if cached.0 != cached.1
            && let Some(budget) = self.account.budget(self.entry.block.device)
        {
            budget.set_held(self.account.owner.id(), totals.footprint.held);
        }
        self.entry.stage = to.unwrap_or(self.entry.stage);
    }

    /// Caches a live block. With an epoch it waits for the work before that; without, it is clean.
    #[inline(always)]
    pub fn put(&mut self, epoch: Option<Epoch>, now: Time) {
        match epoch {
            Some(_) => self.change_stage(Some(Stage::Live), Some(Stage::Pending)),
            None => self.change_stage(Some(Stage::Live), Some(Stage::Clean)),
        }
        self.list(epoch, now);
    }

    /// Caches a live block as pending, and on no list.
    pub fn put_pending(&mut self, now: Time) {
        self.change_stage(Some(Stage::Live), Some(Stage::Pending));
        self.entry.freed_at = now;
    }

    #[inline(always)]
    pub fn mark_spent(&mut self) {
        self.entry.is_spent = true;
    }

    /// Returns a block to the lists after it was taken off them and not released.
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
            return self.shelf.spent.push_back(self.index);
        }
        let waiting = &mut self.shelf.waiting;
        // Threads come here out of order, and the last epoch must cover those before it.
        let epoch = waiting.back().map_or(epoch, |&(_, last)| last.max(epoch));
        waiting.push_back((self.index, epoch));
    }

    /// Makes a pending block clean. Its work must have ended, and it must be on no list.
    pub fn push_clean(&mut self) {
        self.change_stage(Some(Stage::Pending), Some(Stage::Clean));
        self.bin.clean.push_back(self.index);
    }
}
