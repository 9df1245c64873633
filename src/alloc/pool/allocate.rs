//! Serves a stream-ordered allocation, or leaves it to the driver.

use std::ffi::CStr;
use std::sync::OnceLock;

use super::blocks::{self, CACHE};
use super::order::{Free, StreamId};
use super::state::{After, PoolBlock, PoolId, PoolState, Stage, state, tail};
use super::{peers, pools, progress, sizes};
use crate::alloc::cache::{BlockRequest, Taken, bytes_taken};
use crate::alloc::malloc::bins::Bins;
use crate::base::config::{Keep, settings};
use crate::base::error::Result;
use crate::base::program;
use crate::driver::loader::output;
use crate::driver::stream::{Lane, RelaxedCapture};
use crate::driver::{Context, LARGEST_SMALL, Pool, StreamRef, api, devices, sys};
use crate::ipc::ranks;
use crate::lifecycle::budget::{self, Budget};
use crate::lifecycle::{pressure, upkeep};
use crate::order::{captures, contexts, frees, launches};
use crate::patch::{Trust, Watch};
use crate::registry::events::Timer;

/// A missed call of one of these would have passed a block to the driver, or ended it.
const ENDS_BLOCKS: [&CStr; 5] = [
    c"cuMemFree_v2",
    c"cuMemFreeAsync",
    c"cuMemFreeAsync_ptsz",
    c"cuDevicePrimaryCtxReset",
    c"cuDevicePrimaryCtxReset_v2",
];
/// The most that blocks of never-sent sizes may waste: one of the steps in which the driver's pool grows.
const UNSENT_TAILS: usize = 32 << 20;
/// The largest block is the device's memory divided by this: the driver's pool cannot split a freed one.
const LARGE_DIVISOR: usize = 4;
/// The smallest size at which a block has a page to itself. Open MPI and UCX must close their mapping of a smaller
/// buffer before they open another with some of its bytes, and that close waits for the receiver's kernels.
const OWN_PAGE: usize = LARGEST_SMALL + 1;
/// A request looks at this many of a stream's pending blocks.
const SEARCH_DEPTH: usize = 8;

/// How far gpumem goes before it leaves a request to the driver's pool. Each includes those before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Duty {
    /// gpumem serves the sizes that the MPI sends, where that needs no wait and little memory.
    SentSizes,
    /// gpumem serves every size, on the same terms.
    AllSizes,
    /// The MPI cannot send the driver's memory, so gpumem also waits and makes room.
    Required,
    /// gpumem even serves blocks that waste much memory, or that could keep much of it from the driver.
    WhileRoom,
}

pub enum Served {
    At(usize),
    /// The pool would pass its `maxSize`.
    OverLimit,
}

/// Which pending blocks a request may take.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Reach {
    /// The blocks whose frees the stream already comes after.
    Ordered,
    /// Any stream's blocks. This stream must then wait, as in the driver's pool on a full device.
    AnyStream,
    /// Any stream's blocks, however much too large.
    AnySize,
}

struct Job {
    /// The size that the program asked for. `request` may be for more.
    asked: usize,
    request: BlockRequest,
    context: Context,
    stream: StreamRef,
    lane: Lane,
    handle: Pool,
    pool: PoolId,
    duty: Duty,
    budget: &'static Budget,
}

/// Serves `size` bytes on `stream` from `pool`, or else from the device's current pool. `None` leaves the
/// request to the driver, which also gives the right error for an invalid one.
#[inline]
pub fn allocate(size: usize, pool: Option<Pool>, stream: StreamRef, duty: Duty) -> Option<Served> {
    if duty > Duty::SentSizes || sizes::has_credit(size) {
        let served = Job::new(size, pool, stream, duty).and_then(|job| job.serve());
        if served.is_some() {
            return served;
        }
    }
    progress::release_finished(&CACHE);
    None
}

