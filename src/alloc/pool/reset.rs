//! The driver's pool memory outlives its device's context, and `cuMemAlloc` memory does not. So gpumem
//! keeps the context from its last release, and carries live blocks over a reset as VMM memory.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::blocks::{CACHE, is_in_use};
use super::state::{PoolBlock, PoolId, Stage, state};
use crate::base::error::{Error, Result, retry_once};
use crate::base::host_memory;
use crate::base::sync::{Mutex, Rank};
use crate::base::worker::Next;
use crate::driver::vmm::{self, Mapping, Physical, Reservation};
use crate::driver::{Context, Device, PAGE, StreamRef, api, copy};
use crate::ipc::export;
use crate::lifecycle::pressure::{self, Request};
use crate::lifecycle::{free_hooks, upkeep};
use crate::order::contexts;
use crate::order::fence::{self, Epoch};
use crate::registry;

/// Driver 580 takes addresses from the system in these steps, and rounds a hint for new ones up.
const STEP: usize = 32 << 20;

/// A live block, with the pages that it lies in.
#[derive(Clone)]
struct Survivor {
    range: Range<usize>,
    pool: PoolId,
    pages: Range<usize>,
}

/// The contents of some pages during a reset.
enum Saved {
    OnDevice(Physical),
    OnHost(Vec<u8>),
}

/// Pages that have outlived a reset. The mapping goes before its reservation.
struct Pages(
    Mapping,
    #[expect(dead_code, reason = "it is held to be dropped")] Arc<Reservation>,
);

struct Carried {
    /// The live blocks, by their starts.
    live: BTreeMap<usize, (Survivor, Arc<Pages>)>,
    /// The pages of freed blocks stay until the work from before the epoch has ended.
    freed: Vec<(Epoch, Arc<Pages>)>,
}

static CARRIED: Mutex<Carried> = Mutex::new(
    Rank::Leaf,
    Carried {
        live: BTreeMap::new(),
        freed: Vec::new(),
    },
);
static HAS_CARRIED: AtomicBool = AtomicBool::new(false);
/// The devices whose primary context the pool holds a reference to.
static RETAINED: Mutex<Vec<Device>> = Mutex::new(Rank::Leaf, Vec::new());

fn survivors(device: Device) -> Vec<Survivor> {
    let state = state();
    let live = state
        .blocks
        .iter()
        .filter(|(_, it)| it.device == device && it.stage == Stage::Live);
    let survivor = |(_, block): (usize, &PoolBlock)| {
        let base = CACHE.table().block(block.slot).base;
        let range = base..base + block.requested;
        let pages = base / PAGE * PAGE..range.end.next_multiple_of(PAGE);
        Survivor {
            range,
            pool: block.pool,
            pages,
        }
    };
    live.map(survivor).collect()
}

/// Call this before each of the program's releases of a primary context, which may be the last.
/// It says whether the caller must release the pool's own reference too.
pub fn before_release(device: Device) -> bool {
    if !is_in_use() {
        return false;
    }
    let is_needed = CACHE.table().totals(device).live > 0;
    let mut retained = RETAINED.lock();
    let was_retained = retained.contains(&device);
    retained.retain(|&other| other != device);
    retained.extend(is_needed.then_some(device));
    drop(retained);
    let retain = || match Context::is_primary_active(device)? {
        true => api::cuDevicePrimaryCtxRetain(&mut Context::default(), device).map(|()| true),
        false => Ok(false),
    };
    if is_needed && !was_retained && retry_once(retain) != Ok(true) {
        RETAINED.lock().retain(|&other| other != device);
    }
    was_retained && !is_needed
}

/// Runs the program's `reset` of the device. Its live blocks keep their addresses and contents.
pub fn reset<E>(device: Device, reset: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
    let mut blocks = survivors(device);
    blocks.sort_unstable_by_key(|block| block.range.start);
    // Small blocks share a page, and a large one has its pages to itself.
    let groups = || blocks.chunk_by(|a, b| a.pages == b.pages);
    let saved: Vec<_> = groups().map(|group| save(device, group)).collect();
    reset()?;
    let reserved = reserve_around(groups().map(|group| &group[0].pages));
    for (group, saved) in groups().zip(saved) {
        match restore(device, group, saved, &reserved) {
            Ok(pages) => group.iter().for_each(|block| carry(block, &pages)),
            Err(error) => log::warn!(
                "stream-ordered memory at {:#x} has gone with the reset: {error}",
                group[0].range.start
            ),
        }
    }
    Ok(())
}

/// Gives each block of a group, with its offset in their pages.
fn offsets(group: &[Survivor]) -> impl Iterator<Item = (&Range<usize>, usize)> {
    group
        .iter()
        .map(|block| (&block.range, block.range.start - block.pages.start))
}

