//! The node's ranks agree on whether MPICH's handle cache goes off.
//!
//! Up to MPICH 4.2, a sender whose cache is on sends a handle only once, and a receiver whose cache is off then
//! hangs. MPICH reads the setting before its ranks can talk, so each rank votes by listening on a name. The cache
//! goes off only if every rank has voted for that. The time limits decide only how soon a missing vote counts
//! as a "no", which leaves the job as it is on stock.

use std::time::{Duration, Instant};

use super::ranks::{Fact, holds_for_all, holds_for_any, vouch_as, vouches};
use crate::base::config::settings;
use crate::base::launcher::{self, Placement};
use crate::base::siblings;

const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// A rank that has not voted by then is taken to be unable to.
const LATEST_VOTE: Duration = Duration::from_secs(60);
/// Two looks at the other ranks must agree, this far apart, since the first may have seen a tool in a rank's script.
const BETWEEN_LOOKS: Duration = Duration::from_secs(2);

/// Votes for turning the cache off, and says whether all ranks have. Call this within `MPI_Init`, which has to
/// wait for the other ranks anyway.
pub fn all_agree_to_drop_cache() -> bool {
    if launcher::is_only_rank() {
        return true;
    }
    let Some(place) = launcher::placement() else {
        return false;
    };
    if !vote(place, Fact::CanDropMpichCache) {
        return false;
    }
    wait_for_votes(place);
    // Under the lock, no rank can count a late vote while another gives up on it.
    let deadline = Instant::now() + settings().ipc_timeout;
    let _lock = loop {
        match vouch_as(place, 0, Fact::Decides) {
            Err(_) if Instant::now() < deadline => std::thread::sleep(POLL_INTERVAL),
            lock => break lock,
        }
    };
    // A vote ends with its process, which may be a tool in a rank's script, so an earlier decision stands.
    let is_dropped = holds_for_any(Fact::DropsMpichCache)
        || (!holds_for_any(Fact::KeepsMpichCache) && holds_for_all(Fact::CanDropMpichCache));
    declare(is_dropped);
    is_dropped
}

/// Says what this rank does with its cache. The others then do the same, and need not wait.
pub fn declare(is_dropped: bool) {
    let fact = match is_dropped {
        true => Fact::DropsMpichCache,
        false => Fact::KeepsMpichCache,
    };
    if let Some(place) = launcher::placement().filter(|_| !launcher::is_only_rank()) {
        vote(place, fact);
    }
}

/// Casts a vote that lasts as long as the process. A parent with the same rank may have cast it already.
fn vote(place: Placement, fact: Fact) -> bool {
    let cast = vouch_as(place, place.rank, fact).map(std::mem::forget);
    cast.is_ok() || vouches(place, place.rank, fact)
}

fn wait_for_votes(place: Placement) {
    let began = Instant::now();
    let (mut looked, mut was_hopeless) = (began, false);
    while !holds_for_all(Fact::CanDropMpichCache)
        && !holds_for_any(Fact::KeepsMpichCache)
        && !holds_for_any(Fact::DropsMpichCache)
        && began.elapsed() < LATEST_VOTE
    {
        if looked.elapsed() >= BETWEEN_LOOKS {
            let is_hopeless = siblings::has_one_that_cannot_vote(place.ranks);
            if is_hopeless && was_hopeless {
                return;
            }
            (looked, was_hopeless) = (Instant::now(), is_hopeless);
        }
        // A long wait polls less often, since each poll asks every rank.
        std::thread::sleep(POLL_INTERVAL + began.elapsed() / 100);
    }
}
