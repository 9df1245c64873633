//! Serves the free of a block. It goes on doing so whatever becomes of the interception's trust.

use std::ops::Range;

use super::lane::Facts;
use super::state::{Claimed, state};
use super::{chunks, progress};
use crate::base::error::{Result, retry_once};
use crate::base::trace;
use crate::driver::{Context, StreamRef, sys};
use crate::ipc::export;
use crate::lifecycle::{free_hooks, sync_memops};
use crate::order::captures;
use crate::registry;
use crate::registry::events::{Operation, Source, Timer};

/// Gives `None` for an address that is not the pool's, and otherwise the driver's code.
/// `refusal` makes the program's call with an address that the driver cannot free. That has the
/// error, and the effect on a capture, that the call earns.
#[inline]
pub fn free(address: usize, stream: Option<StreamRef>, refusal: impl Fn() -> i32) -> Option<i32> {
    let state = state();
    if state.block_size(address).is_none() {
        let is_inside = state.holds_address(address);
        drop(state);
        return is_inside.then(refusal);
    }
    drop(state);
    let objection = captures::forbids_unsafe_calls().then(&refusal);
    if objection.is_some_and(|code| code != sys::CUDA_ERROR_INVALID_VALUE) {
        return objection;
    }
    let is_freed = match stream {
        Some(stream) => free_in_order(address, stream),
        None => free_now(address),
    };
    Some(match is_freed {
        Ok(true) => sys::CUDA_SUCCESS,
        Ok(false) => refusal(),
        Err(error) => error.driver_code().unwrap_or(sys::CUDA_ERROR_UNKNOWN),
    })
}

#[inline]
fn free_in_order(address: usize, stream: StreamRef) -> Result<bool> {
    if stream.touches_capture()? {
        return Ok(false);
    }
    let facts = progress::facts_of(stream, stream.id()?)?;
    facts.order_free(stream)?;
    Ok(end(address, Some((stream, facts))))
}

/// As the driver's, it waits for nothing: the program has finished with the block.
fn free_now(address: usize) -> Result<bool> {
    // These fail inside a stream's host function and after a kernel's fault.
    if retry_once(Context::current)?.is_some_and(Context::is_alive) {
        StreamRef(sys::CU_STREAM_LEGACY).touches_capture()?;
    }
    let is_freed = end(address, None);
    chunks::apply_thresholds();
    Ok(is_freed)
}

#[inline]
fn end(address: usize, order: Option<(StreamRef, Facts)>) -> bool {
    let mut held = state();
    let Some(claimed) = held.claim(address) else {
        return false;
    };
    sync_memops::end(&claimed.range);
    if free_hooks::any() || trace::is_on() {
        drop(held);
        announce(&claimed);
        held = state();
        // A hook may have reset the device.
        if !held.is_claimed(&claimed) {
            return true;
        }
    }
    match order {
        Some((stream, facts)) => {
            let mark = held.give_to_lane(claimed.piece, facts, claimed.pool_used);
            drop(held);
            mark.inspect(|&epoch| progress::mark(stream, facts, epoch, true));
        }
        None => {
            held.give_unordered(claimed.piece);
            drop(held);
        }
    }
    if claimed.needs_worker {
        chunks::wake();
    }
    true
}

#[inline(never)]
fn announce(claimed: &Claimed) {
    let (range, device) = (&claimed.range, claimed.device);
    free_hooks::fire(range.start..range.start + claimed.requested, false);
    // From now on any thread may release the chunk, and no hook may run there.
    if let Some(chunk) = claimed.vacated.clone().filter(export::is_exported) {
        free_hooks::fire_for_handles(chunk);
    }
    Timer::UNTIMED.record(
        Operation::Free,
        Source::Pool,
        device,
        range,
        claimed.requested,
    );
}

/// The size of the live block that starts at `address`.
pub fn block_size(address: usize) -> Option<usize> {
    state().block_size(address)
}

/// The addresses of the live block that holds `address`.
pub fn block_around(address: usize) -> Option<Range<usize>> {
    let chunk = registry::find(address).filter(|it| chunks::is_chunk(it.range.start))?;
    let state = state();
    let mut chunks = state.chunks.iter().map(|(_, one)| one);
    let first = chunks.find(|one| one.memory.range == chunk.range)?.first;
    state.pieces.taken_around(first, address)
}
