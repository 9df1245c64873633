//! Gives `cuMemAlloc` memory back without waiting for the program's GPU work.
//!
//! `cuMemFree` waits for the whole context, and blocks other threads' launches meanwhile. A free in
//! stream order, on a stream that has no other work, does neither.

use std::sync::Arc;

use crate::base::error::{Result, retry_once};
use crate::base::sync::{Map, Mutex, Rank, new_map};
use crate::driver::stream::{RelaxedCapture, Stream};
use crate::driver::{Context, api};
use crate::order::contexts::KeepAlive;

static STREAMS: Mutex<Map<Context, Arc<Stream>>> = Mutex::new(Rank::Leaf, new_map());

/// Makes the context's stream. Call it early: creating a stream while kernels run can hang NCCL.
pub fn prepare(_: &KeepAlive, context: Context) -> Result<Arc<Stream>> {
    if let Some(stream) = STREAMS.lock().get(&context) {
        return Ok(stream.clone());
    }
    let _entered = context.enter()?;
    let stream = Arc::new(Stream::new()?);
    Ok(STREAMS.lock().entry(context).or_insert(stream).clone())
}

/// No work may still use the memory at `base`, which belongs to `context`. No free hook runs.
pub fn free_without_waiting(alive: &KeepAlive, context: Context, base: usize) -> Result<()> {
    let _relaxed = RelaxedCapture::enter()?;
    let _entered = context.enter()?;
    let stream = prepare(alive, context)?;
    api::cuMemFreeAsync(base, **stream)?;
    // The free has been accepted, so it must not be reported as one that can be repeated.
    let _ = retry_once(|| stream.synchronize());
    Ok(())
}

/// The context's stream has gone with it.
pub(super) fn context_ended(context: Context) {
    std::mem::forget(STREAMS.lock().remove(&context));
}
