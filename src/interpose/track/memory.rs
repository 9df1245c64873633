//! Records the device, managed, pinned and stream-ordered memory that the driver allocates for the program.

use std::ops::Range;

use super::graph;
use crate::base::trace::{self, Cause};
use crate::driver::api::*;
use crate::driver::pointer::{self, Location, MemoryType};
use crate::driver::sys::CUDA_SUCCESS;
use crate::driver::{Context, Pool, StreamRef};
use crate::interpose::call::{Arguments, Call};
use crate::lifecycle::pressure::Request;
use crate::lifecycle::{budget, readings};
use crate::order::{captures, contexts};
use crate::patch;
use crate::registry::events::{self, Operation, Source, Timer};
use crate::registry::{self, Buffer, Kind};

/// Records memory that has just appeared.
#[inline(always)]
fn record(timer: Timer, base: usize, size: usize, kind: Kind) {
    let range = base..base.saturating_add(size);
    let owner = match kind {
        Kind::Pooled => Ok(None),
        _ => Context::current().and_then(|current| current.map(contexts::owner_for).transpose()),
    };
    let Ok(owner) = owner else {
        return lose_track_of(range);
    };
    let context = owner.map(|(context, _)| context);
    let location = match (kind, owner) {
        (Kind::Malloc, Some((_, device))) => Ok(Location::on(device)),
        _ => pointer::locate(base),
    };
    let Ok(location) = location else {
        return lose_track_of(range);
    };
    // The driver does not know a graph's allocation until the graph is launched.
    if kind == Kind::Pooled && location == Location::UNREGISTERED {
        return registry::forget(range);
    }
    let kind = match location.memory {
        MemoryType::Host => Kind::Pinned,
        _ => kind,
    };
    if let Some(source) = kind.trace_source() {
        let operation = Operation::AllocateMiss;
        timer.record(operation, source, location.device, &range, size);
    }
    let buffer = Buffer::new(range.clone(), location, kind).in_context(context);
    if registry::insert(&buffer).is_err() {
        lose_track_of(range);
    }
    if location.memory == MemoryType::Device {
        budget::note_allocation(location.device, size);
    }
}

/// Notes that the registry lacks the buffer at `range`, so that gpumem asks the driver as after a late start.
#[cold]
fn lose_track_of(range: Range<usize>) {
    if !range.is_empty() {
        patch::note_missed_calls();
        trace::record_gap(Cause::Lost, "a buffer could not be recorded");
        registry::forget(range);
    }
}

#[inline(always)]
fn allocate_as(call: &Call<impl Arguments>, place: Out<usize>, size: usize, kind: Kind) -> i32 {
    let timer = Timer::start_allocation();
    call.allocating(Request { size, device: None }, place, |base| {
        record(timer, base, size, kind)
    })
}

#[inline(never)]
pub fn allocate(call: &Call<cuMemAlloc_v2>) -> i32 {
    let (place, size) = call.arguments;
    allocate_as(call, place, size, Kind::Malloc)
}

pub fn allocate_pitched(call: &Call<cuMemAllocPitch_v2>) -> i32 {
    let (timer, (place, pitch, width, height, _)) = (Timer::start_allocation(), call.arguments);
    let size = width.saturating_mul(height);
    call.allocating(Request { size, device: None }, place, |base| {
        let pitch = call.written(pitch).unwrap_or(0);
        record(timer, base, pitch.saturating_mul(height), Kind::Malloc);
    })
}

pub fn allocate_managed(call: &Call<cuMemAllocManaged>) -> i32 {
    let (place, size, _) = call.arguments;
    allocate_as(call, place, size, Kind::Managed)
}

/// Forwards an allocation from the driver's pool. A record would add a third to the time of an allocation and
/// its free, so one is made only for a trace or beside a capture. Otherwise the registry learns of the buffer at its first query.
#[inline(always)]
pub fn allocate_in_stream_order(
    call: &Call<impl Arguments>,
    place: Out<usize>,
    size: usize,
    stream: StreamRef,
) -> i32 {
    if trace::is_on() || captures::any_open() {
        return record_in_stream_order(call, place, size, stream);
    }
    events::time_call(Source::Pool, || {
        call.allocating(Request { size, device: None }, place, |base| {
            registry::forget(base..base.saturating_add(size));
            budget::note_allocation_here(size);
        })
    })
}

#[cold]
fn record_in_stream_order(
    call: &Call<impl Arguments>,
    place: Out<usize>,
    size: usize,
    stream: StreamRef,
) -> i32 {
    let timer = Timer::start_allocation();
    call.allocating(Request { size, device: None }, place, |base| {
        if captures::is_capturing(call.resolve(stream)) {
            registry::forget(base..base.saturating_add(size));
            return graph::note_allocation(
                base,
                size,
                Context::current_device().unwrap_or_default(),
            );
        }
        record(timer, base, size, Kind::Pooled);
        if let Ok(Some(found)) = pointer::attributes(base)
            && let Some(pool) = found.pool
        {
            readings::note_pool(Pool(pool), found.location.device);
        }
    })
}

/// Names the source beforehand, so that a trace blames a failure on the host's memory and not the device's.
fn allocate_pinned(call: &Call<impl Arguments>, place: Out<usize>, size: usize) -> i32 {
    trace::with_source(Source::Pinned, || {
        allocate_as(call, place, size, Kind::Pinned)
    })
}

pub fn allocate_host(call: &Call<cuMemAllocHost_v2>) -> i32 {
    let (place, size) = call.arguments;
    allocate_pinned(call, place, size)
}

pub fn allocate_host_with_flags(call: &Call<cuMemHostAlloc>) -> i32 {
    let (place, size, _) = call.arguments;
    allocate_pinned(call, place, size)
}

pub fn register_host(call: &Call<cuMemHostRegister_v2>) -> i32 {
    let timer = Timer::start_allocation();
    let (code, (address, size, _)) = (call.forward(), call.arguments);
    if code == CUDA_SUCCESS {
        record(timer, address, size, Kind::Pinned);
    }
    code
}
