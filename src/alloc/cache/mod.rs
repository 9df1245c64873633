//! The one cache of whole blocks. Each kind of memory has an instance, with a small [`Backend`].
//!
//! The policy is the same for all of them:
//! - Nothing is kept until the program has allocated after a free (`demand.rs`).
//! - A request takes the closest fit, up to twice its size, while the live blocks' waste is small.
//! - Live and cached blocks together pass the program's own peak by a quarter at most, and the cached
//!   ones stay within the budget. Each goes once it is idle.
//!
//! A block is never split or joined, so it stays one allocation of the driver's.

mod allocate;
mod block;
mod demand;
mod pages;
mod pending;
mod release;
mod table;

use std::ops::Range;
use std::sync::OnceLock;

pub use block::{Block, BlockRequest, Fit, Taken};
pub use demand::Demand;
pub use pages::{ALIGNMENT, bytes_taken};
pub use pending::Fate;
pub use table::Usage;
use table::{Account, Slot, Table};

use crate::base::clock::coarse_time;
use crate::base::config::{Keep, settings};
use crate::base::error::Result;
use crate::base::sync::{CachePadded, Mutex, Rank, SpinGuard, SpinMutex, prefetch};
use crate::base::trace;
use crate::base::worker::{Next, Worker};
use crate::driver::pointer::{Location, MemoryType};
use crate::driver::{Context, Device, PAGE};
use crate::lifecycle::budget::Budget;
use crate::lifecycle::owner::{Freed, KeepOutcome, Memory, Registration, Store};
use crate::order::contexts::KeepAlive;
use crate::order::fence::Epoch;
use crate::registry::events::{Operation, Source, Timer};
use crate::registry::{Buffer, Kind};

/// What differs between the allocators that use a [`Cache`].
pub struct Backend {
    pub kind: Kind,
    /// Traces show the blocks under this name.
    pub source: Option<Source>,
    pub owner: &'static Registration,
    pub worker: &'static Worker,
    /// Says whether a cached block is still there, which an unseen reset could have changed.
    pub exists: fn(&Block) -> bool,
    /// Gives a block back to the driver. After a failure the block is intact.
    pub release: fn(&KeepAlive, &Block) -> Result<()>,
    /// Ends what is left of a block once the driver no longer has it.
    pub clean_up: fn(&Block),
}

impl Backend {
    #[inline(always)]
    const fn account(&self) -> Account {
        Account {
            owner: self.owner,
            is_host: matches!(self.kind, Kind::Pinned),
        }
    }

