//! A free's steps: whether a block is kept, and the room for it.

use super::Cache;
use super::table::{Slot, Table};
use crate::base::clock::{Time, coarse_time};
use crate::base::config::Keep;
use crate::driver::PAGE;
use crate::lifecycle::budget::Budget;
use crate::lifecycle::owner::{Freed, KeepOutcome};
use crate::order::fence::Epoch;
use crate::registry::events::Operation;

/// How a freed block may be kept.
pub struct KeepTerms {
    /// The block waits for the work before this; with `None`, that work has ended.
    pub epoch: Option<Epoch>,
    pub own_cap: Option<usize>,
    pub keep: Keep,
    /// The block is kept only until [`Cache::replace_spent`] gets to it. That needs an epoch.
    pub is_spent: bool,
    /// The driver cannot take the block now, so it stays even where there is no room.
    pub is_forced: bool,
}

impl KeepTerms {
    /// For a block whose earlier work has ended.
    #[inline(always)]
    pub fn clean(keep: Keep) -> KeepTerms {
        KeepTerms {
            epoch: None,
            own_cap: None,
            keep,
            is_spent: false,
            is_forced: false,
        }
    }
}

/// What becomes of a freed block. For a pending one, that is if it is not reused before its work ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Stays,
    /// The block stays if other blocks can make room for it.
    NeedsRoom,
    Goes,
    /// The block is released, and must not be reused meanwhile.
    Spent,
}

/// A live block may stay if it is likely to be asked for again, and if there is room.
#[inline(always)]
fn fate_of(slot: &Slot, terms: &KeepTerms, now: Time) -> Fate {
    let keeps_all = terms.keep == Keep::Always;
    let (budget, owner) = match slot.budget() {
        Some(budget) if keeps_all || slot.is_expected(now) => budget,
        _ => return Fate::Goes,
    };
    let held = slot.held_if_cached();
    let has_room = held <= budget.allowance(owner, terms.own_cap)
        && (keeps_all || held <= slot.room_if_cached());
    if has_room {
        Fate::Stays
    } else {
        Fate::NeedsRoom
    }
}

impl Cache {
    /// Whether [`Self::keep`] is likely to keep the block. A free asks this before it waits for the GPU,
    /// since the driver's free would wait a second time, and then for later work too.
    #[inline(always)]
    pub fn would_keep(&self, freed: &Freed, terms: &KeepTerms) -> bool {
        let (now, mut table) = (coarse_time(), self.table());
        let mut slot = table.slot(freed.slot as usize);
        let fate = fate_of(&slot, terms, now);
        if fate == Fate::Stays {
            return true;
        }
        slot.note_free(now);
        let (Some((budget, owner)), size) = (slot.budget(), slot.block().size) else {
            return false;
        };
        drop(table);
        let could_fit = fate == Fate::NeedsRoom && budget.make_room(owner, size, terms.own_cap);
        budget.note_release();
        could_fit
    }

    /// Keeps a freed block if it is likely to be asked for again, and if there is room.
    #[inline(always)]
    pub fn keep(&self, freed: Freed, terms: KeepTerms) -> KeepOutcome {
        let (index, now, mut table) = (freed.slot as usize, coarse_time(), self.table());
        let mut slot = table.slot(index);
        let freed_at = slot.note_free(now);
        let fate = fate_of(&slot, &terms, now);
        if fate != Fate::Stays && !terms.is_forced {
            let Some((budget, _)) = slot.budget() else {
                return KeepOutcome::Declined;
            };
            drop(table);
            if fate == Fate::NeedsRoom {
                self.make_room(budget, index, &terms, now);
            }
            table = self.table();
            slot = table.slot(index);
            if fate_of(&slot, &terms, now) != Fate::Stays {
                budget.note_release();
                return KeepOutcome::Declined;
            }
        }
        self.mark_cached(&freed, &slot);
        if terms.is_spent {
            slot.mark_spent();
        }
        slot.put(terms.epoch, freed_at);
        let was_scheduled = std::mem::replace(&mut table.is_scheduled, true);
        drop(table);
        if !was_scheduled {
            self.backend.worker.request();
        }
        KeepOutcome::Kept
    }

    /// Marking a block under the table's lock keeps this from overwriting the next owner's record. Call this
    /// before the table's own stores, since the registry's lock would wait for their lines to leave the other core.
    #[inline(always)]
    fn mark_cached(&self, freed: &Freed, slot: &Slot) {
        freed.claim.mark_cached();
        if self.has_listeners() {
            self.report(*slot.block(), Operation::FreeToCache, freed.timer);
        }
    }

    /// Releases the largest blocks until the one in `slot` fits, unless it never could.
    #[cold]
    fn make_room(&self, budget: &Budget, slot: usize, terms: &KeepTerms, now: Time) {
        let (owner, block) = (self.backend.owner.id(), self.table().block(slot));
        let size = block.size.next_multiple_of(PAGE);
        budget.make_room(owner, size, terms.own_cap);
        let is_over = |table: &mut Table| {
            table.totals(block.device).pending_bytes + size
                <= budget.allowance(owner, terms.own_cap)
                && fate_of(&table.slot(slot), terms, now) == Fate::NeedsRoom
        };
        self.release_largest(block.device, is_over);
    }

    /// Keeps a block that is freed in stream order as pending, whatever the budget says, and gives its fate. The
    /// back end lists it, and says when its work has ended. Only the table's lock and the registry's are taken.
    /// The caller must call [`Self::schedule`] next.
    pub fn keep_pending(&self, freed: &Freed, keep: Keep) -> Fate {
        let (now, mut table) = (coarse_time(), self.table());
        let mut slot = table.slot(freed.slot as usize);
        let freed_at = slot.note_free(now);
        let fate = fate_of(&slot, &KeepTerms::clean(keep), now);
        self.mark_cached(freed, &slot);
        slot.put_pending(freed_at);
        fate
    }

    /// Wakes the background thread if it would not look again by itself, or not soon enough.
    pub fn schedule(&self, is_urgent: bool) {
        let was_scheduled = std::mem::replace(&mut self.table().is_scheduled, true);
        if is_urgent || !was_scheduled {
            self.backend.worker.request();
        }
    }
}
