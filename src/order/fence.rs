//! Tells, without waiting, when all GPU work submitted before some moment has ended.
//!
//! A free only reads a clock. Later, one event is recorded in each context, which covers every free
//! since the last; so the cost does not grow with the number of frees.

use std::collections::hash_map::Entry;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::captures;
use super::contexts::{self, KeepAlive, Known};
use crate::base::error::{Error, Result, retry_once};
use crate::base::sync::{CachePadded, Map, Mutex, Rank, get_or_try_init, new_map};
use crate::driver::stream::{CONTEXT_EVENTS_SINCE, Event, LastingEvent, RelaxedCapture};
use crate::driver::{self, Context};
use crate::patch::{self, Trust};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Epoch(u64);

struct Marker {
    event: Event,
    in_flight: Option<Epoch>,
    /// Work submitted before this has ended.
    passed: Epoch,
    /// It follows the work that the last free did not wait for, and none that came later.
    skipped: Option<LastingEvent>,
}

struct Markers {
    by_context: Map<Context, Marker>,
    scratch: Vec<Context>,
}

static CLOCK: CachePadded<AtomicU64> = CachePadded(AtomicU64::new(1));
static MARKERS: CachePadded<Mutex<Markers>> = CachePadded(Mutex::new(
    Rank::Fence,
    Markers {
        by_context: new_map(),
        scratch: Vec::new(),
    },
));

#[inline]
pub fn now() -> Epoch {
    Epoch(CLOCK.load(SeqCst))
}

#[inline]
pub fn prefetch() {
    crate::base::sync::prefetch(&CLOCK);
}

pub fn tick() -> Epoch {
    Epoch(CLOCK.fetch_add(1, SeqCst) + 1)
}

/// False where no fence can be had, so that memory must be released as stock does.
#[inline(always)]
pub fn is_possible() -> bool {
    is_supported() && !captures::may_have_missed_one()
}

#[inline(always)]
pub fn is_supported() -> bool {
    static HAS_CONTEXT_EVENTS: OnceLock<bool> = OnceLock::new();
    let ask = || driver::version().map(|version| version >= CONTEXT_EVENTS_SINCE);
    patch::trusts(Trust::FENCE) && matches!(get_or_try_init(&HAS_CONTEXT_EVENTS, ask), Ok(true))
}

/// Moves the fence towards `wanted` in the chosen contexts. Work there from before any epoch
/// *below* the result has ended. It stands still while a capture is open.
pub fn advance(_: &KeepAlive, chosen: impl Fn(&Known) -> bool, wanted: Epoch) -> Result<Epoch> {
    if !patch::verify(Trust::FENCE) || !is_possible() {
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
        passed = passed.min(marker_of(by_context, context)?.advance(context, wanted)?);
    }
    Ok(passed)
}

/// Moves the fence in one context, and says whether its work from before `epoch` has ended.
pub fn has_passed(alive: &KeepAlive, context: Context, epoch: Epoch) -> Result<bool> {
    Ok(epoch < advance(alive, |known| known.context == context, epoch)?)
}

/// Call this in place of a free's wait for the chosen contexts. It gives the free's epoch, or `None`
/// if the free must wait after all.
pub fn skip_wait(chosen: impl Fn(&Known) -> bool) -> Option<Epoch> {
    let _alive = contexts::keep_alive()?;
    let Markers {
        by_context,
        scratch,
    } = &mut *MARKERS.lock();
    scratch.clear();
    contexts::collect(chosen, scratch);
    let record = |&context: &Context| marker_of(by_context, context)?.record_skipped(context);
    captures::while_none(|| scratch.iter().try_for_each(record))?.ok()?;
    Some(now())
}

/// Makes up for the skipped waits from before any epoch below the result. Unlike a wait for the
/// fence it takes in no later work, which could be waiting for this thread.
pub fn wait_for_skipped(_: &KeepAlive, chosen: impl Fn(&Known) -> bool) -> Result<Epoch> {
    let (epoch, mut listed) = (tick(), Vec::new());
    contexts::collect(chosen, &mut listed);
    let _relaxed = RelaxedCapture::enter()?;
    let skipped = |context| MARKERS.lock().by_context.get(&context)?.skipped;
    for event in listed.into_iter().filter_map(skipped) {
        retry_once(|| event.synchronize())?;
    }
    Ok(epoch)
}

#[inline]
fn marker_of(all: &mut Map<Context, Marker>, context: Context) -> Result<&mut Marker> {
    Ok(match all.entry(context) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => new.insert(Marker::new(context)?),
    })
}

impl Marker {
    fn new(context: Context) -> Result<Marker> {
        let _entered = context.enter()?;
        Ok(Marker {
            event: Event::new()?,
            in_flight: None,
            passed: Epoch(0),
            skipped: None,
        })
    }

    fn record_skipped(&mut self, context: Context) -> Result<()> {
        let event = match self.skipped {
            Some(event) => event,
            None => *self.skipped.insert(LastingEvent::new(context)?),
        };
        event.record_context(context)
    }

    fn advance(&mut self, context: Context, wanted: Epoch) -> Result<Epoch> {
        self.poll()?;
        if self.in_flight.is_none() && self.passed <= wanted {
            let _entered = context.enter()?;
            let record = || {
                let epoch = tick();
                self.event.record_context(context).map(|()| epoch)
            };
            self.in_flight = captures::while_none(record).transpose()?;
            self.poll()?;
        }
        Ok(self.passed)
    }

    fn poll(&mut self) -> Result<()> {
        if let Some(epoch) = self.in_flight
            && self.event.is_complete()?
        {
            self.passed = epoch;
            self.in_flight = None;
        }
        Ok(())
    }
}

/// Its event has gone with it.
pub fn context_ended(context: Context) {
    std::mem::forget(MARKERS.lock().by_context.remove(&context));
}
