//! Serves a stream-ordered allocation.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::OnceLock;

use super::lane::Facts;
use super::pieces::{Group, LaneId, Pending, PieceId};
use super::shortage::Shortage;
use super::sizes::chunk_sizes;
use super::slack::Fit;
use super::spares::Memory;
use super::state::{PoolId, ServedPool, State, state};
use super::{chunks, peers, pools, progress};
use crate::base::clock::coarse_time;
use crate::base::error::{Error, Result};
use crate::driver::{PAGE, Pool, StreamRef, devices};
use crate::lifecycle::budget;
use crate::lifecycle::pressure::{self, Request};
use crate::order::{captures, contexts};
use crate::patch::{Trust, Watch};
use crate::registry::events::{Operation, Source, Timer};

const ALIGNMENT: usize = 512;
/// Chunks that were too large for a request stay while the pool's surplus is within this part of
/// its peak use. Two sizes that take turns would otherwise replace each other for ever.
const SURPLUS_DIVISOR: usize = 8;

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
    /// Free memory was passed over because of the slack that it would have had.
    avoids_slack: Cell<bool>,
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
        avoids_slack: Cell::new(false),
    };
    let warm = job.attempt(true, |state, pool| {
        let group = state.pools[pool].group_for(size);
        state.take(facts.id, group, size, job.close_fit())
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
    #[inline(always)]
    fn close_fit(&self) -> Fit<'_> {
        Fit::Close(&self.avoids_slack)
    }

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
    fn reuse(&self, groups: &[Group], fit: Fit) -> Option<(Served, Operation)> {
        let (lane, size) = (self.facts.id, self.size);
        let take = |state: &mut State, group| {
            let piece = state.take(lane, group, size, fit);
            piece.or_else(|| state.take_run(lane, group, size, fit))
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
            pool.most_reserved = pool.most_reserved.max(pool.reserved.now);
            (pool.group_for(self.size), pool.groups, pool.reserved.now)
        };
        let after_polling = || {
            progress::ask_for_marks(self.facts.id);
            progress::poll();
            self.reuse(&[group], self.close_fit())
        };
        if let reused @ Some(_) = self
            .reuse(&[group], self.close_fit())
            .or_else(after_polling)
        {
            return reused;
        }
        if self.avoids_slack.get() {
            state().slack_waits.note_size(self.size, coarse_time());
        }
        let sizes = chunk_sizes(self.size, reserved, state().slack(device).room(device));
        let released = state().pool(handle)?.turnover.released_within(&sizes);
        let spare = chunks::take_spare(device, &sizes);
        let size = spare.as_ref().map(|spare| spare.range.len()).or(released);
        let size = size.unwrap_or(*sizes.start());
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

    /// Retires as much in idle chunks as the new one will take. They do not fit, and a pool
    /// whose requests change would otherwise keep every size.
    fn make_way(&self, group: Group, mut size: usize) {
        let facts = |pool: &mut ServedPool| (pool.vacant, pool.surplus(), pool.used.high);
        let (vacant, surplus, peak) = state().pool(self.handle).map(facts).unwrap_or_default();
        let may_keep_all = || {
            self.avoids_slack.get()
                && surplus + size <= peak / SURPLUS_DIVISOR
                && budget::free_memory(self.facts.device).is_some_and(|free| size < free)
        };
        if vacant == 0 || may_keep_all() {
            return;
        }
        let mut state = state();
        let idle = state.remove_idle(|state, chunk| {
            let goes = size > 0 && state.pieces.group_of(chunk.first) == group;
            size = size.saturating_sub(if goes { chunk.memory.range.len() } else { 0 });
            goes
        });
        if let Some(pool) = state.pool(self.handle) {
            pool.turnover.note_replaced(idle.len());
        }
        drop(state);
        chunks::keep_or_release(idle);
    }

    /// Idle chunks make way for a close fit first. Any fit comes before a long wait.
    fn serve_on_full_device(&self, groups: &[Group]) -> Option<(Served, Operation)> {
        let (device, size) = (self.facts.device, self.size.next_multiple_of(PAGE));
        let serve = |fit| match self.create(size) {
            Ok(memory) => Ok(self.use_new(memory, Operation::AllocateMiss)),
            Err(error) => {
                let reused = self.reuse(groups, fit);
                let reused = reused.or_else(|| self.wait_in_stream(groups, fit));
                reused.map(Some).ok_or(error)
            }
        };
        let shortage = Shortage {
            device,
            size: self.size,
            pool: pools::id_of(self.handle),
        };
        let mut served = None;
        let mut retry = |fit| {
            pressure::release_caches_on(device);
            served = Some(serve(fit)).filter(|it| !it.as_ref().is_err_and(Error::is_out_of_memory));
            served.is_some()
        };
        if !shortage.wait_to_avoid_slack(&mut || retry(self.close_fit())) {
            match pressure::try_remedies(Request::of(size, device), || serve(Fit::Any)) {
                Err(error) if error.is_out_of_memory() => shortage.wait(&mut || retry(Fit::Any)),
                outcome => return outcome.ok()?,
            }
        }
        served?.ok()?
    }

    /// Takes what other streams have freed, by having this one wait for them, as the driver does.
    fn wait_in_stream(&self, groups: &[Group], fit: Fit) -> Option<(Served, Operation)> {
        self.handle.allows_waits().ok()?.then_some(())?;
        let (alive, own) = (contexts::keep_alive()?, self.facts.id);
        let marks = {
            let state = state();
            let mark = |it: Pending| state.lanes.get(&it.lane)?.mark_after(it.epoch);
            let lanes: Vec<LaneId> = state.busy_lanes().map(|lane| lane.facts.id).collect();
            let is_usable = |it: Pending| it.lane == own || mark(it).is_some();
            let is_allowed = |chunk| state.may_take(chunk, self.size, fit);
            let find = |&group| {
                state
                    .pieces
                    .find_run(&lanes, group, self.size, is_usable, is_allowed)
            };
            let run = groups.iter().find_map(find)?.into_iter();
            let others = run.filter_map(|id| state.pieces[id].pending.filter(|it| it.lane != own));
            others
                .filter_map(|it| Some((it.lane, mark(it)?.clone())))
                .collect()
        };
        progress::take_over(self.stream, self.facts, marks).ok()?;
        drop(alive);
        self.reuse(groups, fit)
    }
}
