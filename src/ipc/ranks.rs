//! Whether the job's other ranks on this node could open a handle of gpumem's.
//!
//! An MPI does not say who will receive a handle, so every rank must be able to. Each rank that can
//! listens on a name made from its job, its number and what it vouches for. A connection to that name
//! is the proof, and needs no answer, so a busy or stopped rank delays nobody. A rank says in the same way
//! that the MPI's closes must not wait for the GPU.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Once;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use rustix::io::Errno;
use rustix::net::SocketAddrUnix;

use super::protocol::handle::PROTOCOL;
use super::protocol::socket;
use super::protocol::table::SharedExportTable;
use super::service;
use crate::base::error::{Error, Result};
use crate::base::launcher::{self, Placement};
use crate::base::process::PrivateFd;
use crate::driver::{Device, devices};

#[derive(Debug, Clone, Copy, Hash)]
pub(super) enum Fact {
    RunsGpumem,
    SeesTheSameDevices,
    /// The rank will turn MPICH's handle cache off if all the others will.
    CanDropMpichCache,
    /// The rank's messages make some rank keep `cudaMalloc` memory mapped, where stock would not.
    AddsMappings,
    /// The rank has left MPICH's handle cache on, so the others must too.
    KeepsMpichCache,
    /// The rank has turned that cache off, so the others must too.
    DropsMpichCache,
    /// The rank is deciding about that cache. All ranks use the first one's name for this, so it is a lock.
    Decides,
}

const FAILED: &str = "cannot listen for the node's other ranks";

fn address(place: Placement, rank: usize, fact: Fact) -> Result<SocketAddrUnix> {
    let mut uuids = match fact {
        Fact::SeesTheSameDevices => devices::all()?.iter().map(|info| info.uuid).collect(),
        _ => Vec::new(),
    };
    uuids.sort_unstable();
    let (user, mut name) = (rustix::process::geteuid().as_raw(), DefaultHasher::new());
    (user, PROTOCOL, place.job, rank, fact, uuids).hash(&mut name);
    socket::address_of(name.finish()).map_err(Error::system(FAILED))
}

/// Vouches for `fact` in the name of `rank`, for as long as the socket lives. This starts no thread.
pub(super) fn vouch_as(place: Placement, rank: usize, fact: Fact) -> Result<PrivateFd> {
    socket::listen(&address(place, rank, fact)?).map_err(Error::system(FAILED))
}

/// Vouches for `facts` for the rest of the process's life.
fn announce(facts: &[Fact]) {
    let Some(place) = launcher::placement().filter(|place| place.ranks > 1) else {
        return;
    };
    let listen = |&fact| {
        SharedExportTable::check_file_limit()?;
        service::start()?.add_listener(vouch_as(place, place.rank, fact)?)
    };
    if let Err(error) = facts.iter().try_for_each(listen) {
        log::info!("the MPI will share memory as stock does: {error}");
    }
}

/// Tells the other ranks that this one opens gpumem's handles. CUDA must be initialised.
pub fn join() {
    static JOINED: Once = Once::new();
    JOINED.call_once(|| announce(&[Fact::RunsGpumem, Fact::SeesTheSameDevices]));
}

static ADDS_MAPPINGS: Once = Once::new();

/// Call this before an MPI gets a handle that makes some rank map or close memory where stock would not. Stock
/// stages stream-ordered and VMM memory. And stock MPICH, without its handle cache, keeps no mapping.
pub fn announce_added_mapping() {
    ADDS_MAPPINGS.call_once(|| announce(&[Fact::AddsMappings]));
}

/// Whether this rank has given out such a handle. The MPI's closes must then not wait for the GPU, since a kernel may
/// be waiting for a message that stock would deliver without any close.
pub fn adds_mappings() -> bool {
    ADDS_MAPPINGS.is_completed()
}

pub(super) fn vouches(place: Placement, rank: usize, fact: Fact) -> bool {
    let connect = |address| socket::connect(&address, Instant::now());
    // A timeout means a full queue of connections, which only a listener has.
    matches!(
        address(place, rank, fact).map(connect),
        Ok(Ok(_) | Err(Errno::TIMEDOUT))
    )
}

/// Whether every rank vouches for `fact`. Only a "yes" is remembered, since a rank may start CUDA late.
pub(super) fn holds_for_all(fact: Fact) -> bool {
    /// For each fact, the ranks below this number have vouched for it.
    static CONFIRMED: [AtomicUsize; 3] = [const { AtomicUsize::new(0) }; 3];
    let Some(place) = launcher::placement() else {
        return false;
    };
    let confirmed = &CONFIRMED[fact as usize];
    for rank in confirmed.load(Relaxed)..place.ranks {
        if rank != place.rank && !vouches(place, rank, fact) {
            log::debug!("local rank {rank} does not vouch for {fact:?}");
            return false;
        }
        confirmed.fetch_max(rank + 1, Relaxed);
    }
    true
}

/// Whether a launcher has said how many ranks there are. If not, the two checks below are always false.
pub fn are_known() -> bool {
    launcher::placement().is_some()
}

/// Whether every rank runs this version of gpumem, and can be reached.
pub fn all_run_gpumem() -> bool {
    holds_for_all(Fact::RunsGpumem)
}

pub(super) fn holds_for_any(fact: Fact) -> bool {
    launcher::placement().is_some_and(|place| (0..place.ranks).any(|it| vouches(place, it, fact)))
}

/// Whether [`adds_mappings`] holds for any rank. The ranks then keep freed buffers mapped until their GPUs are idle.
pub fn has_one_that_adds_mappings() -> bool {
    adds_mappings() || holds_for_any(Fact::AddsMappings)
}

/// Whether every rank can also map memory of `owner`, whichever device it uses.
pub fn all_can_map(owner: Device) -> bool {
    let reaches_owner = |device: Device| device == owner || device.can_access(owner) == Ok(true);
    holds_for_all(Fact::SeesTheSameDevices)
        && devices::each().is_ok_and(|mut all| all.all(reaches_owner))
}
