//! What the caches of whole blocks share: keeping, reusing and releasing them within the budget.

mod demand;
mod pages;
mod release;
mod table;

use std::sync::OnceLock;

pub use demand::Demand;
pub use pages::LARGEST_SMALL;
pub use table::{Block, Key, Usage};
use table::{Slot, Table};

use crate::base::clock::{Time, coarse_time};
use crate::base::config::{Keep, settings};
use crate::base::error::Result;
use crate::base::sync::{CachePadded, Mutex, Rank, SpinGuard, SpinMutex, prefetch};
use crate::base::trace;
use crate::base::worker::Worker;
use crate::driver::pointer::Location;
use crate::driver::{Context, Device, PAGE};
use crate::lifecycle::budget::{self, Budget};
use crate::lifecycle::owner::{Freed, KeepOutcome, Registration};
use crate::lifecycle::pressure;
use crate::order::contexts::KeepAlive;
use crate::order::fence::Epoch;
use crate::registry::events::{Operation, Timer};
use crate::registry::{self, Buffer, Kind};

/// What differs between the allocators that use a [`Cache`].
pub struct Backend {
    pub kind: Kind,
    pub owner: &'static Registration,
    pub worker: &'static Worker,
    /// Says whether a cached block is still there, which an unseen reset could have changed.
    pub exists: fn(&Block) -> bool,
    /// Gives a block back without waiting for the GPU. After a failure the block is intact.
    pub release: fn(&KeepAlive, &Block) -> Result<()>,
}

pub struct Cache {
    backend: Backend,
    /// It is never held across a driver call, so a warm call waits for no background work.
    table: CachePadded<SpinMutex<Table>>,
    /// It is held while blocks are released, so that an allocation that needs the room can wait.
    releasing: Mutex<()>,
    /// It is told of each event, after the trace.
    pub log: OnceLock<fn(&Block, Operation)>,
}

/// A live block on its way to [`Cache::hand_out`].
#[derive(Clone, Copy)]
pub struct Taken {
    pub slot: usize,
    pub base: usize,
}

impl From<Slot<'_>> for Taken {
    #[inline(always)]
    fn from(slot: Slot) -> Taken {
        Taken {
            slot: slot.index,
            base: slot.block().base,
        }
    }
}

/// How a freed block may be kept.
pub struct Terms {
    /// The block waits for the work before this; with `None`, that work has ended.
    pub epoch: Option<Epoch>,
    pub own_cap: Option<usize>,
    pub keep: Keep,
    /// The block is kept only until [`Cache::replace_spent`] gets to it. That needs an epoch.
    pub is_spent: bool,
}

impl Cache {
    pub const fn new(backend: Backend) -> Cache {
        Cache {
            backend,
            table: CachePadded(SpinMutex::new(Rank::CacheTable, Table::new())),
            releasing: Mutex::new(Rank::CacheRelease, ()),
            log: OnceLock::new(),
        }
    }

