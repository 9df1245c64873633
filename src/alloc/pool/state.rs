//! The pools, their chunks and blocks, and the streams, under one lock. It calls no driver.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::*};

use slab::Slab;

use super::lane::{Facts, Lane};
use super::pieces::{ChunkId, Group, LaneId, Pending, PieceId, Pieces};
use super::slack::{ChunkSlack, Fit, Slack, SlackWaits};
use super::spares::{Memory, Spares};
use super::turnover::{Sweep, Turnover};
use crate::base::sync::{CachePadded, Map, Rank, SpinGuard, SpinMutex, new_map};
use crate::driver::{Device, Pool};
use crate::order::fence::{self, Epoch};

/// Requests up to each of these sizes, and larger ones, have chunks of their own. So a small block
/// that lives long cannot keep a large chunk from going back.
const TIERS: [usize; 2] = [1 << 20, 1 << 30];

pub type PoolId = usize;

pub struct ServedPool {
    pub device: Device,
    pub groups: [Group; TIERS.len() + 1],
    /// The most that it may hand out.
    pub limit: usize,
    pub threshold: usize,
    pub peers: Vec<Device>,
    pub is_destroyed: bool,
    pub used: Counter,
    pub reserved: Counter,
    /// The most that it has reserved and not been told to give back. The driver would still have it.
    pub most_reserved: usize,
    /// Its chunks that have no live block.
    pub vacant: usize,
    pub turnover: Turnover,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Counter {
    pub now: usize,
    pub high: usize,
}

impl Counter {
    #[inline]
    fn add(&mut self, bytes: usize) {
        self.now += bytes;
        self.high = self.high.max(self.now);
    }
}

impl ServedPool {
    #[inline]
    pub fn group_for(&self, size: usize) -> Group {
        self.groups[TIERS.iter().filter(|&&most| size > most).count()]
    }

    pub fn surplus(&self) -> usize {
        self.reserved.now.saturating_sub(self.used.high)
    }

    pub fn has_excess(&self) -> bool {
        self.vacant > 0 && self.reserved.now > self.threshold
    }
}

pub struct Chunk {
    pub memory: Memory,
    pub pool: PoolId,
    pub first: PieceId,
    pub live: usize,
    pub is_transient: bool,
    slack: ChunkSlack,
}

impl Chunk {
    /// The slack that a block of `size` bytes would add.
    #[inline]
    fn more_slack(&self, size: usize) -> usize {
        self.slack
            .more(size, self.memory.range.len(), self.live == 0)
    }

    #[inline]
    fn may_take(&self, size: usize, fit: Fit, slack: &[Slack]) -> bool {
        let (more, device) = (self.more_slack(size), self.memory.device);
        more == 0 || fit.allows(|| more <= slack[device.0 as usize].room(device))
    }
}

/// A live allocation of the program's.
#[derive(Clone, Copy)]
struct Block {
    piece: PieceId,
    requested: usize,
}

/// A block whose free has begun. Its piece is still taken.
pub struct Claimed {
    pub piece: PieceId,
    pub range: Range<usize>,
    pub requested: usize,
    pub device: Device,
    /// Its chunk's range, if that has no other live block.
    pub vacated: Option<Range<usize>>,
    /// The background thread must be woken, to release that chunk once it is idle.
    pub needs_worker: bool,
    /// What its pool had in use, with this block.
    pub pool_used: usize,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Counts {
    pub hits: u64,
    pub misses: u64,
}

pub struct State {
    pub pools: Slab<ServedPool>,
    pub by_handle: Map<Pool, PoolId>,
    pub chunks: Slab<Chunk>,
    /// All memory that has not gone back to the driver, by its start.
    pub held: BTreeMap<usize, Memory>,
    pub pieces: Pieces,
    blocks: Map<usize, Block>,
    pub lanes: Map<LaneId, Lane>,
    /// With this many lanes, it is time to forget those that hold nothing.
    pub most_lanes: usize,
    /// A wait for the lanes has timed out, and none has passed a free since.
    pub is_stalled: bool,
    pub slack_waits: SlackWaits,
    /// By device.
    slack: Vec<Slack>,
    pub spares: Spares,
    /// The background thread will look at the spares again by itself.
    pub is_scheduled: bool,
    pub sweep: Sweep,
    pub counts: Counts,
    last_group: Group,
}

/// It is never held across a driver call.
static STATE: CachePadded<SpinMutex<State>> = CachePadded(SpinMutex::new(
    Rank::CacheTable,
    State {
        pools: Slab::new(),
        by_handle: new_map(),
        chunks: Slab::new(),
        held: BTreeMap::new(),
        pieces: Pieces::new(),
        blocks: new_map(),
        lanes: new_map(),
        most_lanes: 0,
        is_stalled: false,
        slack_waits: SlackWaits::new(),
        slack: Vec::new(),
        spares: Spares::new(),
        is_scheduled: false,
        sweep: Sweep::new(),
        counts: Counts { hits: 0, misses: 0 },
        last_group: 0,
    },
));
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

#[inline(always)]
pub fn state() -> SpinGuard<'static, State> {
    STATE.lock()
}

/// Whether there has ever been a chunk.
#[inline(always)]
pub fn is_in_use() -> bool {
    IS_IN_USE.load(Acquire)
}

impl State {
    pub fn add_pool(&mut self, handle: Pool, device: Device, limit: usize) -> PoolId {
        let groups = self.new_groups();
        let id = self.pools.insert(ServedPool {
            device,
            groups,
            limit,
            threshold: 0,
            peers: Vec::new(),
            is_destroyed: false,
            used: Counter::default(),
            reserved: Counter::default(),
            most_reserved: 0,
            vacant: 0,
            turnover: Turnover::default(),
        });
        self.by_handle.insert(handle, id);
        id
    }

