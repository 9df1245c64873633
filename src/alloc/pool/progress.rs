//! Learns, without waiting, how far the streams have got, so that others can use what they freed.

use std::sync::Arc;

use super::lane::{Facts, Lane, Mark};
use super::pieces::{LaneId, Pending};
use super::state::state;
use crate::base::error::Result;
use crate::base::sync::{Mutex, Rank};
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Device, StreamRef};
use crate::order::captures;
use crate::order::contexts::{self, KeepAlive};
use crate::order::fence::{self, Epoch};
use crate::patch::{self, Trust};

/// Lanes that hold nothing are forgotten once there are this many more than twice those that do.
const SPARE_LANES: usize = 64;

/// It is held while the program's streams are asked, so that none is destroyed meanwhile.
static ASKING: Mutex<()> = Mutex::new(Rank::PoolStreams, ());

#[inline]
pub fn facts_of(stream: StreamRef, id: LaneId) -> Result<Facts> {
    let known = state().lanes.get(&id).map(|lane| lane.facts);
    known.map_or_else(|| add_lane(stream, id), Ok)
}

#[cold]
fn add_lane(stream: StreamRef, id: LaneId) -> Result<Facts> {
    let facts = Facts::of(stream, id)?;
    forget_unused_lanes();
    Ok(state().lane(facts).facts)
}

/// Nothing tells of the end of a thread's own stream.
fn forget_unused_lanes() {
    let is_time = {
        let state = state();
        state.lanes.len() >= state.most_lanes
    };
    if !is_time {
        return;
    }
    poll();
    if let Some(_alive) = contexts::keep_alive() {
        let mut state = state();
        let unused = state.lanes.extract_if(|_, lane| lane.last_free.is_none());
        let unused: Vec<(LaneId, Lane)> = unused.collect();
        state.most_lanes = 2 * state.lanes.len() + SPARE_LANES;
        drop(state);
        drop(unused);
    }
}

/// Without the mark, the fence and the program's own waits still show the stream's progress.
#[cold]
pub fn mark(stream: StreamRef, facts: Facts, epoch: Epoch, is_at_free: bool) {
    if let Ok(event) = facts.record_new(stream) {
        let mark = Mark {
            event: Arc::new(event),
            epoch,
            is_at_free,
        };
        let replaced = state().lane(facts).add_mark(mark);
        drop(replaced);
    }
}

/// Call this before the program destroys `stream`, whose work goes on.
pub fn stream_ends(stream: StreamRef) {
    // The handle goes even if the driver will not tell its id.
    let forget = |lane: &mut Lane| lane.can_be_asked &= lane.facts.stream != stream;
    let asking = ASKING.lock();
    state().lanes.values_mut().for_each(forget);
    drop(asking);
    let Ok(id) = stream.id() else {
        return;
    };
    let begin =
        |lane: &mut Lane| Some((lane.facts, lane.last_free.and_then(|_| lane.begin_mark())?));
    let begun = state().lanes.get_mut(&id).and_then(begin);
    if let Some((facts, epoch)) = begun
        && stream.touches_capture() == Ok(false)
    {
        mark(stream, facts, epoch, false);
    }
}

/// Has the other streams that hold memory record a mark at their next free.
pub fn ask_for_marks(asker: LaneId) {
    for lane in state().lanes.values_mut() {
        lane.is_wanted |= lane.last_free.is_some() && lane.facts.id != asker;
    }
}

/// Asks the marks; then the fence, which needs the whole device to have got there; then each stream.
pub fn poll() {
    if state().busy_lanes().next().is_none() {
        return;
    }
    let (Some(alive), Ok(_relaxed)) = (contexts::keep_alive(), RelaxedCapture::enter()) else {
        return;
    };
    let unreached = |lane: &Lane| {
        let marks = lane.marks.iter().filter(|mark| mark.epoch > lane.passed);
        (lane.facts.id, marks.cloned().collect())
    };
    let marked: Vec<(LaneId, Vec<Mark>)> = state().busy_lanes().map(unreached).collect();
    for (id, marks) in marked {
        let is_reached = |mark: &&Mark| mark.event.is_complete() == Ok(true);
        if let Some(mark) = marks.iter().rev().find(is_reached) {
            state().pass(id, mark.epoch);
        }
    }

    let mut busy: Vec<Device> = state().busy_lanes().map(|it| it.facts.device).collect();
    busy.sort_unstable();
    busy.dedup();
    for device in busy {
        let passed = fence::advance(&alive, |known| known.device == device, fence::now());
        if let Ok(passed) = passed {
            let mut state = state();
            state.pass_where(|facts| facts.device == device, passed);
            let (now, lanes) = (fence::now(), state.lanes.values_mut());
            let asked = lanes.filter(|lane| lane.facts.device == device);
            asked.for_each(|lane| lane.sealed = now);
        }
    }
    pass_idle_streams(&alive);
}

fn pass_idle_streams(_: &KeepAlive) {
    // Without that trust a stream may have been destroyed unseen.
    if state().busy_lanes().next().is_none() || !patch::verify(Trust::FENCE) {
        return;
    }
    let (_asking, epoch) = (ASKING.lock(), fence::tick());
    let facts = |lane: &Lane| lane.can_be_asked.then_some(lane.facts);
    let busy: Vec<Facts> = state().busy_lanes().filter_map(facts).collect();
    for facts in busy {
        let is_idle = || {
            facts
                .context
                .enter()
                .and_then(|_entered| facts.stream.is_idle())
        };
        if captures::while_none(is_idle) == Some(Ok(true)) {
            state().pass(facts.id, epoch);
        }
    }
}

/// Has `stream` wait for the marks of other lanes, and gives it what those freed before them.
pub fn take_over(stream: StreamRef, facts: Facts, marks: Vec<(LaneId, Mark)>) -> Result<()> {
    for (from, mark) in marks {
        stream.wait_for(&mark.event)?;
        let (mut state, epoch) = (state(), fence::now());
        let lane = state.lane(facts);
        (lane.last_free, lane.is_wanted) = (Some(epoch), true);
        let to = Pending {
            lane: facts.id,
            epoch,
        };
        state.pieces.pass_on(from, mark.epoch, Some(to));
    }
    Ok(())
}