impl Job {
    fn new(asked: usize, pool: Option<Pool>, stream: StreamRef, duty: Duty) -> Option<Job> {
        static WATCH: OnceLock<Watch> = OnceLock::new();
        let size = match asked {
            1..OWN_PAGE if duty < Duty::Required && program::has_mpi() => {
                // A whole page is too much to spend on a size that may never be sent.
                if duty == Duty::SentSizes && !sizes::is_sent(asked) {
                    return None;
                }
                OWN_PAGE
            }
            _ => asked,
        };
        let (timer, mut fit) = (Timer::start_allocation(), Bins::Fine.fit(size)?);
        // Pending blocks are found by the memory that they take, so each must have all of that.
        fit.least = fit.roomy;
        let watch = WATCH.get_or_init(|| Watch::new(&ENDS_BLOCKS));
        // `is_capturing` also fails after a kernel's fault, as the allocation must.
        if !watch.verify(Trust::REUSE)
            || captures::forbids_unsafe_calls()
            || stream.is_capturing().ok()?
        {
            return None;
        }
        // A block ends with its context, and only a primary one can be kept from ending.
        let context = stream.context().ok()?;
        let device = contexts::find(context).filter(|it| it.is_primary)?.device;
        let handle = pool.or_else(|| Pool::current_of(device).ok())?;
        if budget::of(device).is_none() {
            budget::prepare().ok()?;
        }
        blocks::note_use(duty > Duty::SentSizes);
        Some(Job {
            asked,
            request: BlockRequest::new(size, fit, device, Some(context), timer),
            context,
            stream,
            lane: stream.lane().ok()?,
            handle,
            pool: pools::id_for(handle, device)?,
            duty,
            budget: budget::of(device)?,
        })
    }

    fn serve(&self) -> Option<Served> {
        let (size, device) = (self.asked, self.request.key.device);
        let state = state();
        let (pool, tails) = (state.pools.get(&self.pool)?, state.tails.get(&device));
        let most_tails = match self.duty {
            Duty::WhileRoom => usize::MAX,
            _ if self.duty == Duty::Required || sizes::is_sent(size) => self.budget.waste_limit,
            _ => self.budget.waste_limit.min(UNSENT_TAILS),
        };
        let tail = tail(size, self.request.least);
        let is_wasteful = tail > 0 && tails.unwrap_or(&0) + tail > most_tails;
        let (limit, used, held) = (pool.limit, pool.used, pool.held);
        drop(state);
        // The driver cannot count gpumem's blocks against a limit, so gpumem counts the driver's.
        let drivers = || {
            self.handle
                .attribute(sys::CU_MEMPOOL_ATTR_USED_MEM_CURRENT)
                .unwrap_or(0) as usize
        };
        let may_grow = match limit {
            Some(_) if self.duty < Duty::Required => return None,
            Some(limit) if used + drivers() + size > limit => return Some(Served::OverLimit),
            Some(limit) => held + bytes_taken(size) <= limit,
            None if is_wasteful => return None,
            None => true,
        };
        let taken = self.reuse(Reach::Ordered);
        taken
            .or_else(|| self.serve_slowly(may_grow))
            .map(|it| Served::At(it.base))
    }

    #[cold]
    fn serve_slowly(&self, may_grow: bool) -> Option<Taken> {
        let (size, device) = (bytes_taken(self.request.size), self.request.key.device);
        progress::poll(&CACHE);
        if let taken @ Some(_) = self.reuse(Reach::Ordered) {
            return taken;
        }
        let (totals, cap) = (CACHE.table().totals(device), self.budget.cap(None));
        let total = devices::get(device).ok()?.total_memory;
        let largest = if self.duty == Duty::WhileRoom {
            total
        } else {
            total / LARGE_DIVISOR
        };
        if size > largest || !upkeep::WORKER.is_running() {
            return None;
        }
        if self.duty < Duty::Required {
            let is_easy = totals.pending_bytes <= self.budget.waste_limit
                && totals.live + totals.pending_bytes + size <= cap
                && self.budget.can_spare(size);
            if !is_easy {
                return None;
            }
            return self.create().ok().flatten();
        }
        if !may_grow {
            return self
                .reuse(Reach::AnyStream)
                .or_else(|| self.reuse(Reach::AnySize));
        }
        let create_or_reuse = || {
            self.create()
                .or_else(|error| self.reuse(Reach::AnyStream).map(Some).ok_or(error))
        };
        let outcome = match create_or_reuse() {
            Err(error) if error.is_out_of_memory() => {
                pressure::try_remedies(pressure::Request::of(size, device), create_or_reuse)
            }
            outcome => outcome,
        };
        outcome.unwrap_or_else(|_| self.reuse(Reach::AnySize))
    }

