//! Waits for the work on freed memory, where that alone can give what the driver's pool would have.
//!
//! The driver joins freed blocks that lie side by side, while their work is still running. gpumem's
//! may lie in separate chunks, which it can only give back for a larger one once that work has ended.

use std::time::{Duration, Instant};

use super::lane::Lane;
use super::slack::GRANULE;
use super::state::{PoolId, State, state};
use crate::base::config::settings;
use crate::driver::Device;
use crate::lifecycle::{budget, pressure};
use crate::order::captures;
use crate::order::fence::{self, Epoch};

const PAUSE: Duration = Duration::from_millis(1);

/// An allocation that has failed.
#[derive(Clone, Copy)]
pub struct Shortage {
    pub device: Device,
    pub size: usize,
    /// `None` unless it is stream-ordered.
    pub pool: Option<PoolId>,
}

impl Shortage {
    /// `retry` repeats the allocation, and says whether that has ended the need.
    pub fn wait(self, retry: &mut dyn FnMut() -> bool) {
        let (began, epoch, timeout) = (Instant::now(), fence::tick(), settings().pool_timeout);
        while let Some(free) = budget::free_memory(self.device) {
            let free = free + pressure::cached_bytes(self.device);
            let (stock_fits, is_pending) = {
                let state = state();
                let is_pending = self.lanes(&state).any(|lane| may_pass(lane, epoch));
                (
                    self.would_stock_fit(&state, free),
                    is_pending && !state.is_stalled,
                )
            };
            if retry() || !stock_fits || !is_pending {
                return;
            }
            // The work could itself be waiting for this thread.
            if began.elapsed() >= timeout {
                state().is_stalled = true;
                return log::warn!(
                    "{} is out of memory: the work on stream-ordered memory that the program has \
                     freed did not end within GPUMEM_POOL_TIMEOUT ({timeout:?})",
                    self.device
                );
            }
            std::thread::sleep(PAUSE);
        }
    }

    fn lanes(self, state: &State) -> impl Iterator<Item = &Lane> {
        let busy = state.busy_lanes();
        busy.filter(move |lane| lane.facts.device == self.device)
    }

    /// Where it cannot tell, it says yes.
    fn would_stock_fit(self, state: &State, free: usize) -> bool {
        let pools = state.pools.iter().map(|(_, pool)| pool);
        let pools = pools.filter(|pool| pool.device == self.device);
        let (reserved, used) = pools.fold((0, 0), |(reserved, used), pool| {
            (reserved + pool.reserved.now, used + pool.used.now)
        });
        // The driver too holds what was in use at a free, until the stream has reached that free.
        let unreached = |lane: &Lane| lane.most_used.saturating_sub(lane.unmarked_bytes);
        let held = self.lanes(state).map(unreached).fold(used, usize::max);
        // A call that names no size, or that ought to have fitted, lacks an unknown amount.
        let size = match self.size > free {
            true => self.size,
            false => free + GRANULE,
        };
        let own = self.pool.and_then(|id| state.pools.get(id));
        let is_joinable = own.is_some_and(|pool| {
            pool.most_reserved.max(pool.reserved.now) >= pool.used.now + self.size
        });
        free + reserved >= size + if is_joinable { used } else { held }
    }
}

/// Whether it has frees from before `epoch` of which more may become known.
fn may_pass(lane: &Lane, epoch: Epoch) -> bool {
    // Only marks tell of progress during a capture, which may be this thread's own.
    let has_mark = || lane.marks.iter().any(|mark| mark.epoch > lane.passed);
    lane.passed < epoch && (!captures::any_open() || has_mark())
}
