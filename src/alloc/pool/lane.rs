//! What the pool knows of one of the program's streams.

use std::collections::VecDeque;
use std::sync::Arc;

use super::pieces::LaneId;
use crate::base::error::Result;
use crate::base::sync::{Map, Mutex, Rank, new_map};
use crate::driver::stream::{Event, LastingEvent};
use crate::driver::{Context, Device, StreamRef, devices, sys};
use crate::order::contexts;
use crate::order::fence::{self, Epoch};

/// A stream gets a mark each time that it has freed this part of the device and not reused it.
const UNMARKED_DIVISOR: usize = 64;
const MAX_MARKS: usize = 8;

static BARRIERS: Mutex<Map<Context, LastingEvent>> = Mutex::new(Rank::Leaf, new_map());

/// What stays true of a stream for its whole life.
#[derive(Debug, Clone, Copy)]
pub struct Facts {
    pub id: LaneId,
    /// The program's handle, which is valid only while [`Lane::can_be_asked`].
    pub stream: StreamRef,
    pub context: Context,
    pub device: Device,
    pub is_primary: bool,
    /// gpumem will hear of its context's end, so it may keep events there.
    is_followed: bool,
    /// It takes turns with the legacy stream, or is that stream.
    is_blocking: bool,
    barrier: Option<LastingEvent>,
    most_unmarked: usize,
}

impl Facts {
    #[cold]
    pub fn of(stream: StreamRef, id: LaneId) -> Result<Facts> {
        let context = stream.context()?;
        let _entered = context.enter()?;
        contexts::notice_current();
        let (device, known) = (Context::current_device()?, contexts::find(context));
        let is_blocking = stream.is_default() || stream.is_blocking()?;
        let barrier = (is_blocking && known.is_some()).then(|| barrier_of(context));
        Ok(Facts {
            id,
            stream,
            context,
            device,
            is_primary: known.is_some_and(|known| known.is_primary),
            is_followed: known.is_some(),
            is_blocking,
            barrier: barrier.transpose()?,
            most_unmarked: devices::get(device)?.total_memory / UNMARKED_DIVISOR,
        })
    }

    /// A free on a blocking stream comes after the legacy stream's work, and one on the legacy
    /// stream after that of all blocking streams. That holds only if something is queued there.
    #[inline]
    pub fn order_free(&self, stream: StreamRef) -> Result<()> {
        match self.barrier {
            Some(event) => event.record(stream),
            None if self.is_blocking => self.record_new(stream).map(drop),
            None => Ok(()),
        }
    }

    #[cold]
    pub fn record_new(&self, stream: StreamRef) -> Result<Event> {
        let _entered = self.context.enter()?;
        let event = Event::new()?;
        event.record(stream).map(|()| event)
    }
}

fn barrier_of(context: Context) -> Result<LastingEvent> {
    if let Some(&event) = BARRIERS.lock().get(&context) {
        return Ok(event);
    }
    let event = LastingEvent::new(context)?;
    Ok(*BARRIERS.lock().entry(context).or_insert(event))
}

pub fn context_ended(context: Context) {
    BARRIERS.lock().remove(&context);
}

/// An event that follows the stream's frees from before `epoch`. Drop it with no lock held.
#[derive(Clone)]
pub struct Mark {
    pub event: Arc<Event>,
    pub epoch: Epoch,
    /// It follows no later work than a free's, so another stream may be made to wait for it.
    pub is_at_free: bool,
}

pub struct Lane {
    pub facts: Facts,
    /// The epoch of its last free, until that is known to have been reached.
    pub last_free: Option<Epoch>,
    /// Its frees from before this have been reached.
    pub passed: Epoch,
    /// The epoch of the last question about its progress.
    pub sealed: Epoch,
    /// Oldest first.
    pub marks: VecDeque<Mark>,
    pub unmarked_bytes: usize,
    /// Another stream has found no memory while this one had some.
    pub is_wanted: bool,
    /// The most that a pool had in use at a free that the stream has yet to reach.
    pub most_used: usize,
    /// The stream has not been destroyed, and its handle means the same in every thread.
    pub can_be_asked: bool,
}

impl Lane {
    pub fn new(facts: Facts) -> Lane {
        let now = fence::now();
        Lane {
            facts,
            last_free: None,
            passed: now,
            sealed: now,
            marks: VecDeque::new(),
            unmarked_bytes: 0,
            is_wanted: false,
            most_used: 0,
            can_be_asked: facts.is_primary && facts.stream.0 != sys::CU_STREAM_PER_THREAD,
        }
    }

    #[inline]
    pub fn needs_mark(&self) -> bool {
        self.is_wanted || self.unmarked_bytes >= self.facts.most_unmarked
    }

    /// Gives the epoch for a mark that is about to be recorded.
    pub fn begin_mark(&mut self) -> Option<Epoch> {
        (self.unmarked_bytes, self.is_wanted) = (0, false);
        self.sealed = fence::tick();
        self.facts.is_followed.then_some(self.sealed)
    }

    /// Gives the mark that it replaces.
    pub fn add_mark(&mut self, mark: Mark) -> Option<Mark> {
        self.marks.push_back(mark);
        (self.marks.len() > MAX_MARKS).then(|| self.marks.pop_front())?
    }

    /// The earliest mark that another stream can wait for in order to use what was freed at `epoch`.
    pub fn mark_after(&self, epoch: Epoch) -> Option<&Mark> {
        let mut marks = self.marks.iter();
        marks.find(|mark| mark.is_at_free && epoch < mark.epoch)
    }
}