    #[inline(always)]
    pub fn table(&self) -> SpinGuard<'_, Table> {
        self.table.lock()
    }

    #[inline(always)]
    pub fn prefetch(&self) {
        prefetch(&self.table);
    }

    #[inline(always)]
    fn publish(&self, device: Device, pinned: usize) {
        if let Some(budget) = budget::of(device) {
            budget.set_pinned(self.backend.owner.id(), pinned);
        }
    }

    #[inline(always)]
    fn record(
        &self,
        Taken { slot, base }: Taken,
        size: usize,
        device: Device,
        context: Option<Context>,
    ) -> Buffer {
        let buffer = Buffer::new(base..base + size, Location::on(device), self.backend.kind);
        buffer
            .in_context(context)
            .owned(self.backend.owner.ownership(slot as u32))
    }

    #[inline(always)]
    fn has_listeners(&self) -> bool {
        trace::is_on() || self.log.get().is_some()
    }

    #[cold]
    fn report(&self, block: Block, operation: Operation, timer: Timer) {
        if let Some(source) = self.backend.kind.trace_source() {
            let held = block.base..block.base + block.size;
            timer.record(operation, source, block.device, &held, block.requested);
        }
        self.log.get().inspect(|log| log(&block, operation));
    }

    /// Takes a clean block of at least `size` bytes. The caller passes it on to [`Self::hand_out`].
    #[inline(always)]
    pub fn take<'a>(
        &self,
        table: &'a mut Table,
        key: Key,
        size: usize,
        requested: usize,
    ) -> Option<Slot<'a>> {
        let slot = table.take(key, size, requested)?;
        self.publish(key.device, slot.pinned());
        Some(slot)
    }

    /// Adds a block that the driver has just made. The caller passes it on to [`Self::hand_out`].
    pub fn add(&self, key: Key, block: Block) -> Taken {
        let (slot, base) = (self.table().add(key, block), block.base);
        Taken { slot, base }
    }

    /// Says whether the request shows that its block is likely to be reused.
    pub fn note_miss(&self, key: Key) -> bool {
        let (now, idle) = (coarse_time(), settings().cache_idle);
        self.table().note_miss(key, now, idle)
    }

    /// Records the first `visible` bytes of a live block as the program's buffer. If the registry
    /// is full, the cache forgets the block and gives it to the caller.
    #[inline(always)]
    pub fn hand_out(
        &self,
        key: Key,
        taken: Taken,
        visible: usize,
        operation: Operation,
        timer: Timer,
    ) -> Result<(), Block> {
        if registry::insert(&self.record(taken, visible, key.device, key.context)).is_err() {
            return Err(self.table().remove(taken.slot));
        }
        if self.has_listeners() {
            let block = self.table().block(taken.slot);
            self.report(block, operation, timer);
        }
        Ok(())
    }

    /// Keeps a freed block if it is likely to be asked for again, and if the budget has room.
    #[inline(always)]
    pub fn keep(&self, freed: Freed, terms: Terms) -> KeepOutcome {
        let (index, device) = (
            freed.slot as usize,
            freed.claim.buffer.entry.location.device,
        );
        let Some(budget) = budget::of(device) else {
            return KeepOutcome::Declined;
        };
        let (now, idle, owner) = (
            coarse_time(),
            settings().cache_idle,
            self.backend.owner.id(),
        );
        let mut table = self.table();
        let mut slot = table.slot(index);
        let is_wanted = terms.keep == Keep::Always || slot.demand().is_expected(now, idle);
        if !is_wanted || slot.pinned_if_cached() > budget.allowance(owner, terms.own_cap) {
            drop(table);
            if is_wanted {
                self.make_room(budget, index, terms.own_cap);
            }
            table = self.table();
            slot = table.slot(index);
            if !is_wanted || slot.pinned_if_cached() > budget.allowance(owner, terms.own_cap) {
                slot.demand().note_release(now, idle);
                budget.note_release();
                return KeepOutcome::Declined;
            }
        }
        // The table is locked, or the block's next owner could come first. The registry's lock
        // precedes the stores below, since it would wait for their lines to leave the other core.
        freed.claim.mark_cached();
        slot.demand().note_keep();
        if terms.is_spent {
            slot.mark_spent();
        }
        slot.put(terms.epoch, now);
        budget.set_pinned(owner, slot.pinned());
        if self.has_listeners() {
            self.report(*slot.block(), Operation::FreeToCache, freed.timer);
        }
        let was_scheduled = std::mem::replace(&mut table.is_scheduled, true);
        drop(table);
        if !was_scheduled {
            self.backend.worker.request();
        }
        KeepOutcome::Kept
    }

    /// Releases older blocks until the one in `slot` fits, unless it never could.
    #[cold]
    fn make_room(&self, budget: &Budget, slot: usize, own_cap: Option<usize>) {
        let (owner, Block { device, size, .. }) =
            (self.backend.owner.id(), self.table().block(slot));
        let size = size.next_multiple_of(PAGE);
        budget.make_room(owner, size, own_cap);
        let is_over = |table: &mut Table| {
            let allowance = budget.allowance(owner, own_cap);
            table.totals(device).pending_bytes + size <= allowance
                && table.slot(slot).pinned_if_cached() > allowance
        };
        if is_over(&mut self.table()) {
            self.release_each(|table| {
                is_over(table).then(|| table.pop_clean_since(device, Time::MAX))?
            });
        }
    }

    /// Call this before the first block on `device`. It fails where nothing can be cached.
    pub fn prepare(&self, device: Device) -> Result<()> {
        budget::prepare()?;
        pressure::let_neighbours_ask(device);
        Ok(())
    }

    pub fn forget(&self, slot: u32) {
        self.table().remove(slot as usize);
    }

    pub fn releasable_bytes(&self, device: Device) -> usize {
        self.table().totals(device).footprint.releasable
    }

    /// The context's cached blocks have gone with it.
    pub fn forget_cached_in(&self, context: Context) {
        let mut table = self.table();
        for mut block in table.remove_cached_in(context) {
            self.publish(block.device, table.totals(block.device).footprint.pinned);
            block.requested = block.size;
            self.report(block, Operation::Release, Timer::UNTIMED);
        }
    }
}
