//! Streams, events and stream capture.

use super::api::*;
use super::context::Lifetime;
use super::loader::{entry_points, output, release_with_retry};
use super::{Context, StreamRef, sys};
use crate::base::error::Result;

// These are never intercepted, so the warm paths need not pay for hiding them.
entry_points! { observed;
    fn cuStreamGetId(stream: StreamRef, id: &mut u64);
    fn cuGraphDestroy(graph: usize);
    fn cuStreamIsCapturing(stream: usize, status: &mut i32);
}

entry_points! { unobserved;
    fn cuStreamGetCtx(stream: StreamRef, context: &mut usize);
    fn cuStreamGetFlags(stream: StreamRef, flags: &mut u32);
    fn cuStreamQuery(stream: StreamRef);
    fn cuMemsetD8Async(address: usize, byte: u8, count: usize, stream: usize);
    fn cuEventCreate(event: &mut usize, flags: u32);
    fn cuEventDestroy_v2(event: usize);
    fn cuEventQuery(event: usize);
    fn cuCtxRecordEvent(context: Context, event: usize);
    fn cuThreadExchangeStreamCaptureMode(mode: &mut i32);
    fn cuStreamGetCaptureInfo_v2(
        stream: usize, status: &mut i32, id: &mut u64,
        graph: Option<&mut usize>, nodes: Option<&mut usize>, node_count: Option<&mut usize>,
    );
}

/// The first driver with `cuCtxRecordEvent`.
pub const CONTEXT_EVENTS_SINCE: i32 = 12050;

/// A stream's id, and the flags by which its work is ordered with the legacy stream's.
#[derive(Debug, Clone, Copy)]
pub struct Lane {
    pub id: u64,
    pub is_legacy: bool,
    pub is_blocking: bool,
}

impl Lane {
    /// Whether new work on either of two streams of one context waits for the other's earlier work.
    pub fn takes_turns_with(self, other: Lane) -> bool {
        self.is_blocking && other.is_blocking && (self.is_legacy || other.is_legacy)
    }
}

impl StreamRef {
    /// Gives the stream's [`Lane`]. The handle must not be 0, and asking invalidates the stream's capture.
    pub fn lane(self) -> Result<Lane> {
        let flags = || output(|flags| cuStreamGetFlags(self, flags));
        Ok(Lane {
            id: self.id()?,
            is_legacy: self.0 == sys::CU_STREAM_LEGACY,
            is_blocking: self.is_default() || flags()? & sys::CU_STREAM_NON_BLOCKING == 0,
        })
    }

    /// Whether the handle stands for a default stream of whichever context is current.
    pub fn is_default(self) -> bool {
        [0, sys::CU_STREAM_LEGACY, sys::CU_STREAM_PER_THREAD].contains(&self.0)
    }

    pub fn context(self) -> Result<Context> {
        output(|context| cuStreamGetCtx(self, context)).map(Context)
    }

    /// Gives the stream's id, which is never reused and tells the threads' default streams apart. Asking for
    /// it invalidates a capture on this stream.
    pub fn id(self) -> Result<u64> {
        output(|id| cuStreamGetId(self, id))
    }

    pub fn wait_for(self, event: &Event) -> Result<()> {
        cuStreamWaitEvent(self, event.0, 0)
    }

    pub fn zero(self, address: usize, size: usize) -> Result<()> {
        cuMemsetD8Async(address, 0, size, self.0)
    }

    pub fn synchronize(self) -> Result<()> {
        cuStreamSynchronize(self)
    }

    /// Whether the stream's work has ended. Asking needs [`RelaxedCapture`], and invalidates its capture.
    pub fn is_idle(self) -> Result<bool> {
        is_ready(cuStreamQuery(self))
    }

