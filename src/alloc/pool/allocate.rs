//! Serves a stream-ordered allocation.

use std::ffi::CStr;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::lane::Facts;
use super::pieces::{Group, LaneId, Pending, PieceId};
use super::spares::Memory;
use super::state::{PoolId, State, state};
use super::{chunks, peers, pools, progress};
use crate::base::error::Result;
use crate::driver::{PAGE, Pool, StreamRef, devices};
use crate::lifecycle::budget;
use crate::lifecycle::pressure::{self, Request};
use crate::order::{captures, contexts, fence};
use crate::patch::{Trust, Watch};
use crate::registry::events::{Operation, Source, Timer};

const ALIGNMENT: usize = 512;
/// Requests share a chunk of about this part of what their pool reserves, up to the size below.
const SHARED_CHUNK_DIVISOR: usize = 32;
const LARGEST_SHARED_CHUNK: usize = 32 << 20;
/// On a full device the driver would join freed pages to serve a request. gpumem must wait for the
/// work on them instead, which could itself be waiting for this thread.
const FULL_DEVICE_PATIENCE: Duration = Duration::from_secs(5);

/// UCX must be given a block's range at its free.
const NEEDS: Trust = Trust::REUSE.and(Trust::ANSWERS);

/// Unseen, these would reach the driver with a block, or end its chunk.
const ENDS_BLOCKS: [&CStr; 5] = [
    c"cuMemFree_v2",
    c"cuMemFreeAsync",
    c"cuMemFreeAsync_ptsz",
    c"cuDevicePrimaryCtxReset",
    c"cuDevicePrimaryCtxReset_v2",
];

pub enum Served {
    At(usize),
    /// The pool would pass its `maxSize`.
    OverLimit,
}

struct Job {
    handle: Pool,
    stream: StreamRef,
    facts: Facts,
    requested: usize,
    size: usize,
}

/// With no `pool` it serves from the device's current one. `None` leaves the request to the driver,
/// which also knows the error for each that is wrong.
#[inline]
pub fn allocate(requested: usize, pool: Option<Pool>, stream: StreamRef) -> Option<Served> {
    static WATCH: OnceLock<Watch> = OnceLock::new();
    let timer = Timer::start_allocation();
    let size = requested.checked_next_multiple_of(ALIGNMENT)?;
    let watch = WATCH.get_or_init(|| Watch::new(&ENDS_BLOCKS));
    if size == 0 || !watch.verify(NEEDS) || captures::forbids_unsafe_calls() {
        return None;
    }
    // This also fails after a kernel's fault.
    stream.is_capturing().ok().filter(|&is| !is)?;
    let facts = progress::facts_of(stream, stream.id().ok()?).ok()?;
    // A chunk ends with its context, and only a primary one can be kept from ending.
    facts.is_primary.then_some(())?;
    let job = Job {
        handle: pool.or_else(|| Pool::current_of(facts.device).ok())?,
        stream,
        facts,
        requested,
        size,
    };
    let warm = job.attempt(true, |state, pool| {
        let group = state.pools[pool].group_for(size);
        state.pieces.take(facts.id, group, size)
    });
    let (served, operation) = match warm {
        Some(served) => (served, Operation::AllocateHit),
        None => job.serve_slowly()?,
    };
    if let Served::At(start) = served {
        let range = start..start + size;
        timer.record(operation, Source::Pool, facts.device, &range, requested);
    }
    Some(served)
}

impl Job {
    /// The pool is looked up each time, since another thread may destroy it.
    #[inline(always)]
    fn attempt(
        &self,
        is_hit: bool,
        take: impl FnOnce(&mut State, PoolId) -> Option<PieceId>,
    ) -> Option<Served> {
        let mut state = state();
        let id = *state.by_handle.get(&self.handle)?;
        let pool = Some(&state.pools[id]).filter(|pool| pool.device == self.facts.device)?;
        if self.requested > pool.limit.saturating_sub(pool.used.now) {
            return Some(Served::OverLimit);
        }
        let piece = take(&mut state, id)?;
        state.counts.hits += u64::from(is_hit);
        state.counts.misses += u64::from(!is_hit);
        Some(Served::At(state.hand_out(piece, self.requested)))
    }

    /// Takes free memory that is safe for this stream, in one piece or in several that touch.
    fn reuse(&self, groups: &[Group]) -> Option<(Served, Operation)> {
        let (lane, size) = (self.facts.id, self.size);
        let take = |state: &mut State, group| {
            state.pieces.take(lane, group, size).or_else(|| {
                let pieces = &mut state.pieces;
                let run = pieces.find_run(&[lane], group, size, |it| it.lane == lane)?;
                let epoch = fence::now();
                Some(pieces.take_run(&run, size, Pending { lane, epoch }))
            })
        };
        let any = |state: &mut State, _| groups.iter().find_map(|&group| take(state, group));
        Some((self.attempt(true, any)?, Operation::AllocateHit))
    }

    fn use_new(&self, memory: Memory, operation: Operation) -> Option<(Served, Operation)> {
        let mut memory = Some(memory);
        // A peer's first kernel may follow at once.
        let served = peers::link().ok().and_then(|()| {
            self.attempt(operation == Operation::AllocateHit, |state, pool| {
                let memory = memory.take_if(|memory| state.holds(memory))?;
                Some(state.add_chunk(pool, memory, self.size))
            })
        });
        chunks::release(memory.into_iter().collect());
        Some((served?, operation))
    }

