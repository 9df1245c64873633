//! A pool's peer access. A block has no access rights of its own, so gpumem turns on peer access between the
//! contexts, and answers the program's own calls about that access as if it were still off.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use super::carried;
use super::state::is_in_use;
use crate::base::error::{Error, Result};
use crate::base::sync::{Mutex, Rank};
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Context, Device, Pool, api, devices, sys};
use crate::order::contexts;

/// For each accessor and owner that gpumem has linked, whether the program has turned that access on too.
static LINKS: Mutex<BTreeMap<(Context, Context), bool>> =
    Mutex::new(Rank::PoolPeers, BTreeMap::new());

/// Each peer that a pool has ever been opened to, with the pool's device.
static ALLOWED: Mutex<BTreeSet<(Device, Device)>> = Mutex::new(Rank::Leaf, BTreeSet::new());

/// Reads which devices may reach `pool`, which is on `device`, and gives them access to the blocks there.
pub(super) fn read_access(pool: Pool, device: Device) -> Result<()> {
    for peer in devices::each()?.filter(|&peer| peer != device) {
        if peer.can_access(device)? && pool.is_accessible_from(peer)? {
            ALLOWED.lock().insert((peer, device));
        }
    }
    carried::grant_access(device, &accessors(device))?;
    link()
}

/// Gives the devices that may reach the blocks on `device`, itself included.
pub(super) fn accessors(device: Device) -> Vec<Device> {
    let allowed = ALLOWED.lock();
    let peers = allowed.iter().filter(|it| it.1 == device).map(|it| it.0);
    peers.chain([device]).collect()
}

/// Gives the existing contexts the access that the pools promise. No context is created.
pub(super) fn link() -> Result<()> {
    let pairs = ALLOWED.lock().clone();
    if pairs.is_empty() || !is_in_use() {
        return Ok(());
    }
    let ending = || Error::Unsupported("a context is being destroyed".into());
    let _alive = contexts::keep_alive_soon().ok_or_else(ending)?;
    let (_relaxed, mut links) = (RelaxedCapture::enter()?, LINKS.lock());
    for (peer, device) in pairs {
        let Some(owner) = contexts::find_primary(device) else {
            continue;
        };
        let owner = owner.context;
        for accessor in contexts::list(|known| known.device == peer) {
            if let Entry::Vacant(link) = links.entry((accessor, owner)) {
                link.insert(enable(accessor, owner)?);
            }
        }
    }
    Ok(())
}

/// Turns the access on, and says whether the program had done so already.
fn enable(accessor: Context, owner: Context) -> Result<bool> {
    let _entered = accessor.enter()?;
    let is_programs = match api::cuCtxEnablePeerAccess(owner, 0) {
        Err(error) if error.driver_code() == Some(sys::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) => {
            true
        }
        outcome => outcome.map(|()| false)?,
    };
    contexts::note_peer_access(accessor, owner);
    Ok(is_programs)
}

/// Records whether the program wants the current context to reach `owner`, and gives what it wanted before.
/// Gives `None` if no pool needs that access, so that the driver decides.
pub fn switch_for_program(owner: Context, is_on: bool) -> Option<bool> {
    if !is_in_use() {
        return None;
    }
    let accessor = Context::current().ok().flatten()?;
    let mut links = LINKS.lock();
    Some(std::mem::replace(links.get_mut(&(accessor, owner))?, is_on))
}

pub(super) fn context_ended(context: Context) {
    let mut links = LINKS.lock();
    links.retain(|&(accessor, owner), _| accessor != context && owner != context);
}
