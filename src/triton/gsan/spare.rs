//! One freed shadow, left mapped for the next allocation at the same addresses. Mapping and unmapping the
//! shadow would be half of the cost of a small GSan allocation.
//!
//! The spare follows the cache's policy. Its addresses are fixed, so only the same range fits. It is released
//! before any other shadow is made, so it never takes the program beyond its peak.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use super::segment::Segment;
use crate::alloc::cache::Demand;
use crate::base::clock::coarse_time;
use crate::base::config::{Keep, settings};
use crate::base::sync::{Mutex, Rank};
use crate::base::worker::Next;
use crate::driver::Device;
use crate::lifecycle::budget::{self, Budget};
use crate::lifecycle::owner::{Memory, Registration, Store};
use crate::lifecycle::pressure;
use crate::lifecycle::upkeep::WORKER;
use crate::patch::{self, Trust};
use crate::registry::State;

const MAX_BYTES: usize = 96 << 20;

/// The spare's share of its device's budget.
struct Counted(Option<&'static Budget>);

impl Counted {
    fn new(device: Device, size: usize) -> Counted {
        Counted(budget::of(device).inspect(|budget| budget.set_held(OWNER.id(), size)))
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.inspect(|budget| budget.set_held(OWNER.id(), 0));
    }
}

struct Spare {
    segment: Segment,
    _counted: Counted,
    since: Instant,
}

/// This lock is held while a spare is unmapped, so that whoever wants its addresses waits for that.
static SPARE: Mutex<Option<Spare>> = Mutex::new(Rank::SpareShadow, None);
/// Whether the background thread will look again unasked. The flag changes only while `SPARE` is locked.
static IS_SCHEDULED: AtomicBool = AtomicBool::new(false);
static DEMAND: Mutex<Demand> = Mutex::new(Rank::Leaf, Demand::new());

/// Keeps a segment on which all work has ended, or hands it back. Call this before the segment's addresses
/// can be given to anybody else.
pub fn keep(segment: Segment) -> Result<(), Segment> {
    let (size, device) = (segment.range().len(), segment.device());
    let has_room = |budget: &Budget| {
        let fits = || size <= budget.allowance(OWNER.id(), None);
        if !fits() {
            budget.make_room(OWNER.id(), size, None);
        }
        fits()
    };
    let (now, idle, mut demand) = (coarse_time(), settings().cache_idle, DEMAND.lock());
    demand.note_free(size, now, idle);
    let is_wanted = settings().cache_keep == Keep::Always || demand.is_expected(size, now, idle);
    drop(demand);
    // Without the interception, the spare could not give way to other allocations.
    let may_keep = size <= MAX_BYTES && settings().cache && patch::trusts(Trust::REUSE);
    if !is_wanted
        || !may_keep
        || budget::prepare().is_err()
        || !budget::of(device).is_some_and(has_room)
        || !WORKER.is_running()
        || segment.record(State::Cached).is_err()
    {
        return Err(segment);
    }
    let since = Instant::now();
    pressure::let_neighbours_ask(device);
    let mut place = SPARE.lock();
    *place = None;
    *place = Some(Spare {
        segment,
        _counted: Counted::new(device, size),
        since,
    });
    if !IS_SCHEDULED.swap(true, SeqCst) {
        WORKER.request();
    }
    Ok(())
}

/// Gives the spare if it has exactly `range` on `device`, and otherwise releases it, so that `range` is free.
pub fn take(range: &Range<usize>, device: Device) -> Option<Segment> {
    (DEMAND.lock()).note_miss(range.len(), coarse_time(), settings().cache_idle);
    let mut place = SPARE.lock();
    let segment = place.take()?.segment;
    if segment.range() != *range || segment.device() != device || !patch::verify(Trust::REUSE) {
        return None;
    }
    segment.record(State::Live).ok()?;
    Some(segment)
}

pub fn release() {
    *SPARE.lock() = None;
}

pub static OWNER: Registration = Registration::new(&Segments, None);

struct Segments;

impl Store for Segments {
    fn shrink(&self, memory: Memory, bytes: usize) {
        let is_over = |Spare { segment, .. }: &mut Spare| {
            Memory::Device(segment.device()) == memory && segment.range().len() > bytes
        };
        let mut place = SPARE.lock();
        drop(place.take_if(is_over));
    }

    fn cached_bytes(&self, device: Device) -> usize {
        let place = SPARE.lock();
        let spare = place.as_ref().filter(|it| it.segment.device() == device);
        spare.map_or(0, |spare| spare.segment.range().len())
    }

    fn maintain(&self) -> Next {
        let (mut place, idle) = (SPARE.lock(), settings().cache_idle);
        drop(place.take_if(|spare| spare.since.elapsed() >= idle));
        let due = place
            .as_ref()
            .and_then(|spare| spare.since.checked_add(idle));
        IS_SCHEDULED.store(due.is_some(), SeqCst);
        due.map_or(Next::WhenRequested, Next::At)
    }
}