    fn create(&self, size: usize) -> Result<Memory> {
        let memory = chunks::create(self.facts.context, self.facts.device, size)?;
        budget::note_allocation(self.facts.device, size);
        Ok(memory)
    }

    #[cold]
    fn serve_slowly(&self) -> Option<(Served, Operation)> {
        let (handle, device) = (self.handle, self.facts.device);
        let is_known = state().pool(handle).is_some();
        if self.size >= devices::get(device).ok()?.total_memory
            || !(is_known || pools::add_if_default(handle, device))
        {
            return None;
        }
        let (group, groups, reserved) = {
            let mut state = state();
            let pool = state.pool(handle).filter(|pool| pool.device == device)?;
            (pool.group_for(self.size), pool.groups, pool.reserved.now)
        };
        let after_polling = || {
            progress::ask_for_marks(self.facts.id);
            progress::poll();
            self.reuse(&[group])
        };
        if let reused @ Some(_) = self.reuse(&[group]).or_else(after_polling) {
            return reused;
        }
        let size = chunk_size(self.size, reserved);
        let spare = chunks::take_spare(device, size);
        self.make_way(group, size);
        if let Some(spare) = spare {
            return self.use_new(spare, Operation::AllocateHit);
        }
        match self.create(size) {
            Ok(memory) => self.use_new(memory, Operation::AllocateMiss),
            Err(error) if error.is_out_of_memory() => self.serve_on_full_device(&groups),
            Err(_) => None,
        }
    }

    /// Retires as much in idle chunks as the new one will take. They are too small, and a pool
    /// whose requests grow would otherwise keep every size.
    fn make_way(&self, group: Group, mut size: usize) {
        let mut state = state();
        let is_any_vacant = state.pool(self.handle).is_some_and(|pool| pool.vacant > 0);
        if is_any_vacant {
            let idle = state.remove_idle(|state, chunk| {
                let goes = size > 0 && state.pieces.group_of(chunk.first) == group;
                size = size.saturating_sub(if goes { chunk.memory.range.len() } else { 0 });
                goes
            });
            drop(state);
            chunks::keep_or_release(idle);
        }
    }

    /// The cheapest remedies come first.
    fn serve_on_full_device(&self, groups: &[Group]) -> Option<(Served, Operation)> {
        let (device, size) = (self.facts.device, self.size.next_multiple_of(PAGE));
        let or_reuse = |created: Result<Memory>| match created {
            Ok(memory) => self.use_new(memory, Operation::AllocateMiss),
            Err(_) => self.reuse(groups),
        };
        let create = || self.create(size);
        let make_room = || pressure::try_remedies(Request::of(size, device), create);
        let mut served = or_reuse(create())
            .or_else(|| self.wait_in_stream(groups))
            .or_else(|| or_reuse(make_room()));
        let deadline = Instant::now() + FULL_DEVICE_PATIENCE;
        while served.is_none() && self.may_fit_later() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(1));
            pressure::release_caches_on(device);
            served = or_reuse(create());
        }
        // The last of the work may have ended since the last attempt.
        served.or_else(|| {
            pressure::release_caches_on(device);
            or_reuse(create())
        })
    }

    /// Takes what other streams have freed, by having this one wait for them, as the driver does.
    fn wait_in_stream(&self, groups: &[Group]) -> Option<(Served, Operation)> {
        self.handle.allows_waits().ok()?.then_some(())?;
        let (alive, own) = (contexts::keep_alive()?, self.facts.id);
        let marks = {
            let state = state();
            let mark = |it: Pending| state.lanes.get(&it.lane)?.mark_after(it.epoch);
            let lanes: Vec<LaneId> = state.busy_lanes().map(|lane| lane.facts.id).collect();
            let is_usable = |it: Pending| it.lane == own || mark(it).is_some();
            let find = |&group| state.pieces.find_run(&lanes, group, self.size, is_usable);
            let run = groups.iter().find_map(find)?.into_iter();
            let others = run.filter_map(|id| state.pieces[id].pending.filter(|it| it.lane != own));
            others
                .filter_map(|it| Some((it.lane, mark(it)?.clone())))
                .collect()
        };
        progress::take_over(self.stream, self.facts, marks).ok()?;
        drop(alive);
        self.reuse(groups)
    }

    /// Whether unfinished work is all that could stand between the request and enough memory.
    fn may_fit_later(&self) -> bool {
        // The fence stands still during a capture, which may be this thread's own.
        let Some(free) = budget::free_memory(self.facts.device).filter(|_| !captures::any_open())
        else {
            return false;
        };
        let state = state();
        let pools = state.pools.iter().map(|(_, pool)| pool);
        let pools = pools.filter(|pool| pool.device == self.facts.device);
        let unused: usize = pools.map(|pool| pool.reserved.now - pool.used.now).sum();
        state.busy_lanes().next().is_some() && free + unused >= self.size
    }
}

/// A whole number of such requests fits, so that a program with few sizes wastes little.
fn chunk_size(size: usize, reserved: usize) -> usize {
    let shared = (reserved / SHARED_CHUNK_DIVISOR).clamp(PAGE, LARGEST_SHARED_CHUNK);
    let count = ((1 << shared.ilog2()) / size).max(1);
    (count * size).next_multiple_of(PAGE)
}