    pub fn new_groups(&mut self) -> [Group; TIERS.len() + 1] {
        std::array::from_fn(|_| {
            self.last_group = self.last_group.wrapping_add(1);
            self.last_group
        })
    }

    /// Its blocks stay until they are freed.
    pub fn destroy_pool(&mut self, id: PoolId) {
        if self.pools.contains(id) {
            self.by_handle.retain(|_, other| *other != id);
            (self.pools[id].is_destroyed, self.pools[id].threshold) = (true, 0);
            self.drop_if_ended(id);
        }
    }

    fn drop_if_ended(&mut self, id: PoolId) {
        if self.pools[id].is_destroyed && self.pools[id].reserved.now == 0 {
            self.pools.remove(id);
        }
    }

    pub fn pool(&mut self, handle: Pool) -> Option<&mut ServedPool> {
        Some(&mut self.pools[*self.by_handle.get(&handle)?])
    }

    pub fn hold(&mut self, memory: &Memory) {
        IS_IN_USE.store(true, Release);
        self.held.insert(memory.range.start, memory.clone());
    }

    /// False once its context has ended.
    pub fn holds(&self, memory: &Memory) -> bool {
        self.held.get(&memory.range.start) == Some(memory)
    }

    pub fn holds_address(&self, address: usize) -> bool {
        let below = self.held.range(..=address).next_back();
        below.is_some_and(|(_, memory)| address < memory.range.end)
    }

    /// Whether another thread has taken memory from the pools that the driver is about to get back.
    pub fn is_releasing(&self, device: Device) -> bool {
        let held = self.held.values().filter(|it| it.device == device);
        let pools = self.pools.iter().filter(|(_, it)| it.device == device);
        let reserved: usize = pools.map(|(_, pool)| pool.reserved.now).sum();
        held.map(|it| it.range.len()).sum::<usize>() > reserved + self.spares.bytes(device)
    }

    pub fn slack(&mut self, device: Device) -> &mut Slack {
        let index = device.0 as usize;
        self.slack
            .resize(self.slack.len().max(index + 1), Slack::default());
        &mut self.slack[index]
    }

    pub fn may_take(&self, chunk: ChunkId, size: usize, fit: Fit) -> bool {
        self.chunks[chunk].may_take(size, fit, &self.slack)
    }

    /// Takes one free piece that is safe for `lane`.
    #[inline(always)]
    pub fn take(&mut self, lane: LaneId, group: Group, size: usize, fit: Fit) -> Option<PieceId> {
        let is_allowed = |chunk: ChunkId| self.chunks[chunk].may_take(size, fit, &self.slack);
        self.pieces.take(lane, group, size, is_allowed)
    }