    /// The driver can give pinned and managed memory back only by waiting for the device.
    fn release_waits(&self) -> bool {
        matches!(self.kind, Kind::Pinned | Kind::Managed)
    }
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

impl Cache {
    pub const fn new(backend: Backend) -> Cache {
        let table = Table::new(backend.account());
        Cache {
            backend,
            table: CachePadded::new(SpinMutex::new(Rank::CacheTable, table)),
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
    pub fn budget(&self, device: Device) -> Option<&'static Budget> {
        self.backend.account().budget(device)
    }

    #[inline(always)]
    fn record(&self, slot: usize, range: Range<usize>, device: Device) -> Buffer {
        let memory = match self.backend.kind {
            Kind::Pinned => MemoryType::Host,
            Kind::Managed => MemoryType::Managed,
            _ => MemoryType::Device,
        };
        let location = Location { memory, device };
        Buffer::new(range, location, self.backend.kind)
            .owned(self.backend.owner.ownership(slot as u32))
    }

    #[inline(always)]
    fn has_listeners(&self) -> bool {
        trace::wants_events() || self.log.get().is_some()
    }

    #[cold]
    fn report(&self, block: Block, operation: Operation, timer: Timer) {
        if let Some(source) = self.backend.source {
            let held = block.base..block.base + block.size;
            timer.record(operation, source, block.device, &held, block.requested);
        }
        self.log.get().inspect(|log| log(&block, operation));
    }

    /// Whether [`Self::keep`] is likely to keep the block. A free asks this before it waits for the GPU,
    /// since the driver's free would wait a second time, and then for later work too.
    #[inline(always)]
    pub fn would_keep(&self, freed: &Freed, own_cap: Option<usize>, keep: Keep) -> bool {
        let (index, device) = (
            freed.slot as usize,
            freed.claim.buffer.entry.location.device,
        );
        let Some(budget) = self.budget(device) else {
            return false;
        };
        let (now, idle) = (coarse_time(), settings().cache_idle);
        let mut table = self.table();
        let mut slot = table.slot(index);
        let size = slot.block().size;
        let is_wanted = keep == Keep::Always || slot.demand().is_expected(size, now, idle);
        if is_wanted && self.has_room(&slot, budget, own_cap, keep) {
            return true;
        }
        slot.demand().note_free(size, now, idle);
        drop(table);
        let could_fit = is_wanted && budget.make_room(self.backend.owner.id(), size, own_cap);
        budget.note_release();
        could_fit
    }

    #[inline(always)]
    fn has_room(&self, slot: &Slot, budget: &Budget, own_cap: Option<usize>, keep: Keep) -> bool {
        let held = slot.held_if_cached();
        held <= budget.allowance(self.backend.owner.id(), own_cap)
            && (keep == Keep::Always || held <= slot.room_if_cached())
    }

    /// Keeps a freed block if it is likely to be asked for again, and if there is room.
    #[inline(always)]
    pub fn keep(&self, freed: Freed, terms: KeepTerms) -> KeepOutcome {
        let (index, device) = (
            freed.slot as usize,
            freed.claim.buffer.entry.location.device,
        );
        let Some(budget) = self.budget(device) else {
            return KeepOutcome::Declined;
        };
        let (now, idle) = (coarse_time(), settings().cache_idle);
        let mut table = self.table();
        let mut slot = table.slot(index);
        let size = slot.block().size;
        let freed_at = slot.demand().note_free(size, now, idle);
        let is_wanted = terms.keep == Keep::Always || slot.demand().is_expected(size, now, idle);
        let fits = is_wanted && self.has_room(&slot, budget, terms.own_cap, terms.keep);
        if !fits && !terms.is_forced {
            drop(table);
            if is_wanted {
                self.make_room(budget, index, terms.own_cap, terms.keep);
            }
            table = self.table();
            slot = table.slot(index);
            if !is_wanted || !self.has_room(&slot, budget, terms.own_cap, terms.keep) {
                budget.note_release();
                return KeepOutcome::Declined;
            }
        }
        // Marking it under the table's lock keeps this from overwriting the next owner's record. The
        // registry's lock precedes the stores below, since it would wait for their lines to leave the other core.
        freed.claim.mark_cached();
        if terms.is_spent {
            slot.mark_spent();
        }
        slot.put(terms.epoch, freed_at);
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

    /// Releases the largest blocks until the one in `slot` fits, unless it never could.
    #[cold]
    fn make_room(&self, budget: &Budget, slot: usize, own_cap: Option<usize>, keep: Keep) {
        let (owner, Block { device, size, .. }) =
            (self.backend.owner.id(), self.table().block(slot));
        let size = size.next_multiple_of(PAGE);
        budget.make_room(owner, size, own_cap);
        let is_over = |table: &mut Table| {
            table.totals(device).pending_bytes + size <= budget.allowance(owner, own_cap)
                && !self.has_room(&table.slot(slot), budget, own_cap, keep)
        };
        if is_over(&mut self.table()) {
            self.release_each(|table| is_over(table).then(|| table.pop_largest_clean(device))?);
        }
    }

    /// Drops the record of a block that the driver no longer has, and that is on no list.
    pub fn forget(&self, slot: u32) {
        let block = self.table().remove(slot as usize);
        (self.backend.clean_up)(&block);
    }
}

impl Store for Cache {
    fn shrink(&self, memory: Memory, bytes: usize) {
        match (memory, self.backend.kind == Kind::Pinned) {
            (Memory::Device(device), false) => self.shrink_to(device, bytes),
            (Memory::Host, true) => self.shrink_to(Device(0), bytes),
            _ => {}
        }
    }

    /// Cached managed memory may lie on the host, and the driver moves it there when it needs the room.
    fn cached_bytes(&self, device: Device) -> usize {
        if self.backend.release_waits() {
            return 0;
        }
        self.wait_for_releases();
        self.table().totals(device).footprint.releasable
    }

    fn context_ended(&self, context: Context) {
        let gone = self.table().remove_cached_in(context);
        for mut block in gone {
            block.requested = block.size;
            self.report(block, Operation::Release, Timer::UNTIMED);
            (self.backend.clean_up)(&block);
        }
    }

    fn maintain(&self) -> Next {
        self.release_idle()
    }
}
