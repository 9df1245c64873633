//! Filling and copying memory.

use std::ops::Range;

use super::StreamRef;
use super::loader::entry_points;
use super::stream::{RelaxedCapture, Stream};
use crate::base::error::{Result, retry_once};

entry_points! { unobserved;
    unsafe fn cuMemcpyHtoDAsync_v2(to: usize, from: *const u8, count: usize, stream: StreamRef);
    unsafe fn cuMemcpyAsync(to: usize, from: usize, count: usize, stream: StreamRef);
}

/// Makes `range` hold `head` and then zeros, and waits for that. The work has a stream of its own, behind
/// none of the program's work and outside its captures. A context must be current.
pub fn initialize(range: Range<usize>, head: &[u8]) -> Result<()> {
    let _relaxed = RelaxedCapture::enter()?;
    let stream = Stream::new()?;
    let mut outcome = stream.zero(range.start, range.len());
    if outcome.is_ok() && !head.is_empty() {
        // SAFETY: `head` outlives the wait.
        outcome = unsafe { cuMemcpyHtoDAsync_v2(range.start, head.as_ptr(), head.len(), *stream) };
    }
    // The caller unmaps after a failure, so a wait that may have left work running is repeated.
    outcome.and(retry_once(|| stream.synchronize()))
}

/// Copies between any two kinds of memory on `stream`, and waits for that.
///
/// # Safety
/// An address in host memory is valid for `count` bytes.
pub unsafe fn copy_on(stream: StreamRef, to: usize, from: usize, count: usize) -> Result<()> {
    // SAFETY: the caller's promise holds until the wait has ended.
    unsafe { cuMemcpyAsync(to, from, count, stream) }?;
    stream.synchronize()
}
