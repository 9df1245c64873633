//! The driver's pool memory outlives its device's context, and `cuMemAlloc` memory does not. So gpumem
//! keeps the context from its last release, and copies live blocks over a reset.

use std::ops::Range;
use std::sync::Arc;

use super::blocks::CACHE;
use super::carried::{self, Pages};
use super::peers;
use super::state::{After, PoolBlock, PoolId, Stage, state};
use crate::base::error::{Error, Result, retry_once};
use crate::base::host_memory;
use crate::base::sync::{Mutex, Rank};
use crate::driver::stream::{RelaxedCapture, Stream};
use crate::driver::vmm::{self, ADDRESS_STEP, Mapping, Physical, Reservation, widen};
use crate::driver::{Context, Device, PAGE, api, copy};
use crate::ipc::import::lost;
use crate::lifecycle::pressure::{self, Request};
use crate::order::contexts;
use crate::registry;

/// The devices whose primary context the pool holds a reference to.
static RETAINED: Mutex<Vec<Device>> = Mutex::new(Rank::Leaf, Vec::new());

/// The contents of some pages during a reset.
enum Saved {
    OnDevice(Physical),
    OnHost(Vec<u8>),
}

/// A block is needed while it is live, and while another context's work may still use it.
fn is_needed(block: &PoolBlock, device: Device) -> bool {
    block.device == device
        && (block.stage == Stage::Live || matches!(block.after, After::Fence(..)))
}

/// Keeps the primary context alive while a block needs it. Call this before each of the program's releases of
/// that context. If the result is true, the caller must release the pool's own reference too.
pub fn before_release(device: Device) -> bool {
    let is_needed = state().blocks.iter().any(|it| is_needed(it.1, device));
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

/// Runs the program's `reset` of the device. Live blocks keep their addresses and contents. A block
/// that cannot be saved or restored is lost with a warning, and the reset still succeeds.
pub fn reset<E>(device: Device, reset: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
    let mut blocks: Vec<(Range<usize>, Option<PoolId>)> = Vec::new();
    for (_, block) in state().blocks.iter().filter(|it| is_needed(it.1, device)) {
        let base = CACHE.table().block(block.slot).base;
        blocks.push((
            base..base + block.requested,
            (block.stage == Stage::Live).then_some(block.pool),
        ));
    }
    blocks.sort_unstable_by_key(|(range, _)| range.start);
    let runs = widen(blocks.iter().map(|it| &it.0), PAGE);
    let within = |run: &Range<usize>| {
        let index_of = |address| blocks.partition_point(|(range, _)| range.start < address);
        &blocks[index_of(run.start)..index_of(run.end)]
    };
    let parts = |run| {
        within(run)
            .iter()
            .map(|it| it.0.clone())
            .collect::<Vec<_>>()
    };
    let saved: Vec<_> = runs
        .iter()
        .map(|run| save(device, run, &parts(run)))
        .collect();
    reset()?;
    // UCX would keep the old memory's handle until it sees a free. The driver refuses this one, at an odd address.
    for (block, _) in &blocks {
        let _ = api::cuMemFree_v2(block.start | 1);
    }
    let steps = widen(runs.iter(), ADDRESS_STEP).into_iter();
    let reserved: Vec<_> = steps.flat_map(Reservation::exactly).map(Arc::new).collect();
    lost::share(&reserved);
    for (run, saved) in runs.iter().zip(saved) {
        let lose =
            |what, error: &Error| log::warn!("a reset loses {what} at {:#x}: {error}", run.start);
        let saved = saved.inspect_err(|error| lose("the contents of stream-ordered memory", error));
        let restored = restore(device, run, &parts(run), saved.ok(), &reserved);
        let Ok(pages) = restored.inspect_err(|error| lose("stream-ordered memory", error)) else {
            continue;
        };
        for (block, pool) in within(run) {
            match pool {
                Some(pool) => carried::add(block, *pool, pages.clone()),
                None => carried::unmap_after_work(pages.clone()),
            }
        }
    }
    Ok(())
}

/// Copies each part from its offset behind `from` to its offset behind `to`, on a stream of its own,
/// since a capture may be open. Both addresses have room for `run`.
fn copy_parts(to: usize, from: usize, run: &Range<usize>, parts: &[Range<usize>]) -> Result<()> {
    let (_relaxed, stream) = (RelaxedCapture::enter()?, Stream::new()?);
    parts.iter().try_for_each(|part| {
        let offset = part.start - run.start;
        // SAFETY: each part lies in the run, and host memory is a vector of the run's size.
        unsafe { copy::copy_on(*stream, to + offset, from + offset, part.len()) }
    })
}

fn create(device: Device, run: &Range<usize>) -> Result<Physical> {
    Physical::create(run.len(), &vmm::properties(device, 0, false))
}

fn save(device: Device, run: &Range<usize>, parts: &[Range<usize>]) -> Result<Saved> {
    let context = contexts::find_primary(device).map(|it| it.context);
    let _entered = context.unwrap_or_default().enter()?;
    // This fails during a capture, and the contents are then taken as they are.
    let _ = Context::synchronize_current();
    if let Ok(physical) =
        pressure::make_room(Request::of(run.len(), device), || create(device, run))
    {
        let place = Reservation::new(run.len(), 0)?;
        let mapping = Mapping::new(place.range(), &physical)?;
        vmm::grant_access(mapping.range(), &[device])?;
        copy_parts(place.range().start, run.start, run, parts)?;
        return Ok(Saved::OnDevice(physical));
    }
    let mut bytes = Vec::<u8>::new();
    if run.len() >= host_memory::measure().available || bytes.try_reserve_exact(run.len()).is_err()
    {
        return Err(Error::OutOfMemory("no room for a copy".into()));
    }
    copy_parts(bytes.as_mut_ptr().addr(), run.start, run, parts)?;
    Ok(Saved::OnHost(bytes))
}

/// Maps `run` again. With nothing `saved` it is still mapped, or a late free could end a new buffer there.
fn restore(
    device: Device,
    run: &Range<usize>,
    parts: &[Range<usize>],
    saved: Option<Saved>,
    reserved: &[Arc<Reservation>],
) -> Result<Arc<Pages>> {
    let _reservation = match reserved.iter().find(|it| it.range().contains(&run.start)) {
        Some(around) => around.clone(),
        None => Arc::new(Reservation::exactly(run.clone())?),
    };
    let mapping = match &saved {
        Some(Saved::OnDevice(physical)) => Mapping::new(run.clone(), physical)?,
        _ => Mapping::new(run.clone(), &create(device, run)?)?,
    };
    vmm::grant_access(run.clone(), &peers::accessors(device))?;
    if let Some(Saved::OnHost(bytes)) = saved {
        let _entered = contexts::primary(device)?.enter()?;
        copy_parts(run.start, bytes.as_ptr().addr(), run, parts)?;
    }
    registry::forget(run.clone());
    Ok(Arc::new(Pages {
        mapping,
        _reservation,
        device,
    }))
}
