//! Keeps kernels from being launched while a background thread makes a call that waits for them.
//!
//! Such a call (a free, or closing CUDA's own IPC mapping) also blocks other threads' launches, and
//! so deadlocks a running kernel that waits for a later one. The thread therefore holds launches
//! back, checks that the context is idle, and only then makes the call.

use crate::base::sync::{CachePadded, Rank, RwLock, WriteGuard};

static GATE: CachePadded<RwLock<()>> = CachePadded(RwLock::new(Rank::Launches, ()));

#[inline]
pub fn admit<T>(launch: impl FnOnce() -> T) -> T {
    let _admitted = GATE.read();
    launch()
}

/// `None` while a launch is under way.
pub fn hold_back() -> Option<WriteGuard<'static, ()>> {
    GATE.try_write()
}
