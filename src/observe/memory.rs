//! Allocations that are not VMM, and how much more could be allocated.

use std::ops::Range;

use super::call::Call;
use crate::alloc::{self, malloc};
use crate::driver::Context;
use crate::driver::pointer::{self, Location, MemoryType};
use crate::driver::sys::CUDA_SUCCESS;
use crate::events::{self, Operation, Timer};
use crate::intercept::{context_devices, contexts};
use crate::registry::{self, Buffer, Kind};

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
    let buffer = Buffer::new(range.clone(), location, kind).in_context(context);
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
