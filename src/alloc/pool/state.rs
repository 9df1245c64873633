//! What the pool knows beyond its cache's table, under one lock. This file makes no driver call.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use slab::Slab;

use super::order::{FENCED, Free, Order, READY, StreamId};
use crate::alloc::cache::Fate;
use crate::base::sync::{Map, Rank, SpinGuard, SpinMutex, new_map};
use crate::driver::stream::{Lane, LastingEvent};
use crate::driver::{Context, Device, LARGEST_SMALL, PAGE, Pool};
use crate::order::fence::Epoch;

/// Names a pool that gpumem serves. Unlike the pool's handle, an id is never reused.
pub type PoolId = u64;

/// The work that a freed block waits for.
#[derive(Debug, Clone, Copy)]
pub enum After {
    Nothing,
    /// The block's event was recorded on this stream.
    Event(Lane, LastingEvent),
    /// No event could be recorded, so all work from before this epoch must end. Only the stream that
    /// is named may reuse the block sooner.
    Fence(Option<StreamId>, Epoch),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Live,
    Pending(Free, Fate),
    /// The block is clean in the cache, for any stream and pool.
    Spare,
    /// The block is in no counter, since it is new or on its way back to the driver.
    Unused,
}

pub struct PoolBlock {
    /// The block's place in the cache's table.
    pub slot: usize,
    pub size: usize,
    pub requested: usize,
    pub device: Device,
    pub context: Context,
    /// The pool of the block's present owner, or of its last.
    pub pool: PoolId,
    pub stage: Stage,
    /// The work to wait for. While the block is live, this is still the work of its last owner.
    pub after: After,
    pub event: Option<LastingEvent>,
    pub is_sent: bool,
    pub has_been_freed: bool,
}

#[derive(Default)]
pub struct ServedPool {
    pub device: Device,
    /// The pool's `maxSize`.
    pub limit: Option<usize>,
    pub threshold: usize,
    /// The bytes that the program asked for in its live blocks.
    pub used: usize,
    /// The bytes that the pool's live and pending blocks take.
    pub held: usize,
    pub spare: usize,
    /// What the driver's pool would reserve for the same blocks: their peak, which a wait for the GPU lowers
    /// to the release threshold. The blocks themselves may have gone back.
    pub floor: usize,
    /// The peaks of used and of reserved bytes since blocks last went back to the driver.
    pub most: [usize; 2],
    /// The earlier peaks of the same two counters, with the driver's own pool included.
    pub joint_most: [usize; 2],
}

impl ServedPool {
    /// The bytes of the pool's blocks, with as many spare ones as its release threshold covers.
    pub fn reserved(&self) -> usize {
        self.held + self.spare.min(self.threshold.saturating_sub(self.held))
    }

    /// The used and the reserved bytes of gpumem's own blocks, of which [`Self::most`] has the peaks.
    pub fn levels(&self) -> [usize; 2] {
        [self.used, self.reserved().next_multiple_of(PAGE)]
    }

    /// The reserved bytes that the program reads, if the driver's part of the pool reserves `drivers` bytes.
    pub fn reserved_counter(&self, drivers: usize) -> usize {
        (self.held + drivers).max(self.floor).next_multiple_of(PAGE)
    }
}

pub struct PoolState {
    /// A block's key is its handle in the cache.
    pub blocks: Slab<PoolBlock>,
    pub order: Order,
    /// The served pools, without those that the program has destroyed.
    pub pools: Map<PoolId, ServedPool>,
    pub ids: Map<Pool, PoolId>,
    pub last_id: PoolId,
    /// For each device, the sum of [`tail`] over its live blocks.
    pub tails: Map<Device, usize>,
    /// The events of released blocks, kept for new ones, since an event ends only with its context.
    pub idle_events: Map<Context, Vec<LastingEvent>>,
}

static STATE: SpinMutex<PoolState> = SpinMutex::new(
    Rank::PoolState,
    PoolState {
        blocks: Slab::new(),
        order: Order::new(),
        pools: new_map(),
        ids: new_map(),
        last_id: 0,
        tails: new_map(),
        idle_events: new_map(),
    },
);
/// The number of pending blocks that should not simply stay in the cache once their work has ended.
static LEAVING: AtomicUsize = AtomicUsize::new(0);

