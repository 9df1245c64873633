//! Makes the GPU wait for a context's earlier work, where `cuMemFree` would make the host wait.
//!
//! That orders only the context's own later work. So there is no barrier where anything else could
//! write to a new buffer unseen, and whoever opens a buffer to others first waits for the last one.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::captures;
use super::contexts::{self, KeepAlive};
use super::fence::{self, Epoch};
use crate::base::error::{Result, retry_once};
use crate::base::program;
use crate::base::sync::{Mutex, Rank};
use crate::driver::Context;
use crate::driver::stream::{LastingEvent, RelaxedCapture};
use crate::patch::{self, Trust};

static LAST: Mutex<Option<(Context, LastingEvent)>> = Mutex::new(Rank::Fence, None);
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// All later work in `context` then follows the work from before any epoch below the result.
pub fn insert(context: Context) -> Option<Epoch> {
    if !patch::trusts(Trust::ANSWERS) || program::may_bypass_streams() {
        return None;
    }
    let mut last = LAST.lock();
    // A context that is added after the check below waits for this lock, and then for the event.
    IS_IN_USE.store(true, SeqCst);
    let record_and_wait = || -> Result<Epoch> {
        let event = match *last {
            Some((_, event)) => event,
            None => last.insert((context, LastingEvent::new(context)?)).1,
        };
        let epoch = fence::tick();
        event.order_context(context).map(|()| epoch)
    };
    let is_alone = contexts::first(|known| known.context != context).is_none();
    is_alone
        .then(|| captures::while_none(record_and_wait))??
        .ok()
}

/// Waits for the work before the last barrier, as stock has done in that free.
pub fn wait(_: &KeepAlive) -> Result<()> {
    let last = IS_IN_USE.load(SeqCst).then(|| *LAST.lock()).flatten();
    last.map_or(Ok(()), |(_, event)| {
        let _relaxed = RelaxedCapture::enter()?;
        retry_once(|| event.synchronize())
    })
}

/// Call this before anything outside the context can reach its memory.
#[inline]
pub fn wait_before_sharing() {
    if IS_IN_USE.load(SeqCst)
        && let Some(alive) = contexts::keep_alive_soon()
    {
        // It fails only after a kernel's fault, which has ended that work.
        let _ = wait(&alive);
    }
}

/// Its event has gone with it.
pub fn context_ended(context: Context) {
    LAST.lock().take_if(|(own, _)| *own == context);
}
