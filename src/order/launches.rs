//! Holds the program's GPU work back while a background thread makes a call that waits for it.
//!
//! Closing CUDA's own IPC mapping waits for all queued work, and blocks other threads' launches
//! meanwhile. Work that waits for the host or a peer would then never end. So the thread first holds
//! back every kind of work that can wait: kernels, graphs, host functions, and waits on memory,
//! events and semaphores. It makes the call only if every context is then idle. Copies and memsets
//! pass, since they end by themselves once nothing is ahead of them.

use super::contexts::KeepAlive;
use super::fence;
use crate::base::sync::{CachePadded, Rank, RwLock, WriteGuard};
use crate::patch::{self, Trust};

static GATE: CachePadded<RwLock<()>> = CachePadded::new(RwLock::new(Rank::Launches, ()));

/// While this guard lives, the program queues no work that can wait.
pub struct HeldBack {
    _gate: WriteGuard<'static, ()>,
}

/// Runs a call of the program's that queues such work, once no [`HeldBack`] lives.
#[inline]
pub fn admit<T>(launch: impl FnOnce() -> T) -> T {
    let _admitted = GATE.read();
    launch()
}

/// Whether gpumem sees all such work, and can tell when it has ended.
pub fn can_hold_back() -> bool {
    fence::is_possible() && patch::trusts(Trust::WORK)
}

/// Holds the program's work back, or gives `None` if a launch is under way or work could get past unseen.
pub fn hold_back() -> Option<HeldBack> {
    let _gate = GATE.try_write()?;
    patch::verify(Trust::WORK).then_some(HeldBack { _gate })
}

impl HeldBack {
    /// Whether all contexts are idle. One is not enough, since its copy can wait for another context.
    pub fn is_idle(&self, alive: &KeepAlive) -> bool {
        let now = fence::now();
        fence::advance(alive, |_| true, now).is_ok_and(|passed| now < passed)
    }
}
