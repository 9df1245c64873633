//! One freed segment, left mapped for the next allocation at the same addresses. Mapping and
//! unmapping its shadow would be half of the cost of a small GSan allocation.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Instant;

use super::segment::Segment;
use crate::chore::{Chore, Next};
use crate::config::settings;
use crate::driver::Device;
use crate::intercept;
use crate::registry::{self, State};
use crate::sync::Mutex;

const MAX_BYTES: usize = 96 << 20;

struct Spare {
    segment: Segment,
    device: Device,
    since: Instant,
}

/// Held while a spare is unmapped, so that whoever wants its addresses waits for that.
static SPARE: Mutex<Option<Spare>> = Mutex::new(None);
static IS_STOPPED: AtomicBool = AtomicBool::new(false);
/// The background thread will look again by itself. Changes only while the spare is locked.
static IS_TENDED: AtomicBool = AtomicBool::new(false);
static CHORE: Chore = Chore::new("gpumem-spare", release_if_idle, false);

/// Keeps a segment on which all work has ended, or hands it back. Call it before its addresses
/// can be given to anybody else.
pub fn keep(segment: Segment, device: Device) -> Result<(), Segment> {
    let cap = MAX_BYTES.min(settings().cache_max.unwrap_or(MAX_BYTES));
    // Without the interception it could not give way to other allocations.
    let is_wanted = segment.range().len() <= cap && settings().cache && intercept::looks_intact();
    if !is_wanted || IS_STOPPED.load(SeqCst) || !CHORE.is_available() {
        return Err(segment);
    }
    registry::set_state(segment.range().start, State::Parked);
    let since = Instant::now();
    let mut place = SPARE.lock();
    *place = Some(Spare {
        segment,
        device,
        since,
    });
    if !IS_TENDED.swap(true, SeqCst) {
        CHORE.request();
    }
    Ok(())
}

/// The spare if it is just this one. Afterwards nothing else is mapped in `range`.
pub fn take(range: &Range<usize>, device: Device) -> Option<Segment> {
    let mut place = SPARE.lock();
    let spare = place.take()?;
    if spare.segment.range() != *range || spare.device != device || !intercept::verify() {
        drop(spare);
        return None;
    }
    registry::set_state(range.start, State::Live);
    Some(spare.segment)
}

/// The program has a segment's handle or has changed its access, and could do so with any.
pub fn stop() {
    IS_STOPPED.store(true, SeqCst);
    flush(|_| true);
}

pub fn flush(chosen: impl Fn(Device) -> bool) {
    let mut place = SPARE.lock();
    drop(place.take_if(|spare| chosen(spare.device)));
}

pub fn cached_bytes(device: Device) -> usize {
    let place = SPARE.lock();
    let spare = place.as_ref().filter(|spare| spare.device == device);
    spare.map_or(0, |spare| spare.segment.range().len())
}

fn release_if_idle() -> Next {
    let (mut place, idle) = (SPARE.lock(), settings().cache_idle);
    drop(place.take_if(|spare| spare.since.elapsed() >= idle));
    let due = place
        .as_ref()
        .and_then(|spare| spare.since.checked_add(idle));
    IS_TENDED.store(due.is_some(), SeqCst);
    due.map_or(Next::WhenRequested, Next::At)
}
