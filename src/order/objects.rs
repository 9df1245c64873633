//! The stream and the events that gpumem has in each context.
//!
//! Each is made on first need and never destroyed, since the driver destroys it with its context.

use crate::base::error::Result;
use crate::base::sync::{CachePadded, Map, Mutex, Rank, new_map};
use crate::driver::stream::{LastingEvent, Stream};
use crate::driver::{Context, StreamRef};

/// A moment on the fence's clock.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Epoch(pub(super) u64);

#[derive(Default)]
pub struct Objects {
    /// This stream has none of the program's work, so a wait for it ends at once.
    stream: Option<StreamRef>,
    pub(super) fence: Option<LastingEvent>,
    /// The epoch at which the fence was recorded, until the context has got there.
    pub(super) in_flight: Option<Epoch>,
    /// The context's work from before this epoch has ended.
    pub(super) passed: Epoch,
    /// This event follows the work that the last free did not wait for, and no later work.
    pub(super) skipped: Option<LastingEvent>,
    /// All of the context's later work waits for this event.
    pub(super) barrier: Option<LastingEvent>,
}

pub(super) static ALL: CachePadded<Mutex<Map<Context, Objects>>> =
    CachePadded::new(Mutex::new(Rank::Fence, new_map()));

/// Gives the event in `place`, which is made in `context` if there is none yet.
#[inline]
pub(super) fn event_in(place: &mut Option<LastingEvent>, context: Context) -> Result<LastingEvent> {
    match *place {
        Some(event) => Ok(event),
        None => Ok(*place.insert(LastingEvent::new(context)?)),
    }
}

/// Gives gpumem's stream in `context`, which must stay alive meanwhile.
pub(super) fn stream_in(context: Context) -> Result<StreamRef> {
    if let Some(stream) = ALL.lock().get(&context).and_then(|objects| objects.stream) {
        return Ok(stream);
    }
    let _entered = context.enter()?;
    let (new, mut all) = (Stream::new()?, ALL.lock());
    let place = &mut all.entry(context).or_default().stream;
    Ok(*place.get_or_insert_with(|| **std::mem::ManuallyDrop::new(new)))
}

/// Drops the record of what has gone with `context`.
pub(super) fn forget(context: Context) {
    ALL.lock().remove(&context);
}
