//! Serves the free of a pool block, even after the interception has lost its trust.

use super::blocks::{CACHE, OWNER};
use super::carried;
use super::state::{After, PoolState, state};
use crate::base::error::{Result, retry_once};
use crate::driver::stream::{Lane, LastingEvent};
use crate::driver::{Context, StreamRef, sys};
use crate::lifecycle::free::{self, How};
use crate::order::{captures, fence, frees};
use crate::registry::{self, Claimed, Kind};

/// Frees a pool block and gives the driver's code, or gives `None` for an address that is not the pool's.
/// `forward` makes the program's call with another address.
#[inline]
pub fn free(
    address: usize,
    stream: Option<StreamRef>,
    forward: impl Fn(usize) -> i32,
) -> Option<i32> {
    let is_block = registry::find(address).is_some_and(|entry| entry.kind == Kind::Malloc)
        && registry::buffer_at(address).is_some_and(|it| OWNER.slot_of(it.ownership).is_some());
    if !is_block && carried::block_at(address).is_none() {
        return None;
    }
    // Given an address that it cannot free, the driver gives its own error and effect on a capture.
    let refusal = || forward(address | 1);
    let objection = captures::forbids_unsafe_calls().then(refusal);
    if objection.is_some_and(|code| code != sys::CUDA_ERROR_INVALID_VALUE) {
        return objection;
    }
    match is_allowed(stream) {
        Ok(true) => {}
        Ok(false) => return Some(refusal()),
        Err(error) => return Some(error.driver_code().unwrap_or(sys::CUDA_ERROR_UNKNOWN)),
    }
    if !is_block {
        return Some(if carried::free(address, stream) {
            sys::CUDA_SUCCESS
        } else {
            refusal()
        });
    }
    let Claimed::Won(claim) = registry::claim_recorded(address, 0) else {
        return Some(refusal());
    };
    // A plain free waits for nothing, as in the driver: the program has finished with the block.
    let slot = OWNER.slot_of(claim.buffer.ownership);
    let how = match (slot, stream) {
        (Some(slot), Some(stream)) if !order_after(slot, stream) => How::InStreamOrder,
        _ => How::Free,
    };
    let release = || match forward(address) {
        sys::CUDA_SUCCESS => Ok(()),
        code => Err(code),
    };
    Some(
        free::run([claim], how, release)
            .err()
            .unwrap_or(sys::CUDA_SUCCESS),
    )
}

/// Whether the free is outside any capture. Fails, as the free must, in a host function or after a fault.
fn is_allowed(stream: Option<StreamRef>) -> Result<bool> {
    let current = retry_once(Context::current)?;
    if let Some(stream) = stream {
        return Ok(!stream.touches_capture()?);
    }
    if current.is_some_and(Context::is_alive) {
        StreamRef(sys::CU_STREAM_LEGACY).touches_capture()?;
    }
    Ok(true)
}

/// Makes the block in `slot` wait for the stream's work, and says whether there was a way to.
fn order_after(slot: usize, stream: StreamRef) -> bool {
    let key = CACHE.table().block(slot).handle as usize;
    let (lane, excluded) = (stream.lane().ok(), frees::exclude());
    let may_record = excluded.is_some() || !fence::is_possible();
    if lane.is_some_and(|lane| may_record && record(key, stream, lane).is_some()) {
        return true;
    }
    // A blocking stream comes after the legacy one's work only once something is queued on it.
    let reuser = lane
        .filter(|it| !it.is_blocking || it.is_legacy)
        .map(|it| it.id);
    state().blocks[key].after = After::Fence(reuser, fence::now());
    fence::is_possible()
}

/// Records the block's event on `stream`. Gives `None` on failure, or for a stream of another context.
fn record(key: usize, stream: StreamRef, lane: Lane) -> Option<()> {
    let context = stream.context().ok()?;
    let mut held = state();
    if held.blocks[key].context != context {
        return None;
    }
    let idle = |state: &mut PoolState| state.idle_events.get_mut(&context)?.pop();
    let event = match held.blocks[key].event.or_else(|| idle(&mut held)) {
        Some(event) => event,
        None => {
            drop(held);
            let event = LastingEvent::new(context).ok()?;
            held = state();
            event
        }
    };
    let block = &mut held.blocks[key];
    (block.event, block.after) = (Some(event), After::Event(lane, event));
    drop(held);
    event.record(stream).ok()
}
