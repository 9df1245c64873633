//! Blocks that are freed in stream order. The back end lists them, and says when their work has ended.

use super::Cache;
use crate::base::clock::{Time, coarse_time};
use crate::base::config::{Keep, settings};
use crate::driver::Device;
use crate::lifecycle::owner::Freed;
use crate::order::fence;
use crate::registry::events::Operation;

/// What becomes of a pending block that is not reused before its work ends.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Stays,
    /// The block stays if other blocks can make room for it.
    NeedsRoom,
    Goes,
    /// The block is released, and must not be reused meanwhile.
    Spent,
}

impl Cache {
    /// Keeps a freed block as pending, whatever the budget says, and gives its fate. Only the table's lock
    /// and the registry's are taken. The caller must call [`Self::schedule`] next.
    pub fn keep_pending(&self, freed: &Freed, keep: Keep) -> Fate {
        let (now, idle) = (coarse_time(), settings().cache_idle);
        let mut table = self.table();
        let mut slot = table.slot(freed.slot as usize);
        let (size, device) = (slot.block().size, slot.block().device);
        let freed_at = slot.demand().note_free(size, now, idle);
        let is_wanted = keep == Keep::Always || slot.demand().is_expected(size, now, idle);
        let fate = match self.budget(device) {
            Some(budget) if is_wanted && self.has_room(&slot, budget, None, keep) => Fate::Stays,
            Some(_) if is_wanted => Fate::NeedsRoom,
            _ => Fate::Goes,
        };
        if self.has_listeners() {
            self.report(*slot.block(), Operation::FreeToCache, freed.timer);
        }
        freed.claim.mark_cached();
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

    /// Ends a block's wait, and says whether the block stays. If not, [`Self::settle`] releases it.
    pub fn end_pending(&self, slot: usize, fate: Fate) -> bool {
        let mut table = self.table();
        let (mut slot, stays) = (
            table.slot(slot),
            matches!(fate, Fate::Stays | Fate::NeedsRoom),
        );
        if stays {
            slot.push_clean();
        } else {
            slot.mark_spent();
            slot.put_back(fence::now(), coarse_time());
        }
        stays
    }

    /// Releases the blocks that are not to stay, and the clean ones that there is no room for.
    pub fn settle(&self, device: Device, keep: Keep) {
        self.release_each(|table| table.pop_spent_since(device, Time::MAX));
        let (owner, totals) = (self.backend.owner.id(), self.table().totals(device));
        if let Some(budget) = self.budget(device).filter(|_| totals.footprint.held > 0) {
            budget.make_room(owner, 0, None);
            let room = match keep {
                Keep::Always => usize::MAX,
                _ => totals.room_after(0),
            };
            self.shrink_to(device, room.min(budget.allowance(owner, None)));
        }
    }
}
