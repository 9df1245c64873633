//! Gives `cuMemAlloc` memory back without waiting for the program's GPU work.
//!
//! `cuMemFree` waits for the whole context, and blocks other threads' launches meanwhile. A free in
//! stream order, on a stream that has no other work, does neither.

use crate::base::error::{Result, retry_once};
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Context, api};
use crate::order::contexts::{self, KeepAlive};

/// Frees the memory at `base`, which belongs to `context`. No work may still use it, and no free hook runs.
pub fn free_without_waiting(alive: &KeepAlive, context: Context, base: usize) -> Result<()> {
    let _relaxed = RelaxedCapture::enter()?;
    let _entered = context.enter()?;
    let stream = contexts::own_stream(alive, context)?;
    api::cuMemFreeAsync(base, stream)?;
    // The free has been accepted, so it must not be reported as one that can be repeated.
    let _ = retry_once(|| stream.synchronize());
    Ok(())
}