fn save(device: Device, group: &[Survivor]) -> Result<Saved> {
    let size = group[0].pages.len();
    let _entered = contexts::find_primary(device)
        .map(|it| it.context)
        .unwrap_or_default()
        .enter()?;
    Context::synchronize_current()?;
    let copy_to = |to: usize| {
        // SAFETY: each use below gives device memory, or host memory, of the pages' size.
        let copy = |(from, at): (&Range<usize>, usize)| unsafe {
            copy::copy(to + at, from.start, from.len())
        };
        offsets(group).try_for_each(copy)
    };
    let create = || Physical::create(size, &vmm::properties(device, 0, false));
    match pressure::try_remedies(Request::of(size, device), create) {
        Ok(physical) => {
            let place = Reservation::new(size, 0)?;
            let mapping = Mapping::new(place.range(), &physical)?;
            vmm::grant_access(mapping.range(), &[device])?;
            copy_to(place.range().start)?;
            Ok(Saved::OnDevice(physical))
        }
        Err(_) => {
            let mut bytes = Vec::<u8>::new();
            if size >= host_memory::measure().available || bytes.try_reserve_exact(size).is_err() {
                return Err(Error::OutOfMemory(
                    "neither the device nor the host has room for a copy".into(),
                ));
            }
            copy_to(bytes.as_mut_ptr().addr())?;
            Ok(Saved::OnHost(bytes))
        }
    }
}

/// Reserves the whole steps around these sorted ranges, as far as those are free.
fn reserve_around<'a>(ranges: impl Iterator<Item = &'a Range<usize>>) -> Vec<Arc<Reservation>> {
    let widen = |range: &Range<usize>| range.start / STEP * STEP..range.end.next_multiple_of(STEP);
    let mut widened: Vec<Range<usize>> = ranges.map(widen).collect();
    widened.dedup_by(|next, last| {
        let overlaps = next.start < last.end;
        last.end = last.end.max(if overlaps { next.end } else { 0 });
        overlaps
    });
    widened
        .into_iter()
        .flat_map(Reservation::exactly)
        .map(Arc::new)
        .collect()
}

fn restore(
    device: Device,
    group: &[Survivor],
    saved: Result<Saved>,
    reserved: &[Arc<Reservation>],
) -> Result<Arc<Pages>> {
    let range = group[0].pages.clone();
    let reservation = match reserved.iter().find(|it| it.range().contains(&range.start)) {
        Some(around) => around.clone(),
        None => Arc::new(Reservation::exactly(range.clone())?),
    };
    let create = || Physical::create(range.len(), &vmm::properties(device, 0, false));
    let (physical, bytes) = match saved {
        Ok(Saved::OnDevice(physical)) => (physical, None),
        Ok(Saved::OnHost(bytes)) => (create()?, Some(bytes)),
        // Memory with no contents still keeps the address from a buffer that a late free would end.
        Err(error) => {
            log::warn!(
                "stream-ordered memory at {:#x} loses its contents in the reset: {error}",
                range.start
            );
            (create()?, None)
        }
    };
    let pages = Pages(Mapping::new(range.clone(), &physical)?, reservation);
    let peers = state().pools.get(&group[0].pool).map(|it| it.peers.clone());
    vmm::grant_access(
        range.clone(),
        &[peers.unwrap_or_default(), vec![device]].concat(),
    )?;
    if let Some(bytes) = bytes {
        let _entered = contexts::primary(device)?.enter()?;
        for (to, at) in offsets(group) {
            // SAFETY: `save` wrote these bytes of the vector's capacity.
            unsafe { copy::copy(to.start, bytes.as_ptr().addr() + at, to.len()) }?;
        }
    }
    registry::forget(range);
    Ok(Arc::new(pages))
}

fn count(block: &Survivor, change: fn(usize, usize) -> usize) {
    if let Some(pool) = state().pools.get_mut(&block.pool) {
        pool.used = change(pool.used, block.range.len());
        pool.held = change(pool.held, block.range.len());
    }
}

fn carry(block: &Survivor, pages: &Arc<Pages>) {
    count(block, usize::wrapping_add);
    HAS_CARRIED.store(true, Relaxed);
    CARRIED
        .lock()
        .live
        .insert(block.range.start, (block.clone(), pages.clone()));
}

#[inline]
pub(super) fn is_carried(address: usize) -> bool {
    HAS_CARRIED.load(Relaxed) && CARRIED.lock().live.contains_key(&address)
}

/// Says whether a carried block started at `address`.
pub(super) fn free_carried(address: usize, stream: Option<StreamRef>) -> bool {
    let Some((block, pages)) = CARRIED.lock().live.remove(&address) else {
        return false;
    };
    count(&block, usize::wrapping_sub);
    free_hooks::fire(block.range, true);
    // Without a fence, only a wait can tell that the stream has finished with the block.
    if !fence::is_possible() && stream.is_none_or(|it| it.synchronize().is_ok()) {
        unmap(pages);
        return true;
    }
    CARRIED.lock().freed.push((fence::now(), pages));
    if upkeep::WORKER.is_running() {
        upkeep::WORKER.request();
    }
    true
}

fn unmap(pages: Arc<Pages>) {
    if let Some(pages) = Arc::into_inner(pages) {
        let range = pages.0.range();
        registry::departing(range.clone(), || drop(pages));
        export::release_unmapped(&range);
    }
}

/// Gives back the pages of freed blocks whose work has ended, and says when to look again.
pub(super) fn unmap_freed() -> Next {
    let Some(newest) = CARRIED.lock().freed.last().map(|it| it.0) else {
        return Next::WhenRequested;
    };
    if let Some(Ok(passed)) =
        contexts::keep_alive().map(|alive| fence::advance(&alive, |_| true, newest))
    {
        let ended: Vec<_> = CARRIED
            .lock()
            .freed
            .extract_if(.., |it| it.0 < passed)
            .collect();
        ended.into_iter().for_each(|(_, pages)| unmap(pages));
    }
    Next::Poll
}
