//! Chooses the cached block that serves a request, and makes it live.

use slab::Slab;

use super::{Bin, BlockRecord, Slot, Table};
use crate::alloc::cache::block::{BinKey, BlockRequest};
use crate::alloc::cache::pages::{Pages, Stage, bytes_taken};
use crate::base::sync::{address_of, prefetch_pair};
use crate::driver::Device;

/// A request looks at this many of a bin's newest blocks.
const SEARCH_DEPTH: usize = 8;
/// Oversized blocks leave the waste limit divided by this to the pages that small blocks keep.
const SCATTER_DIVISOR: usize = 8;

impl BlockRecord {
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
pub(super) fn address_beside(entries: &Slab<BlockRecord>, known: usize, other: usize) -> usize {
    let distance = other
        .wrapping_sub(known)
        .wrapping_mul(size_of::<BlockRecord>());
    address_of(&entries[known]).wrapping_add(distance)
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

impl Table {
    /// Makes a clean block of the request's own bin live again, if that keeps the waste of all live blocks
    /// within the budget's limit.
    #[inline(always)]
    pub fn take(&mut self, request: &BlockRequest) -> Option<Slot<'_>> {
        let key = request.key;
        let last = self.bins.get(self.last_bin);
        if last.is_none_or(|bin| bin.key != key) {
            self.last_bin = self.find_bin(key)?;
        }
        let wanted = self.wanted(request, self.waste_limit(key.device)?);
        let index = self.pop_fitting(self.last_bin, wanted)?;
        Some(self.make_live(index, Stage::Clean, request.size))
    }

    #[inline(always)]
    fn waste_limit(&self, device: Device) -> Option<usize> {
        let (budget, _) = self.shelf(device)?.budget?;
        Some(budget.waste_limit)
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
        let mut wanted = self.wanted(request, self.waste_limit(key.device)?);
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
}