static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// Whether the pool has ever had a request to serve.
#[inline(always)]
pub fn is_in_use() -> bool {
    IS_IN_USE.load(Relaxed)
}

pub fn begin_use() {
    IS_IN_USE.store(true, Relaxed);
}

#[inline]
pub fn state() -> SpinGuard<'static, PoolState> {
    STATE.lock()
}

#[inline(always)]
pub fn is_any_leaving() -> bool {
    LEAVING.load(Relaxed) > 0
}

/// The part of a page that a block of `size` bytes wastes on a request, and the driver's pool would use.
pub fn tail(requested: usize, size: usize) -> usize {
    match size > LARGEST_SMALL {
        true => requested.next_multiple_of(PAGE) - requested,
        false => PAGE % size / (PAGE / size),
    }
}

impl PoolState {
    pub fn pool(&mut self, handle: Pool) -> Option<&mut ServedPool> {
        self.pools.get_mut(self.ids.get(&handle)?)
    }

    /// Drops what the thresholds of `device` would keep. The driver's pool gives that up when the process needs it.
    pub fn give_up_thresholds(&mut self, device: Device) {
        for pool in self.pools.values_mut().filter(|it| it.device == device) {
            pool.floor = 0;
        }
    }

    /// Changes a block's stage, and every counter with it. Nothing else may change a stage.
    pub fn set_stage(&mut self, key: usize, stage: Stage) {
        if let Stage::Pending(free, _) = self.blocks[key].stage {
            self.order.remove(free);
        }
        self.count(key, usize::wrapping_sub);
        self.blocks[key].stage = stage;
        self.count(key, usize::wrapping_add);
    }

    fn count(&mut self, key: usize, change: fn(usize, usize) -> usize) {
        let block = &self.blocks[key];
        let (used, held, spare) = match block.stage {
            Stage::Live => (block.requested, block.size, 0),
            Stage::Pending(..) => (0, block.size, 0),
            Stage::Spare => (0, 0, block.size),
            Stage::Unused => return,
        };
        if block.stage == Stage::Live {
            let tails = self.tails.entry(block.device).or_default();
            *tails = change(*tails, tail(block.requested, block.size));
        } else if matches!(block.stage, Stage::Pending(_, fate) if fate != Fate::Stays) {
            LEAVING.store(change(LEAVING.load(Relaxed), 1), Relaxed);
        }
        if let Some(pool) = self.pools.get_mut(&block.pool) {
            pool.used = change(pool.used, used);
            pool.held = change(pool.held, held);
            pool.spare = change(pool.spare, spare);
        }
    }

    /// Gives the block to a new owner in `pool`.
    pub fn hand_out(&mut self, key: usize, pool: PoolId, requested: usize) {
        self.set_stage(key, Stage::Unused);
        (self.blocks[key].pool, self.blocks[key].requested) = (pool, requested);
        self.set_stage(key, Stage::Live);
        if let Some(pool) = self.pools.get_mut(&pool) {
            pool.floor = pool.reserved_counter(0);
            let now = pool.levels();
            pool.most = [0, 1].map(|it| pool.most[it].max(now[it]));
        }
    }

    /// Queues a freed block behind the work that its `after` names.
    pub fn make_pending(&mut self, key: usize, fate: Fate) {
        let (queue, stream) = match self.blocks[key].after {
            After::Nothing => (READY, None),
            After::Event(lane, _) => (lane.id, Some(lane.id)),
            After::Fence(stream, _) => (FENCED, stream),
        };
        let reuser = stream.filter(|_| fate != Fate::Spent);
        let free = self.order.add(queue, reuser, key, self.blocks[key].size);
        self.set_stage(key, Stage::Pending(free, fate));
    }

    /// Drops the record of a block that the driver no longer has.
    pub fn remove(&mut self, key: usize) {
        self.set_stage(key, Stage::Unused);
        let block = self.blocks.remove(key);
        (self.idle_events.entry(block.context).or_default()).extend(block.event);
    }
}