    /// Whether the stream has a capture. An invalidated capture counts until it is ended.
    pub fn is_capturing(self) -> Result<bool> {
        let status = output(|status| cuStreamIsCapturing(self.0, status))?;
        Ok(status != sys::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Captures nothing on this stream of gpumem's, and gives the id that the driver gave that capture.
    pub fn next_capture_id(self) -> Result<u64> {
        cuStreamBeginCapture_v2(self, sys::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let id = output(|id| cuStreamGetCaptureInfo_v2(self.0, &mut 0, id, None, None, None));
        cuGraphDestroy(output(|graph| cuStreamEndCapture(self, graph))?)?;
        id
    }

    /// Whether work on the stream would go into a capture, or invalidate one.
    pub fn touches_capture(self) -> Result<bool> {
        match self.is_capturing() {
            Err(error) if error.driver_code() == Some(sys::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => {
                Ok(true)
            }
            answer => answer,
        }
    }
}

/// A non-blocking stream of ours. Forget it, rather than drop it, once its context has ended.
#[derive(Debug)]
pub struct Stream(StreamRef);

impl Stream {
    /// Creates a stream in the current context.
    pub fn new() -> Result<Stream> {
        let handle = output(|stream| cuStreamCreate(stream, sys::CU_STREAM_NON_BLOCKING))?;
        Ok(Stream(StreamRef(handle)))
    }
}

impl std::ops::Deref for Stream {
    type Target = StreamRef;

    fn deref(&self) -> &StreamRef {
        &self.0
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        release_with_retry(|| cuStreamDestroy_v2(self.0));
    }
}

/// An event without timing. Forget it, rather than drop it, once its context has ended.
#[derive(Debug)]
pub struct Event(usize);

impl Event {
    /// Creates an event in the current context.
    pub fn new() -> Result<Event> {
        output(|event| cuEventCreate(event, sys::CU_EVENT_DISABLE_TIMING)).map(Event)
    }

    pub fn record(&self, stream: StreamRef) -> Result<()> {
        cuEventRecord(self.0, stream)
    }

    /// Whether the event has completed. Without [`RelaxedCapture`], asking invalidates a global-mode capture.
    pub fn is_complete(&self) -> Result<bool> {
        is_ready(cuEventQuery(self.0))
    }
}

/// An event that gpumem never destroys, and that lasts until its context ends.
#[derive(Debug, Clone, Copy)]
pub struct LastingEvent(usize);

impl LastingEvent {
    pub fn new(context: Context) -> Result<LastingEvent> {
        let _entered = context.enter()?;
        Ok(LastingEvent(std::mem::ManuallyDrop::new(Event::new()?).0))
    }

    #[inline]
    pub fn record(self, stream: StreamRef) -> Result<()> {
        cuEventRecord(self.0, stream)
    }

    /// Makes the later work on `stream` wait for the event's last record.
    pub fn make_wait(self, stream: StreamRef) -> Result<()> {
        cuStreamWaitEvent(stream, self.0, 0)
    }

    /// Records the event after the work on all of the context's streams, which invalidates any capture there.
    pub fn record_context(self, context: Context) -> Result<()> {
        cuCtxRecordEvent(context, self.0)
    }

    /// Makes the context's later work wait for its earlier work, which invalidates any capture there.
    pub fn order_context(self, context: Context) -> Result<()> {
        self.record_context(context)?;
        cuCtxWaitEvent(context.0, self.0)
    }

    /// As [`Event::is_complete`].
    pub fn is_complete(self) -> Result<bool> {
        is_ready(cuEventQuery(self.0))
    }

    pub fn synchronize(self) -> Result<()> {
        cuEventSynchronize(self.0)
    }
}

fn is_ready(answer: Result<()>) -> Result<bool> {
    match answer {
        Err(error) if error.driver_code() == Some(sys::CUDA_ERROR_NOT_READY) => Ok(false),
        answer => answer.map(|()| true),
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        release_with_retry(|| cuEventDestroy_v2(self.0));
    }
}

/// While this guard lives, this thread's queries, waits and frees leave the program's captures valid.
#[must_use]
pub struct RelaxedCapture {
    previous_mode: i32,
}

impl RelaxedCapture {
    pub fn enter() -> Result<RelaxedCapture> {
        let mut mode = sys::CU_STREAM_CAPTURE_MODE_RELAXED;
        cuThreadExchangeStreamCaptureMode(&mut mode)?;
        Ok(RelaxedCapture {
            previous_mode: mode,
        })
    }
}

/// This thread's `CU_STREAM_CAPTURE_MODE_`.
pub fn thread_capture_mode() -> Result<i32> {
    Ok(RelaxedCapture::enter()?.previous_mode)
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        release_with_retry(|| cuThreadExchangeStreamCaptureMode(&mut self.previous_mode));
    }
}

/// A point in a stream's work. Unlike a bare event, it may outlive a reset of the device.
#[derive(Debug)]
pub struct Milestone {
    event: Option<Event>,
    lifetime: Lifetime,
}

impl Milestone {
    /// Marks the end of the stream's work, if it has any. `context` is the stream's, and must be current.
    pub fn unless_idle(stream: StreamRef, context: Context) -> Result<Option<Milestone>> {
        let _relaxed = RelaxedCapture::enter()?;
        if stream.is_idle()? {
            return Ok(None);
        }
        let lifetime = Lifetime::of(context)?;
        let event = Event::new()?;
        event.record(stream)?;
        Ok(Some(Milestone {
            event: Some(event),
            lifetime,
        }))
    }

    /// Waits for the work before the milestone, unless its context has ended.
    pub fn wait(&self) -> Result<()> {
        match &self.event {
            Some(event) if !self.lifetime.has_ended()? => {
                let _relaxed = RelaxedCapture::enter()?;
                cuEventSynchronize(event.0)
            }
            _ => Ok(()),
        }
    }
}

impl Drop for Milestone {
    fn drop(&mut self) {
        if self.lifetime.has_ended() != Ok(false) {
            std::mem::forget(self.event.take());
        }
    }
}
