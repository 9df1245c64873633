//! The one state that says what the interception may be trusted for.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::*};

use crate::base::config;
use crate::base::sync::{Mutex, Rank};
use crate::base::trace::{self, Cause};

bitflags::bitflags! {
    /// A set of things that gpumem may rely on, each because it sees every call that could change it.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Trust: u8 {
        /// Every buffer and context is seen to come and go, so the registry is true. All other trust needs this.
        const MEMORY = 1;
        /// No device memory appears unseen, so host addresses may be remembered.
        const HOST_ADDRESSES = 2;
        /// No stream capture begins unseen, so a whole context may be fenced.
        const CAPTURES = 4;
        /// No peer or device is given access to a buffer unseen, so its memory may be reused.
        const ACCESS = 8;
        /// No call came before the interception, and the registry has had room for every buffer.
        const HISTORY = 16;
        /// No pointer query goes past gpumem, so its answers may differ from the driver's.
        const ANSWERS = 32;
        /// No GPU work that gpumem must hold back or wait for is queued unseen.
        const WORK = 64;

        const NONE = 0;
        /// What the fence needs.
        const FENCE = Self::MEMORY.bits() | Self::CAPTURES.bits();
        /// What the caches need.
        const REUSE = Self::FENCE.bits() | Self::ACCESS.bits();
        /// What answering CUDA's own IPC calls needs.
        const SHARING = Self::MEMORY.bits() | Self::ACCESS.bits() | Self::ANSWERS.bits();
        const ALL = !0;
    }
}

impl Trust {
    /// Says, for the log, what the user loses with this trust.
    fn cost(self) -> &'static str {
        if self.contains(Trust::MEMORY) {
            "checking each buffer with the driver instead, without caches"
        } else if self.intersects(Trust::REUSE) {
            "the caches are off"
        } else if self == Trust::WORK {
            "peers' freed memory is not let go in the background"
        } else if !self.contains(Trust::HOST_ADDRESSES) {
            "the driver answers pointer queries itself"
        } else {
            "asking the driver about each host address"
        }
    }
}

struct Losses {
    lost: Trust,
    why: String,
}

static STATE: AtomicU8 = AtomicU8::new(0);
static ON_END_OF_REUSE: OnceLock<fn()> = OnceLock::new();
static LOSSES: Mutex<Losses> = Mutex::new(
    Rank::Trust,
    Losses {
        lost: Trust::NONE,
        why: String::new(),
    },
);

/// The state as it was last judged.
#[inline(always)]
pub(super) fn current() -> Trust {
    Trust::from_bits_retain(STATE.load(Acquire))
}

/// Trusts everything that has not been lost already.
pub(super) fn grant() {
    let losses = LOSSES.lock();
    STATE.store((Trust::ALL - losses.lost).bits(), SeqCst);
}

/// Has `callback` run when any part of [`Trust::REUSE`] is lost. The callback may run under any lock.
pub fn on_end_of_reuse(callback: fn()) {
    ON_END_OF_REUSE.get_or_init(|| callback);
}

/// Gives `what` up for good, and logs `why`. What rests on a call that may have been missed cannot recover.
pub fn distrust(what: Trust, level: log::Level, why: &str) {
    let is_sharing = config::is_sharing();
    let is_total = what.contains(Trust::MEMORY);
    let what = if is_total { Trust::ALL } else { what };
    let mut losses = LOSSES.lock();
    if losses.lost.contains(what) {
        return;
    }
    losses.lost |= what;
    let before = Trust::from_bits_retain(STATE.fetch_and(!what.bits(), SeqCst));
    if is_total {
        let was_on = before.contains(Trust::MEMORY);
        trace::record_gap(if was_on { Cause::Lost } else { Cause::Off }, why);
    }
    // `gpumem doctor` tells a partial loss from a total one by these words.
    let extent = if is_total { "" } else { "all of " };
    let why = format!("not intercepting {extent}the driver: {why}");
    let sharing = match what.intersects(Trust::SHARING) && is_sharing {
        true => "; GPUMEM_SHARE has no effect, so an MPI shares memory as stock does",
        false => "",
    };
    log::log!(level, "{why}; {}{sharing}", what.cost());
    if what.intersects(Trust::REUSE) {
        losses.why = why;
        drop(losses);
        ON_END_OF_REUSE.get().inspect(|callback| callback());
    }
}

/// Why any of [`Trust::REUSE`] was lost, or an empty string.
pub fn why_distrusted() -> String {
    LOSSES.lock().why.clone()
}

/// Whether the interception works, but there may be contexts, captures and memory that it never saw.
#[inline]
pub fn has_missed_calls() -> bool {
    current() & (Trust::MEMORY | Trust::HISTORY) == Trust::MEMORY
}

/// Notes for good that there may be contexts, captures or memory that gpumem has no record of.
pub fn note_missed_calls() {
    let mut losses = LOSSES.lock();
    losses.lost |= Trust::HISTORY;
    STATE.fetch_and(!Trust::HISTORY.bits(), SeqCst);
}

/// What some entry points cost together, and the one reason that is reported for them.
#[derive(Debug, Clone)]
pub(super) struct Loss {
    pub what: Trust,
    pub why: String,
}

impl Loss {
    /// Joins the losses, if there are any, into one with the reason of the first that costs the most.
    pub fn sum(losses: impl IntoIterator<Item = Loss>) -> Option<Loss> {
        let costly = losses.into_iter().filter(|loss| loss.what != Trust::NONE);
        costly.reduce(|sum, next| {
            let is_worse = [Trust::MEMORY, Trust::REUSE]
                .iter()
                .any(|&part| !sum.what.intersects(part) && next.what.intersects(part));
            Loss {
                what: sum.what | next.what,
                why: if is_worse { next.why } else { sum.why },
            }
        })
    }

    pub fn report(&self) {
        distrust(self.what, log::Level::Warn, &self.why);
    }
}