    /// As [`Self::take`], from several pieces that touch.
    pub fn take_run(
        &mut self,
        lane: LaneId,
        group: Group,
        size: usize,
        fit: Fit,
    ) -> Option<PieceId> {
        let is_allowed = |chunk| self.may_take(chunk, size, fit);
        let run = self
            .pieces
            .find_run(&[lane], group, size, |it| it.lane == lane, is_allowed)?;
        let epoch = fence::now();
        Some(self.pieces.take_run(&run, size, Pending { lane, epoch }))
    }

    /// Takes the first `size` bytes of a new chunk.
    pub fn add_chunk(&mut self, pool: PoolId, memory: Memory, size: usize) -> PieceId {
        // The warm paths index the slack of any device that has a chunk.
        self.slack(memory.device);
        let (served, place) = (&mut self.pools[pool], self.chunks.vacant_entry());
        let (group, range) = (served.group_for(size), memory.range.clone());
        served.reserved.add(range.len());
        served.vacant += 1;
        let is_transient = served.turnover.note_chunk(range.len());
        let first = self.pieces.add_chunk(place.key(), group, range);
        place.insert(Chunk {
            memory,
            pool,
            first,
            live: 0,
            is_transient,
            slack: ChunkSlack::default(),
        });
        self.pieces.take_front(first, size);
        first
    }

    /// Any blocks in it are forgotten. The memory is still held.
    pub fn remove_chunk(&mut self, id: ChunkId) -> Memory {
        let mut chunk = self.chunks.remove(id);
        let pool = &mut self.pools[chunk.pool];
        for start in self.pieces.remove_chunk(chunk.first) {
            pool.used.now -= self
                .blocks
                .remove(&start)
                .map_or(0, |block| block.requested);
        }
        let size = chunk.memory.range.len();
        pool.turnover.note_release(size, pool.reserved.now);
        pool.reserved.now -= size;
        pool.vacant -= usize::from(chunk.live == 0);
        self.slack(chunk.memory.device).vacate(&mut chunk.slack);
        self.drop_if_ended(chunk.pool);
        chunk.memory
    }

    /// Removes the chunks that no work uses, for as long as they are `wanted`.
    pub fn remove_idle(
        &mut self,
        mut is_wanted: impl FnMut(&State, &Chunk) -> bool,
    ) -> Vec<Memory> {
        let is_idle = |chunk: &Chunk| chunk.live == 0 && self.pieces.is_idle(chunk.first);
        let idle = self.chunks.iter().filter(|(_, chunk)| is_idle(chunk));
        let idle: Vec<ChunkId> = idle.map(|(id, _)| id).collect();
        let remove = |id| is_wanted(self, &self.chunks[id]).then(|| self.remove_chunk(id));
        idle.into_iter().filter_map(remove).collect()
    }

    pub fn has_vacant_transient(&self) -> bool {
        let mut chunks = self.chunks.iter();
        chunks.any(|(_, chunk)| chunk.is_transient && chunk.live == 0)
    }

    /// Makes a taken piece the program's.
    #[inline]
    pub fn hand_out(&mut self, piece: PieceId, requested: usize) -> usize {
        let taken = &self.pieces[piece];
        let chunk = &mut self.chunks[taken.chunk];
        let pool = &mut self.pools[chunk.pool];
        if let more @ 1.. = chunk.more_slack(taken.range.len()) {
            self.slack[pool.device.0 as usize].add(&mut chunk.slack, more);
            self.slack_waits.note_slack(taken.range.len());
        }
        pool.vacant -= usize::from(chunk.live == 0);
        chunk.live += 1;
        pool.used.add(requested);
        if let Some(pending) = taken.pending
            && let Some(lane) = self.lanes.get_mut(&pending.lane)
            && pending.epoch >= lane.sealed
        {
            lane.unmarked_bytes = lane.unmarked_bytes.saturating_sub(taken.range.len());
        }
        let start = taken.range.start;
        self.blocks.insert(start, Block { piece, requested });
        start
    }

    #[inline]
    pub fn block_size(&self, address: usize) -> Option<usize> {
        self.blocks.get(&address).map(|block| block.requested)
    }

