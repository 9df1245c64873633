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

use rustix::net::SocketAddrUnix;

use super::protocol::handle::PROTOCOL;
use super::protocol::socket;
use super::protocol::table::SharedExportTable;
use super::service;
use crate::base::error::{Error, Result};
use crate::base::launcher::{self, Placement};
use crate::base::siblings;
use crate::driver::{Device, devices};

#[derive(Debug, Clone, Copy, Hash)]
enum Fact {
    RunsGpumem,
    SeesTheSameDevices,
    /// The rank's messages make some rank keep `cudaMalloc` memory mapped, where stock would not.
    AddsMappings,
    /// The rank has left MPICH's handle cache on, so the others must too.
    KeepsMpichCache,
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

/// Vouches for `facts` for the rest of the process's life.
fn announce(facts: &[Fact]) {
    let Some(place) = launcher::placement().filter(|place| place.ranks > 1) else {
        return;
    };
    let listen = |&fact| {
        SharedExportTable::check_file_limit()?;
        let listener = socket::listen(&address(place, place.rank, fact)?);
        service::start()?.add_listener(listener.map_err(Error::system(FAILED))?)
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

fn vouches(place: Placement, rank: usize, fact: Fact) -> bool {
    let is_listening = |address| socket::connect(&address, Instant::now()).is_ok();
    address(place, rank, fact).is_ok_and(is_listening)
}

/// Whether every rank vouches for `fact`. Only a "yes" is remembered, since a rank may start CUDA late.
fn holds_for_all(fact: Fact) -> bool {
    /// For each fact, the ranks below this number have vouched for it.
    static CONFIRMED: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];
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

fn holds_for_any(fact: Fact) -> bool {
    launcher::placement().is_some_and(|place| (0..place.ranks).any(|it| vouches(place, it, fact)))
}

/// Whether MPICH's handle cache must stay on, because a rank runs without gpumem or has found that one does. Up to
/// 4.2, a sender whose cache is on sends a handle only once, which a receiver without a cache cannot use.
pub fn must_keep_mpich_cache() -> bool {
    let is_mixed = siblings::has_mpich_without_gpumem();
    if is_mixed {
        announce(&[Fact::KeepsMpichCache]);
    }
    is_mixed || holds_for_any(Fact::KeepsMpichCache)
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
