//! Frees that are not VMM.

use super::call::Call;
use crate::alloc::malloc;
use crate::driver::sys::CUDA_SUCCESS;
use crate::intercept::captures;
use crate::registry::{self, Claimed, Kind};
use crate::{frees, trace};

/// `cuMemFree(address)`
#[inline(always)]
pub fn device(call: &Call) -> i32 {
    if frees::has_audience() {
        announce_and_free(call)
    } else if !malloc::is_on() {
        free_unheard(call)
    } else if malloc::free_unannounced(call.arguments[0]) {
        CUDA_SUCCESS
    } else {
        announce_and_free(call)
    }
}

/// With no hook, export or cache to tell, only the registry follows the free.
#[inline(never)]
fn free_unheard(call: &Call) -> i32 {
    match registry::claim_recorded(call.arguments[0], 0) {
        Claimed::Won(claim) if claim.buffer.entry.kind == Kind::Plain && !trace::is_on() => {
            let code = call.forward();
            claim.settle(code == CUDA_SUCCESS);
            return code;
        }
        Claimed::Won(claim) => claim.settle(false),
        Claimed::Refused | Claimed::Unknown => {}
    }
    announce_and_free(call)
}

#[inline(never)]
fn announce_and_free(call: &Call) -> i32 {
    let address = call.arguments[0];
    if address == 0 {
        return call.forward();
    }
    let Some(claim) = frees::claim(address, frees::is_freed_by_mem_free) else {
        return forward_unless_cached(call, address);
    };
    if captures::forbids_unsafe_calls() {
        malloc::disown(address);
        return frees::complete_against_capture(claim, || call.forward());
    }
    let exported = frees::announce_owned(&claim.buffer);
    let cached = if malloc::is_on() {
        malloc::free(claim, exported)
    } else {
        Err(claim)
    };
    cached.map_or_else(
        |claim| frees::complete(claim, || call.forward()),
        |()| CUDA_SUCCESS,
    )
}

/// A second free of a cached allocation must fail, though the driver would carry it out.
#[cold]
fn forward_unless_cached(call: &Call, address: usize) -> i32 {
    match malloc::has(address) {
        // An interior pointer earns the same error, and the same effect on a capture.
        true => call.forward_with([address + 1, call.arguments[1], 0, 0, 0, 0]),
        false => forward_unclaimed(call, address),
    }
}

/// The driver may free what we did not expect it to, such as a host pool's memory in stream order.
fn forward_unclaimed(call: &Call, address: usize) -> i32 {
    let code = call.forward();
    if code == CUDA_SUCCESS && address != 0 {
        registry::forget(address..address.saturating_add(1));
    }
    code
}

/// `cuMemFreeAsync(address, stream)`
pub fn in_stream_order(call: &Call) -> i32 {
    let address = call.arguments[0];
    let may_be_captured = captures::any_open() || captures::may_be_hidden();
    if address == 0 || (may_be_captured && call.stream(1).is_capturing() == Ok(true)) {
        return call.forward();
    }
    let Some(claim) = frees::claim(address, frees::is_freed_by_mem_free) else {
        return forward_unless_cached(call, address);
    };
    frees::announce_owned(&claim.buffer);
    if !matches!(claim.buffer.entry.kind, Kind::Plain | Kind::Managed) {
        return frees::complete(claim, || call.forward());
    }
    // Such memory lasts until the stream gets here and then goes with no call, so it stays leaving.
    malloc::disown(address);
    frees::trace_free(&claim.buffer);
    let code = call.forward();
    if code != CUDA_SUCCESS {
        claim.settle(false);
    }
    code
}

fn end_quietly(call: &Call, accepts: fn(Kind) -> bool) -> i32 {
    match frees::claim(call.arguments[0], accepts) {
        Some(claim) => frees::complete(claim, || call.forward()),
        None => forward_unclaimed(call, call.arguments[0]),
    }
}

/// `cuMemFreeHost(address)` and `cuMemHostUnregister(address)`
pub fn host(call: &Call) -> i32 {
    end_quietly(call, |kind| kind == Kind::Pinned)
}

/// `cuIpcCloseMemHandle(address)`
pub fn close_import(call: &Call) -> i32 {
    end_quietly(call, |kind| kind == Kind::Foreign)
}
