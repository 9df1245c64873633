//! Tells, without waiting, when all GPU work submitted before some moment has ended.
//!
//! A free only reads a clock. Later, one event is recorded in each context, which covers every free
//! since the last; so the cost does not grow with the number of frees.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::captures;
use super::contexts::{self, KeepAlive, Known};
pub use super::objects::Epoch;
use super::objects::{self, Objects, event_in};
use crate::base::error::{Error, Result, retry_once};
use crate::base::sync::{CachePadded, get_or_try_init};
use crate::driver::stream::{CONTEXT_EVENTS_SINCE, RelaxedCapture};
use crate::driver::{self, Context};
use crate::patch::{self, Trust};

static CLOCK: CachePadded<AtomicU64> = CachePadded::new(AtomicU64::new(1));

/// The present epoch. Work that is already queued has ended once [`advance`] gives a later one.
#[inline]
pub fn now() -> Epoch {
    Epoch(CLOCK.load(SeqCst))
}

#[inline]
pub fn prefetch() {
    crate::base::sync::prefetch(&CLOCK);
}

/// Advances the clock, and gives an epoch that is later than any read before.
pub fn tick() -> Epoch {
    Epoch(CLOCK.fetch_add(1, SeqCst) + 1)
}

/// Whether the fence can be used. If not, freed memory must be released as stock does.
#[inline(always)]
pub fn is_possible() -> bool {
    is_supported() && !captures::may_have_missed_one()
}

/// As [`is_possible`], apart from captures that began before the interception.
#[inline(always)]
pub fn is_supported() -> bool {
    static HAS_CONTEXT_EVENTS: OnceLock<bool> = OnceLock::new();
    let ask = || driver::version().map(|version| version >= CONTEXT_EVENTS_SINCE);
    patch::trusts(Trust::FENCE) && matches!(get_or_try_init(&HAS_CONTEXT_EVENTS, ask), Ok(true))
}

/// Moves the fence towards `wanted` in the chosen contexts, without waiting. Their work from before any epoch
/// *below* the result has ended. No new event is recorded while a capture is open.
pub fn advance(_: &KeepAlive, chosen: impl Fn(&Known) -> bool, wanted: Epoch) -> Result<Epoch> {
    if !patch::verify(Trust::FENCE) || !is_possible() {
        return Err(Error::Unsupported("earlier work cannot be ordered".into()));
    }
    let _relaxed = RelaxedCapture::enter()?;
    let mut all = objects::ALL.lock();
    // The tick comes before the contexts are listed: one that is created later has only later work.
    let mut passed = tick();
    for context in contexts::list(chosen) {
        passed = passed.min(advance_in(
            all.entry(context).or_default(),
            context,
            wanted,
        )?);
    }
    Ok(passed)
}

/// Moves the fence in one context, and says whether its work from before `epoch` has ended.
pub fn has_passed(alive: &KeepAlive, context: Context, epoch: Epoch) -> Result<bool> {
    Ok(epoch < advance(alive, |known| known.context == context, epoch)?)
}

/// Records events in the chosen contexts in place of a free's wait for them. Gives the free's epoch, or
/// `None` if the free must wait after all.
pub fn skip_wait(chosen: impl Fn(&Known) -> bool) -> Option<Epoch> {
    let _alive = contexts::keep_alive()?;
    let (mut all, listed) = (objects::ALL.lock(), contexts::list(chosen));
    let record = |context| {
        event_in(&mut all.entry(context).or_default().skipped, context)?.record_context(context)
    };
    captures::while_none(|| listed.into_iter().try_for_each(record))?.ok()?;
    Some(now())
}

/// Makes the waits that were skipped before any epoch below the result. Unlike the fence, their events cover
/// no later work, which could be waiting for this thread.
pub fn wait_for_skipped(_: &KeepAlive, chosen: impl Fn(&Known) -> bool) -> Result<Epoch> {
    let (epoch, listed) = (tick(), contexts::list(chosen));
    let _relaxed = RelaxedCapture::enter()?;
    let skipped = |context| objects::ALL.lock().get(&context)?.skipped;
    for event in listed.into_iter().filter_map(skipped) {
        retry_once(|| event.synchronize())?;
    }
    Ok(epoch)
}

fn advance_in(objects: &mut Objects, context: Context, wanted: Epoch) -> Result<Epoch> {
    let event = event_in(&mut objects.fence, context)?;
    let poll = |objects: &mut Objects| -> Result<()> {
        if let Some(epoch) = objects.in_flight
            && event.is_complete()?
        {
            (objects.passed, objects.in_flight) = (epoch, None);
        }
        Ok(())
    };
    poll(objects)?;
    if objects.in_flight.is_none() && objects.passed <= wanted {
        let _entered = context.enter()?;
        let record = || {
            let epoch = tick();
            event.record_context(context).map(|()| epoch)
        };
        objects.in_flight = captures::while_none(record).transpose()?;
        poll(objects)?;
    }
    Ok(objects.passed)
}
