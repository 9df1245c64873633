//! Makes the GPU wait for a context's earlier work, where `cuMemFree` would make the host wait.
//!
//! A barrier orders only the context's own later work. So none is used where anything else could write to a
//! new buffer unseen, and whoever opens a buffer to others first waits for the last barrier.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::captures;
use super::contexts::{self, KeepAlive};
use super::fence::{self, Epoch};
use super::objects::{self, event_in};
use crate::base::error::{Result, retry_once};
use crate::base::program;
use crate::driver::Context;
use crate::driver::stream::RelaxedCapture;
use crate::patch::{self, Trust};

static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// Makes all later work in `context` follow the work from before any epoch below the result. Gives `None`
/// where a barrier would not be safe, as beside another context or during a capture.
pub fn insert(context: Context) -> Option<Epoch> {
    if !patch::trusts(Trust::ANSWERS) || program::may_bypass_streams() {
        return None;
    }
    let mut all = objects::ALL.lock();
    // A context that is added after the check below waits for this lock, and then for the event.
    IS_IN_USE.store(true, SeqCst);
    let record_and_wait = || -> Result<Epoch> {
        let event = event_in(&mut all.entry(context).or_default().barrier, context)?;
        let epoch = fence::tick();
        event.order_context(context).map(|()| epoch)
    };
    let is_alone = contexts::first(|known| known.context != context).is_none();
    if !is_alone {
        return None;
    }
    captures::while_none(record_and_wait)?.ok()
}

/// Waits for the work before the last barrier, which stock would have waited for in that free.
pub fn wait(_: &KeepAlive) -> Result<()> {
    let find = || objects::ALL.lock().values().find_map(|it| it.barrier);
    let last = IS_IN_USE.load(SeqCst).then(find).flatten();
    last.map_or(Ok(()), |event| {
        let _relaxed = RelaxedCapture::enter()?;
        retry_once(|| event.synchronize())
    })
}

/// As [`wait`]. Call this before anything outside the context can reach the context's memory.
#[inline]
pub fn wait_before_sharing() {
    if IS_IN_USE.load(SeqCst)
        && let Some(alive) = contexts::keep_alive_soon()
    {
        // The wait fails only after a kernel's fault, which has ended that work.
        let _ = wait(&alive);
    }
}
