//! Finds or makes the segment of the home node, which is the node that the environment names.

use super::ledger::{self, Header};
use super::segment::{self, Segment};
use crate::random::random;
use gpumem_sim_common::settings::{NODE_VARIABLE, PAGE, Settings};
use gpumem_sim_common::status::*;
use std::hash::{DefaultHasher, Hash, Hasher};

/// Gives the process that has the home node's ledger locked. Joining would wait for that process.
pub fn lock_holder(settings: &Settings) -> Status<Option<libc::pid_t>> {
    Ok(Header::lock_of(&attach_home(settings)?).holder())
}

pub fn attach_home(settings: &Settings) -> Status<Segment> {
    let name = std::env::var_os(NODE_VARIABLE).unwrap_or_else(|| random().to_string().into());
    let user = rustix::process::geteuid().as_raw();
    let identity = hash((name, user, settings.devices, settings.memory));
    // The keyed segment vanishes if a rival process gives it up before this one attaches.
    let attempt = || find_or_make(identity, settings.devices, settings.memory / PAGE);
    let segment = (0..100).fold(attempt(), |outcome, _| outcome.or_else(|_| attempt()));
    segment.map_err(|error| {
        eprintln!("gpumem simulator: no System V shared memory for the devices: {error}");
        OPERATING_SYSTEM
    })
}

/// Processes that start together meet at the key. Later ones make a keyed segment too, since the
/// key is freed at once, but then find the older segment by its size and give theirs up.
fn find_or_make(identity: u64, devices: usize, pages: usize) -> std::io::Result<Segment> {
    let size = ledger::segment_size(devices * pages) + identity as usize % PAGE;
    let keyed = Segment::open((identity >> 32) as i32 | 1, size)?;
    if keyed.size != size {
        return Err(std::io::ErrorKind::AlreadyExists.into());
    }
    let older = segment::with_size(size)
        .into_iter()
        .filter_map(|id| Segment::attach(id).ok())
        .find(|segment| Header::identity(segment) == Some(identity));
    let ready = older.is_some() || Header::initialise(&keyed, identity, devices, pages);
    segment::unlink(keyed.id);
    if !ready {
        return Err(std::io::ErrorKind::TimedOut.into());
    }
    Ok(older.unwrap_or(keyed))
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
