//! An allocation's steps: a block is taken or added, and then handed out.

use super::block::{BinKey, Block, BlockRequest, Taken};
use super::table::Slot;
use super::{Cache, bytes_taken};
use crate::base::clock::coarse_time;
use crate::base::config::{Keep, settings};
use crate::base::error::Result;
use crate::driver::pointer;
use crate::lifecycle::{budget, pressure};
use crate::order::contexts;
use crate::registry::events::Operation;
use crate::registry::{self, Full, Kind};

impl Cache {
    /// Takes a clean block of the request's own bin.
    #[inline(always)]
    pub fn take(&self, request: &BlockRequest) -> Option<Taken> {
        self.table().take(request).map(Slot::hit)
    }

    /// As [`Self::take`], where a block of a larger bin will do.
    #[inline(always)]
    pub fn take_closest(&self, request: &BlockRequest) -> Option<Taken> {
        self.take(request)
            .or_else(|| self.table().take_closest(request).map(Slot::hit))
    }

    /// Call this before the driver makes a block. It releases the blocks that would then be beyond the
    /// program's peak, and gives the new block's size. It fails where nothing can be cached.
    #[cold]
    pub fn note_miss(&self, request: &BlockRequest, keep: Keep) -> Option<usize> {
        let (device, size) = (request.key.device, request.roomy);
        budget::prepare().ok()?;
        if !self.backend.release_waits() {
            pressure::let_neighbours_ask(device);
        }
        if let Some(context) = request.key.context {
            contexts::own_stream(&contexts::keep_alive_soon()?, context).ok()?;
        }
        let (now, idle) = (coarse_time(), settings().cache_idle);
        let is_expected = self.table().note_miss(device, size, now, idle);
        if keep == Keep::Reused {
            let room = self.table().totals(device).room_after(bytes_taken(size));
            self.shrink_to(device, room);
        }
        let is_for_reuse = is_expected || keep == Keep::Always;
        Some(if is_for_reuse { size } else { request.least })
    }

    /// Adds a block that the driver has just made. The caller passes it on to [`Self::hand_out`].
    pub fn add(&self, key: BinKey, block: Block) -> Taken {
        Taken {
            slot: self.table().add(key, block),
            base: block.base,
            operation: Operation::AllocateMiss,
        }
    }

    /// Adds and hands out the `size` bytes at `base`, which the driver has just made in a context.
    #[cold]
    pub fn adopt(
        &self,
        mut request: BlockRequest,
        base: usize,
        size: usize,
        handle: u64,
    ) -> Option<Taken> {
        // The driver says which context owns the block, since a free must wait for that very context.
        let found = pointer::attributes(base).ok().flatten();
        let key = &mut request.key;
        key.context = found.as_ref().and_then(|it| it.context).or(key.context);
        let block = Block {
            base,
            size,
            requested: request.size,
            device: key.device,
            context: key.context,
            driver_id: found.map_or(0, |it| it.buffer_id),
            handle,
        };
        let taken = self.add(request.key, block);
        self.budget(block.device)
            .inspect(|it| it.note_allocation(size));
        self.hand_out(&request, taken).ok()
    }

    /// Records a live block as the program's buffer. If the registry is full, the block is released.
    #[inline(always)]
    pub fn hand_out(&self, request: &BlockRequest, taken: Taken) -> Result<Taken, Full> {
        // As in NCCL, a buffer from `ncclMemAlloc` is its whole block.
        let visible = match self.backend.kind {
            Kind::Nccl => request.least,
            _ => request.size,
        };
        let record = self.record(
            taken.slot,
            taken.base..taken.base + visible,
            request.key.device,
        );
        if let Err(full) = registry::insert(&record.in_context(request.key.context)) {
            self.discard(taken.slot);
            return Err(full);
        }
        if self.has_listeners() {
            let block = self.table().block(taken.slot);
            self.report(block, taken.operation, request.timer);
        }
        Ok(taken)
    }
}
