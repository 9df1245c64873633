//! Allocations and frees that are not VMM.

use std::ops::Range;

use super::call::Call;
use crate::alloc::{self, malloc};
use crate::driver::Context;
use crate::driver::pointer::{self, Location, MemoryType};
use crate::driver::sys::{CUDA_ERROR_INVALID_VALUE, CUDA_SUCCESS};
use crate::events::{self, Operation, Timer};
use crate::intercept::{captures, context_devices, contexts};
use crate::registry::{self, Buffer, Claimed, Kind, State, imported};
use crate::{frees, trace};

/// Records memory that has just appeared.
#[inline(always)]
fn record(timer: Timer, base: usize, size: usize, kind: Kind) {
    let range = base..base.saturating_add(size);
    let context = match kind {
        Kind::Pooled => Ok(None),
        _ => Context::current(),
    };
    let Ok(context) = context else {
        return lose_track_of(range);
    };
    let location = match (kind, context) {
        (Kind::Plain, Some(context)) => context_devices::of(context).map(Location::on),
        _ => pointer::locate(base),
    };
    let Ok(location) = location else {
        return lose_track_of(range);
    };
    // A graph's allocation, which exists only once the graph is launched.
    if kind == Kind::Pooled && location == Location::UNREGISTERED {
        return registry::forget(range);
    }
    let kind = match location.memory {
        MemoryType::Host => Kind::Pinned,
        _ => kind,
    };
    if let Some(source) = events::source_of(kind) {
        let operation = Operation::AllocateMiss;
        timer.record(operation, source, location.device, &range, size);
    }
    let mut buffer = Buffer::new(range.clone(), location, kind).in_context(context);
    if contexts::started_late() {
        buffer.identity = pointer::buffer_id(base).ok().flatten().unwrap_or(0);
    }
    if !registry::insert(&buffer) {
        lose_track_of(range);
    }
}

/// From now on there is memory that the registry does not know, as after a late start.
#[cold]
fn lose_track_of(range: Range<usize>) {
    if !range.is_empty() {
        contexts::mark_started_late();
        registry::forget(range);
    }
}

/// `cuMemAlloc(address*, size)`
#[inline(always)]
pub fn allocate(call: &Call) -> i32 {
    match malloc::is_on() && allocate_cached(call) {
        true => CUDA_SUCCESS,
        false => allocate_plain(call),
    }
}

#[inline(never)]
fn allocate_cached(call: &Call) -> bool {
    let [place, size, ..] = call.arguments;
    let create = |rounded| {
        let code = call.forward_with([place, rounded, 0, 0, 0, 0]);
        // SAFETY: the call succeeded, and gives the address there.
        (code == CUDA_SUCCESS).then(|| unsafe { call.output(0) })
    };
    let served = (place != 0).then(|| malloc::allocate(size, create));
    // SAFETY: the program asked for the address there.
    let give = |base| unsafe { call.set_output(0, base) };
    served.flatten().map(give).is_some()
}

/// The common kind has a copy of its own, with the tests of the kind compiled out.
#[inline(never)]
fn allocate_plain(call: &Call) -> i32 {
    let timer = Timer::start();
    call.creating(|base| record(timer, base, call.arguments[1], Kind::Plain))
}

fn allocate_as(call: &Call, kind: Kind) -> i32 {
    let timer = Timer::start();
    call.creating(|base| record(timer, base, call.arguments[1], kind))
}

/// `cuMemAllocPitch(address*, pitch*, width, height, ..)`
pub fn allocate_pitched(call: &Call) -> i32 {
    let timer = Timer::start();
    call.creating(|base| {
        // SAFETY: the call succeeded, and gives the pitch there.
        let pitch = unsafe { call.output(1) };
        record(
            timer,
            base,
            pitch.saturating_mul(call.arguments[3]),
            Kind::Plain,
        );
    })
}

/// `cuMemAllocManaged(address*, size, ..)`
pub fn allocate_managed(call: &Call) -> i32 {
    allocate_as(call, Kind::Managed)
}

/// `cuMemAllocAsync(address*, size, ..)`
pub fn allocate_pooled(call: &Call) -> i32 {
    allocate_as(call, Kind::Pooled)
}

/// `cuMemHostAlloc(address*, size, ..)`
pub fn allocate_host(call: &Call) -> i32 {
    allocate_as(call, Kind::Pinned)
}

/// `cuMemHostRegister(address, size, ..)`
pub fn register_host(call: &Call) -> i32 {
    let code = call.forward();
    if code == CUDA_SUCCESS {
        record(
            Timer::UNTIMED,
            call.arguments[0],
            call.arguments[1],
            Kind::Pinned,
        );
    }
    code
}

/// `cuMemFree(address)`
#[inline(always)]
pub fn free(call: &Call) -> i32 {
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
    match registry::claim_recorded(call.arguments[0]) {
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
pub fn free_in_stream_order(call: &Call) -> i32 {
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
pub fn free_host(call: &Call) -> i32 {
    end_quietly(call, |kind| kind == Kind::Pinned)
}

/// `cuIpcCloseMemHandle(address)`
pub fn close_import(call: &Call) -> i32 {
    end_quietly(call, |kind| kind == Kind::Foreign)
}

/// `cuIpcGetMemHandle(handle*, address)`. What a peer may open is never reused.
pub fn export_legacy(call: &Call) -> i32 {
    if let Some(entry) = registry::find(call.arguments[1]).filter(|entry| entry.kind == Kind::Plain)
    {
        if entry.state == State::Parked {
            return CUDA_ERROR_INVALID_VALUE;
        }
        malloc::disown(entry.range.start);
    }
    call.forward()
}

/// Records what the driver says of a new import, which replaces anything older at those addresses.
fn record_import(base: usize, is_pooled: bool) {
    match pointer::attributes(base) {
        Ok(Some(found)) => {
            if is_pooled {
                imported::mark(found.range.clone());
            }
            registry::insert(
                &Buffer::new(found.range, found.location, Kind::Foreign).in_context(found.context),
            );
        }
        _ => registry::forget_pageable(),
    }
}

/// `cuIpcOpenMemHandle(address*, ..)` and `cuExternalMemoryGetMappedBuffer(address*, ..)`
pub fn import(call: &Call) -> i32 {
    call.creating(|base| record_import(base, false))
}

/// `cuMemPoolImportPointer(address*, ..)`
pub fn import_pooled(call: &Call) -> i32 {
    call.creating(|base| record_import(base, true))
}

/// Device memory may appear, at an address that was host memory when we last asked.
pub fn may_add_memory(call: &Call) -> i32 {
    let code = call.forward_making_room();
    registry::forget_pageable();
    code
}

/// A module's variables, a graphics buffer or an imported pool's allocations may go.
pub fn may_end_foreign_memory(call: &Call) -> i32 {
    registry::forget_foreign();
    let code = call.forward();
    registry::forget_foreign();
    imported::keep_only(|start| pointer::locate(start) != Ok(Location::UNREGISTERED));
    code
}

/// `cuMemGetInfo(free*, total*)`. What the caches hold can be allocated, so it counts as free.
pub fn get_info(call: &Call) -> i32 {
    let code = call.forward();
    if code == CUDA_SUCCESS
        && call.arguments[0] != 0
        && let Ok(device) = Context::current_device()
    {
        // SAFETY: the call succeeded, and gives both sizes there.
        unsafe {
            let total = Some(call.output(1))
                .filter(|&total| total != 0)
                .unwrap_or(usize::MAX);
            call.set_output(0, (call.output(0) + alloc::cached_bytes(device)).min(total));
        }
    }
    code
}
