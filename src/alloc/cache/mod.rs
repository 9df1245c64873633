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
mod keep;
mod pages;
mod release;
mod table;

use std::ops::Range;
use std::sync::OnceLock;

pub use block::{Block, BlockRequest, Fit, Taken};
pub use demand::Demand;
pub use keep::{Fate, KeepTerms};
pub use pages::{ALIGNMENT, bytes_taken};
pub use table::Usage;
use table::{Account, Table};

use crate::base::error::Result;
use crate::base::sync::{CachePadded, Mutex, Rank, SpinGuard, SpinMutex, prefetch};
use crate::base::trace;
use crate::base::worker::{Next, Worker};
use crate::driver::pointer::{self, Location, MemoryType};
use crate::driver::{Context, Device};
use crate::lifecycle::budget::Budget;
use crate::lifecycle::owner::{Memory, Registration, Store};
use crate::order::contexts::KeepAlive;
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

    /// Asks the driver whether it has lost the live block in `slot`, to a call that went unseen.
    #[cold]
    pub fn has_gone_unseen(&self, slot: usize) -> Result<bool> {
        let block = self.table().block(slot);
        Ok(pointer::buffer_id(block.base)? != Some(block.driver_id))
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