    /// Of two threads that free one block, one wins.
    #[inline]
    pub fn claim(&mut self, address: usize) -> Option<Claimed> {
        let Block { piece, requested } = self.blocks.remove(&address)?;
        let chunk = &mut self.chunks[self.pieces[piece].chunk];
        let pool = &mut self.pools[chunk.pool];
        chunk.live -= 1;
        pool.vacant += usize::from(chunk.live == 0);
        let mut needs_worker = false;
        if chunk.live == 0 {
            self.slack[pool.device.0 as usize].vacate(&mut chunk.slack);
            needs_worker = pool.is_destroyed || (chunk.is_transient && self.sweep.ask());
        }
        pool.used.now -= requested;
        Some(Claimed {
            piece,
            range: self.pieces[piece].range.clone(),
            requested,
            device: pool.device,
            vacated: (chunk.live == 0).then(|| chunk.memory.range.clone()),
            needs_worker,
            pool_used: pool.used.now + requested,
        })
    }

    /// False if its chunk has gone since the claim.
    pub fn is_claimed(&self, claimed: &Claimed) -> bool {
        self.pieces.is_taken(claimed.piece, &claimed.range)
            && !self.blocks.contains_key(&claimed.range.start)
    }

    #[inline]
    pub fn lane(&mut self, facts: Facts) -> &mut Lane {
        let lane = self.lanes.entry(facts.id);
        lane.or_insert_with(|| Lane::new(facts))
    }

    /// Frees a piece in a stream's order. Gives the epoch of the mark that should follow, if any.
    #[inline]
    pub fn give_to_lane(
        &mut self,
        piece: PieceId,
        facts: Facts,
        pool_used: usize,
    ) -> Option<Epoch> {
        let lane = self.lanes.entry(facts.id);
        let (lane, epoch) = (lane.or_insert_with(|| Lane::new(facts)), fence::now());
        (lane.last_free, lane.most_used) = (Some(epoch), lane.most_used.max(pool_used));
        lane.unmarked_bytes += self.pieces[piece].range.len();
        let pending = Pending {
            lane: facts.id,
            epoch,
        };
        self.pieces.give(piece, Some(pending), lane.sealed);
        lane.needs_mark().then(|| lane.begin_mark())?
    }

    /// Frees a piece that the program has finished with. An earlier owner's work may not have ended.
    pub fn give_unordered(&mut self, piece: PieceId) {
        let is_unreached = |pending: &Pending| {
            let lane = self.lanes.get(&pending.lane);
            lane.is_some_and(|lane| lane.last_free.is_some() && pending.epoch >= lane.passed)
        };
        let pending = self.pieces[piece].pending.filter(is_unreached);
        match pending {
            Some(Pending { lane, .. }) => {
                let facts = self.lanes[&lane].facts;
                // No stream is at hand for a mark, so the lane's next free makes it.
                self.lane(facts).is_wanted = self.give_to_lane(piece, facts, 0).is_some();
            }
            None => self.pieces.give(piece, None, fence::now()),
        }
    }

    /// The stream has reached all of its frees from before `epoch`.
    pub fn pass(&mut self, id: LaneId, epoch: Epoch) {
        if let Some(lane) = self.lanes.get_mut(&id)
            && let Some(last) = lane.last_free
            && lane.passed < epoch
        {
            lane.passed = epoch;
            if last < epoch {
                (lane.last_free, lane.unmarked_bytes) = (None, 0);
            }
            if self.pieces.pass_on(id, epoch, None) || last < epoch {
                (lane.most_used, self.is_stalled) = (0, false);
            }
        }
    }

    pub fn pass_where(&mut self, is_chosen: impl Fn(&Facts) -> bool, epoch: Epoch) {
        let chosen = self.busy_lanes().filter(|lane| is_chosen(&lane.facts));
        let chosen: Vec<LaneId> = chosen.map(|lane| lane.facts.id).collect();
        chosen.into_iter().for_each(|id| self.pass(id, epoch));
    }

    /// Those with a free that they may not have reached.
    pub fn busy_lanes(&self) -> impl Iterator<Item = &Lane> {
        self.lanes.values().filter(|lane| lane.last_free.is_some())
    }
}
