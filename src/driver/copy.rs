//! Filling and copying memory, and knowing when that work has ended.

use std::mem::ManuallyDrop;
use std::ops::Range;

use super::Context;
use super::loader::{entry_points, output};
use super::stream::{Event, RelaxedCapture, Stream, StreamRef};
use super::sys::{CU_STREAM_LEGACY, CU_STREAM_PER_THREAD};
use super::vmm::Mapping;
use crate::error::Result;

const CUDA_ERROR_STREAM_CAPTURE_IMPLICIT: i32 = 906;

entry_points! { unobserved;
    fn cuCtxGetId(context: Context, id: &mut u64);
    fn cuStreamGetCtx(stream: StreamRef, context: &mut usize);
    fn cuEventSynchronize(event: usize);
    fn cuMemUnmap(base: usize, size: usize);
    unsafe fn cuMemcpyHtoDAsync_v2(to: usize, from: *const u8, count: usize, stream: StreamRef);
    unsafe fn cuMemcpyAsync(to: usize, from: usize, count: usize, stream: StreamRef);
}

/// Makes `range` hold `head` and then zeros, before it returns. That happens on a stream of its
/// own, behind none of the program's work and outside its captures. Needs a current context.
pub fn initialize(range: Range<usize>, head: &[u8]) -> Result<()> {
    let _relaxed = RelaxedCapture::enter()?;
    let stream = Stream::new()?;
    let mut outcome = stream.zero(range.start, range.len());
    if outcome.is_ok() && !head.is_empty() {
        // SAFETY: `head` outlives the wait.
        outcome = unsafe { cuMemcpyHtoDAsync_v2(range.start, head.as_ptr(), head.len(), *stream) };
    }
    // The caller unmaps after a failure, so a wait that may have left work running is repeated.
    outcome.and(stream.synchronize().or_else(|_| stream.synchronize()))
}

/// Copies between any two kinds of memory on the default stream, and waits for that.
///
/// # Safety
/// An address in host memory is valid for `count` bytes.
pub unsafe fn copy(to: usize, from: usize, count: usize) -> Result<()> {
    let stream = StreamRef(CU_STREAM_LEGACY);
    // SAFETY: the caller's promise holds until the wait has ended.
    unsafe { cuMemcpyAsync(to, from, count, stream) }?;
    stream.synchronize()
}

/// Unmaps, for a caller that must know whether the addresses can be used again.
pub fn unmap(mapping: Mapping) -> Result<()> {
    let range = ManuallyDrop::new(mapping).range();
    cuMemUnmap(range.start, range.len())
}

/// `None` for a default stream, which belongs to whichever context is current.
pub fn context_of(stream: StreamRef) -> Result<Option<Context>> {
    if matches!(stream.0, 0 | CU_STREAM_LEGACY | CU_STREAM_PER_THREAD) {
        return Ok(None);
    }
    output(|context| cuStreamGetCtx(stream, context)).map(Context::from_handle)
}

/// Whether work on `stream` would go into a capture, or end one.
pub fn touches_capture(stream: StreamRef) -> Result<bool> {
    match stream.is_capturing() {
        Err(error) if error.driver_code() == Some(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) => Ok(true),
        answer => answer,
    }
}

/// One life of a context. A primary context keeps its handle over a reset, but not its objects.
#[derive(Debug, Clone, Copy)]
pub struct Lifetime {
    pub context: Context,
    id: u64,
}

impl Lifetime {
    pub fn of(context: Context) -> Result<Lifetime> {
        let id = output(|id| cuCtxGetId(context, id))?;
        Ok(Lifetime { context, id })
    }

    pub fn has_ended(self) -> Result<bool> {
        const CUDA_ERROR_INVALID_CONTEXT: i32 = 201;
        const CUDA_ERROR_CONTEXT_IS_DESTROYED: i32 = 709;
        match Lifetime::of(self.context) {
            Ok(now) => Ok(now.id != self.id),
            Err(error) => match error.driver_code() {
                Some(CUDA_ERROR_INVALID_CONTEXT | CUDA_ERROR_CONTEXT_IS_DESTROYED) => Ok(true),
                _ => Err(error),
            },
        }
    }
}

/// A point in a stream's work. Unlike a bare event, it may outlive a reset of the device.
#[derive(Debug)]
pub struct Milestone {
    event: Option<Event>,
    lifetime: Lifetime,
}

impl Milestone {
    /// `context` is current, and is the stream's.
    pub fn record(stream: StreamRef, context: Context) -> Result<Milestone> {
        let lifetime = Lifetime::of(context)?;
        let event = Event::new()?;
        event.record(stream)?;
        Ok(Milestone {
            event: Some(event),
            lifetime,
        })
    }

    pub fn wait(&self) -> Result<()> {
        match &self.event {
            Some(event) if !self.lifetime.has_ended()? => {
                let _relaxed = RelaxedCapture::enter()?;
                cuEventSynchronize(event.handle())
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
