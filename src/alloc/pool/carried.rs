//! The blocks that have outlived a reset, as VMM memory at their old addresses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::state::{PoolId, state};
use crate::base::error::Result;
use crate::base::sync::{Mutex, Rank};
use crate::base::worker::Next;
use crate::driver::vmm::{self, Mapping, Reservation};
use crate::driver::{Device, StreamRef};
use crate::ipc::export;
use crate::lifecycle::{free_hooks, upkeep};
use crate::order::contexts;
use crate::order::fence::{self, Epoch};
use crate::registry;

/// The pages of one or more blocks. The mapping goes before its reservation.
pub(super) struct Pages {
    pub mapping: Mapping,
    pub _reservation: Arc<Reservation>,
    pub device: Device,
}

/// A block's size, its pool and its pages.
type Carried = (usize, PoolId, Arc<Pages>);

/// The live blocks by their starts.
static LIVE: Mutex<BTreeMap<usize, Carried>> = Mutex::new(Rank::Leaf, BTreeMap::new());
/// The pages of freed blocks, which stay mapped until the work from before their epoch has ended.
static FREED: Mutex<Vec<(Epoch, Arc<Pages>)>> = Mutex::new(Rank::Leaf, Vec::new());
static HAS_CARRIED: AtomicBool = AtomicBool::new(false);

fn count(pool: PoolId, size: usize, change: fn(usize, usize) -> usize) {
    if let Some(pool) = state().pools.get_mut(&pool) {
        (pool.used, pool.held) = (change(pool.used, size), change(pool.held, size));
    }
}

pub(super) fn add(block: &Range<usize>, pool: PoolId, pages: Arc<Pages>) {
    count(pool, block.len(), usize::wrapping_add);
    HAS_CARRIED.store(true, Relaxed);
    LIVE.lock().insert(block.start, (block.len(), pool, pages));
}

/// Gives the carried block that holds `address`.
#[inline]
pub fn block_at(address: usize) -> Option<Range<usize>> {
    if !HAS_CARRIED.load(Relaxed) {
        return None;
    }
    let live = LIVE.lock();
    let (&start, &(size, ..)) = live.range(..=address).next_back()?;
    Some(start..start + size).filter(|block| block.contains(&address))
}

pub(super) fn grant_access(device: Device, accessors: &[Device]) -> Result<()> {
    let all: Vec<Arc<Pages>> = LIVE.lock().values().map(|it| it.2.clone()).collect();
    let mut here = all.iter().filter(|pages| pages.device == device);
    here.try_for_each(|pages| vmm::grant_access(pages.mapping.range(), accessors))
}

/// Frees the carried block that starts at `address`, and says whether there was one.
pub(super) fn free(address: usize, stream: Option<StreamRef>) -> bool {
    let Some((size, pool, pages)) = LIVE.lock().remove(&address) else {
        return false;
    };
    count(pool, size, usize::wrapping_sub);
    free_hooks::fire(address..address + size, true);
    // Without a fence, only a wait can tell that the stream has finished with the block.
    match !fence::is_possible() && stream.is_none_or(|it| it.synchronize().is_ok()) {
        true => unmap(pages),
        false => unmap_after_work(pages),
    }
    true
}

pub(super) fn unmap_after_work(pages: Arc<Pages>) {
    FREED.lock().push((fence::now(), pages));
    if upkeep::WORKER.is_running() {
        upkeep::WORKER.request();
    }
}

fn unmap(pages: Arc<Pages>) {
    if let Some(pages) = Arc::into_inner(pages) {
        let range = pages.mapping.range();
        registry::departing(range.clone(), || drop(pages));
        export::release_unmapped(&range);
    }
}

/// Gives back the pages of freed blocks whose work has ended, and says when to look again.
pub(super) fn unmap_freed() -> Next {
    let Some(newest) = FREED.lock().last().map(|it| it.0) else {
        return Next::WhenRequested;
    };
    let advance = |alive| fence::advance(&alive, |_| true, newest);
    if let Some(Ok(passed)) = contexts::keep_alive().map(advance) {
        let ended: Vec<_> = FREED.lock().extract_if(.., |it| it.0 < passed).collect();
        ended.into_iter().for_each(|(_, pages)| unmap(pages));
    }
    Next::Poll
}
