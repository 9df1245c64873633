//! The background thread that releases idle memory, for every store that has no thread of its own.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::{dma_bufs, owner, pressure};
use crate::base::worker::{Idle, Next, Worker};

pub static WORKER: Worker = Worker::new("gpumem-cache", run_once, Idle::Parks);
static MUST_RELEASE_ALL: AtomicBool = AtomicBool::new(false);

fn run_once() -> Next {
    if MUST_RELEASE_ALL.swap(false, SeqCst) {
        pressure::release_caches();
    }
    let next = owner::stores().map(|store| store.maintain()).min();
    next.unwrap_or(Next::WhenRequested)
}

/// Asks the thread to empty the caches, and does not wait. The caller may hold any lock.
pub fn release_all_soon() {
    if (owner::stores().next().is_some() || dma_bufs::is_in_use()) && WORKER.is_running() {
        MUST_RELEASE_ALL.store(true, SeqCst);
        WORKER.request();
    }
}
