//! Waits for the work on freed memory, where that alone can give what the driver's pool would have.
//!
//! The driver joins freed blocks that lie side by side, while their work is still running. gpumem's
//! may lie in separate chunks, which it can only give back for a larger one once that work has ended.

use std::time::{Duration, Instant};

use super::lane::Lane;
use super::slack::GRANULE;
use super::state::{PoolId, ServedPool, State, state};
use crate::base::clock::coarse_time;
use crate::base::config::settings;
use crate::driver::Device;
use crate::lifecycle::{budget, pressure};
use crate::order::captures;
use crate::order::fence::{self, Epoch};

const PAUSE: Duration = Duration::from_millis(1);
/// A wait that only avoids slack lasts this long at most.
const SLACK_TIMEOUT: Duration = Duration::from_secs(1);

/// An allocation that has failed.
#[derive(Clone, Copy)]
pub struct Shortage {
    pub device: Device,
    pub size: usize,
    /// `None` unless it is stream-ordered.
    pub pool: Option<PoolId>,
}

enum Outcome {
    Served,
    /// No more memory is to come.
    Hopeless,
    TimedOut,
}

impl Shortage {
    /// `retry` repeats the allocation, and says whether that has ended the need.
    pub fn wait(self, retry: &mut dyn FnMut() -> bool) {
        let timeout = settings().pool_timeout;
        let would_stock_fit = || {
            let free = budget::free_memory(self.device);
            let free = free.map(|free| free + pressure::cached_bytes(self.device));
            free.is_some_and(|free| self.would_stock_fit(&state(), free))
        };
        if let Outcome::TimedOut = self.repeat(timeout, would_stock_fit, retry) {
            state().is_stalled = true;
            log::warn!(
                "{} is out of memory: the work on stream-ordered memory that the program has \
                 freed did not end within GPUMEM_POOL_TIMEOUT ({timeout:?})",
                self.device
            );
        }
    }

    /// Waits for a close fit where any fit might do. Says whether `retry` has succeeded.
    pub fn wait_to_avoid_slack(self, retry: &mut dyn FnMut() -> bool) -> bool {
        if !state().slack_waits.allow(self.size, coarse_time()) {
            return false;
        }
        let has_vacant = || self.own(&state()).is_some_and(|pool| pool.vacant > 0);
        let timeout = SLACK_TIMEOUT.min(settings().pool_timeout);
        let outcome = self.repeat(timeout, has_vacant, retry);
        if let Outcome::TimedOut = outcome {
            state().slack_waits.note_timeout(coarse_time());
        }
        matches!(outcome, Outcome::Served)
    }

    /// The timeout is needed because the work could itself be waiting for this thread.
    fn repeat(
        self,
        timeout: Duration,
        can_work_help: impl Fn() -> bool,
        retry: &mut dyn FnMut() -> bool,
    ) -> Outcome {
        let (began, epoch) = (Instant::now(), fence::tick());
        loop {
            let is_pending = self.is_pending(&state(), epoch);
            let is_releasing = state().is_releasing(self.device);
            let is_worth_waiting = is_releasing || (is_pending && can_work_help());
            if retry() {
                return Outcome::Served;
            }
            if !is_worth_waiting {
                return Outcome::Hopeless;
            }
            if began.elapsed() >= timeout {
                return Outcome::TimedOut;
            }
            std::thread::sleep(PAUSE);
        }
    }

    fn own(self, state: &State) -> Option<&ServedPool> {
        state.pools.get(self.pool?)
    }

    fn is_pending(self, state: &State, epoch: Epoch) -> bool {
        !state.is_stalled && self.lanes(state).any(|lane| may_pass(lane, epoch))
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
        let is_joinable = self.own(state).is_some_and(|pool| {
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
