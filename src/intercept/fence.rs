//! Tells, without waiting, when all GPU work submitted before some moment has ended.
//!
//! A free only reads a clock. Later, one event is recorded in each context, which covers every free
//! since the last; so the cost does not grow with the number of frees.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::contexts::{self, Known, Pin};
use super::{captures, is_active, verify};
use crate::driver::stream::{CONTEXT_EVENTS_SINCE, Event, RelaxedCapture};
use crate::driver::{self, Context};
use crate::error::{Error, Result};
use crate::sync::{Apart, Map, Mutex, get_or_try_init, new_map};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp(u64);

struct Marker {
    event: Event,
    in_flight: Option<Stamp>,
    /// Work submitted before this has ended.
    passed: Stamp,
}

struct Markers {
    by_context: Map<Context, Marker>,
    scratch: Vec<Context>,
}

static CLOCK: Apart<AtomicU64> = Apart(AtomicU64::new(1));
static MARKERS: Apart<Mutex<Markers>> = Apart(Mutex::new(Markers {
    by_context: new_map(),
    scratch: Vec::new(),
}));

#[inline]
pub fn now() -> Stamp {
    Stamp(CLOCK.load(SeqCst))
}

#[inline]
pub fn prefetch() {
    crate::sync::prefetch(&CLOCK);
}

pub fn tick() -> Stamp {
    Stamp(CLOCK.fetch_add(1, SeqCst) + 1)
}

/// False where no fence can be had, so that memory must be released as stock does.
#[inline]
pub fn is_possible() -> bool {
    is_supported() && !captures::may_be_hidden()
}

#[inline]
pub fn is_supported() -> bool {
    static HAS_CONTEXT_EVENTS: OnceLock<bool> = OnceLock::new();
    let ask = || driver::version().map(|version| version >= CONTEXT_EVENTS_SINCE);
    is_active() && matches!(get_or_try_init(&HAS_CONTEXT_EVENTS, ask), Ok(true))
}

/// Moves the fence towards `wanted` in the chosen contexts. Work there from before any stamp
/// *below* the result has ended. It stands still while a capture is open.
pub fn advance(_: &Pin, chosen: impl Fn(&Known) -> bool, wanted: Stamp) -> Result<Stamp> {
    if !verify() || !is_possible() {
        return Err(Error::Unsupported("earlier work cannot be ordered".into()));
    }
    let _relaxed = RelaxedCapture::enter()?;
    let Markers {
        by_context,
        scratch,
    } = &mut *MARKERS.lock();
    // Before the contexts are listed: one that is created later has only later work.
    let mut passed = tick();
    scratch.clear();
    contexts::collect(chosen, scratch);
    for &context in scratch.iter() {
        let marker = match by_context.entry(context) {
            std::collections::hash_map::Entry::Occupied(known) => known.into_mut(),
            std::collections::hash_map::Entry::Vacant(new) => new.insert(Marker::new(context)?),
        };
        passed = passed.min(marker.advance(context, wanted)?);
    }
    Ok(passed)
}

impl Marker {
    fn new(context: Context) -> Result<Marker> {
        let _entered = context.enter()?;
        Ok(Marker {
            event: Event::new()?,
            in_flight: None,
            passed: Stamp(0),
        })
    }

    fn advance(&mut self, context: Context, wanted: Stamp) -> Result<Stamp> {
        self.poll()?;
        if self.in_flight.is_none() && self.passed <= wanted {
            let _entered = context.enter()?;
            let record = || {
                let stamp = tick();
                self.event.record_context(context).map(|()| stamp)
            };
            self.in_flight = captures::while_none(record).transpose()?;
            self.poll()?;
        }
        Ok(self.passed)
    }

    fn poll(&mut self) -> Result<()> {
        if let Some(stamp) = self.in_flight
            && self.event.is_complete()?
        {
            self.passed = stamp;
            self.in_flight = None;
        }
        Ok(())
    }
}

/// Its event has gone with it.
pub fn context_ended(context: Context) {
    std::mem::forget(MARKERS.lock().by_context.remove(&context));
}