    /// Holds off frees that wait for the GPU. One in progress is waited for only if gpumem must serve.
    fn exclude_frees(&self) -> Option<frees::Excluded> {
        match self.duty < Duty::Required {
            true => frees::exclude(),
            false => frees::exclude_within(settings().pool_timeout),
        }
    }

    fn create(&self) -> Result<Option<Taken>> {
        let Some(_unblocked) = self.exclude_frees() else {
            return Ok(None);
        };
        let (_relaxed, _entered) = (RelaxedCapture::enter()?, self.context.enter()?);
        // Peer access comes first, since a peer's kernel may use the block at once.
        peers::link()?;
        // A failure costs credit too, or each request could pay for one.
        sizes::note_new_block(self.asked);
        // Stock never maps such memory, so each receiver must let go of a freed block, and without a wait.
        let can_let_go = || launches::can_hold_back() && ranks::all_run_gpumem();
        if self.duty < Duty::Required && program::has_mpi() && !can_let_go() {
            return Ok(None);
        }
        let Some(size) = CACHE.note_miss(&self.request, Keep::Reused) else {
            return Ok(None);
        };
        let base = output(|base| api::cuMemAlloc_v2(base, size))?;
        let key = state().blocks.insert(self.new_block(size));
        let Some(taken) = CACHE.adopt(self.request, base, size, key as u64) else {
            return Ok(None);
        };
        self.note_owner(&mut state(), taken);
        Ok(Some(taken))
    }

    fn new_block(&self, size: usize) -> PoolBlock {
        PoolBlock {
            slot: 0,
            size,
            requested: 0,
            device: self.request.key.device,
            context: self.context,
            pool: self.pool,
            stage: Stage::Unused,
            after: After::Nothing,
            event: None,
            is_sent: false,
            has_been_freed: false,
        }
    }

    fn note_owner(&self, state: &mut PoolState, taken: Taken) -> After {
        let key = CACHE.table().block(taken.slot).handle as usize;
        state.blocks[key].slot = taken.slot;
        state.hand_out(key, self.pool, self.asked);
        state.blocks[key].after
    }

    fn reuse(&self, reach: Reach) -> Option<Taken> {
        if reach != Reach::Ordered && self.handle.allows_waits() != Ok(true) {
            return None;
        }
        // Only taking another stream's block needs a driver call, which a free could hold up.
        let unblocked = frees::exclude();
        let mut state = state();
        let take = |(stream, last)| self.take_pending(&state, stream, last, reach);
        let comes_after = |free: &Free| match state.blocks[free.key].after {
            After::Event(lane, _) => reach != Reach::Ordered || lane.takes_turns_with(self.lane),
            _ => false,
        };
        let others = || {
            let awaited = state.order.awaited_by(self.lane.id).iter().copied();
            let whole = state
                .order
                .oldest()
                .filter(comes_after)
                .map(|it| (it.queue, u64::MAX));
            unblocked
                .as_ref()
                .and_then(|_| awaited.chain(whole).find_map(take))
        };
        let taken = take((self.lane.id, u64::MAX))
            .or_else(|| CACHE.take_closest(&self.request))
            .or_else(others)?;
        let after = self.note_owner(&mut state, taken);
        drop(state);
        if let After::Event(lane, event) = after
            && lane.id != self.lane.id
            && event.make_wait(self.stream).is_err()
        {
            blocks::put_back(taken);
            return None;
        }
        CACHE.hand_out(&self.request, taken).ok()
    }

    /// Takes a block that `stream` freed no later than its free number `last`.
    fn take_pending(
        &self,
        state: &PoolState,
        stream: StreamId,
        last: u64,
        reach: Reach,
    ) -> Option<Taken> {
        let least = self.request.least;
        let is_usable = |free: &Free| {
            free.number <= last
                && (free.queue == stream || stream == self.lane.id)
                && state.blocks[free.key].context == self.context
                && (reach == Reach::AnySize || free.size / 2 <= least)
        };
        let waste_limit = match reach {
            Reach::AnySize => usize::MAX,
            _ => self.budget.waste_limit,
        };
        let take = |free: Free| {
            let slot = state.blocks[free.key].slot;
            Some(
                CACHE
                    .table()
                    .take_pending(slot, &self.request, waste_limit)?
                    .hit(),
            )
        };
        let fitting = state.order.fitting(stream, least).take(SEARCH_DEPTH);
        fitting.filter(is_usable).find_map(take)
    }
}
