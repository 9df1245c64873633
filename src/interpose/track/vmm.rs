//! Follows the program's own VMM calls: its reservations, its handles, and the segments that it maps.

use std::ops::Range;

use crate::base::error::retry_once;
use crate::base::trace;
use crate::driver::Device;
use crate::driver::PAGE;
use crate::driver::api::*;
use crate::driver::pointer::{self, Attributes, Location, MemoryType};
use crate::driver::sys::{CU_MEM_LOCATION_TYPE_DEVICE, CUDA_SUCCESS};
use crate::interpose::call::{Arguments, Call, code_of, making_room};
use crate::ipc::export;
use crate::lifecycle::free::{self, How};
use crate::lifecycle::pressure::{self, Request};
use crate::lifecycle::{budget, sync_memops};
use crate::registry::events::{self, FreeDetail, Operation, Source, Timer};
use crate::registry::handles::{self, Origin};
use crate::registry::vmm::{self, HandleTypes};
use crate::registry::{self, Buffer, Claim, Kind, imported, overlap};

/// An unmap is searched for holes only up to this size.
const MAX_HOLE_BYTES: usize = 1 << 41;

fn range_of(base: usize, size: usize) -> Range<usize> {
    base..base.saturating_add(size)
}

pub fn reserve(call: &Call<cuMemAddressReserve>) -> i32 {
    let (code, (place, size, _, wanted, _)) = (call.forward(), call.arguments);
    if call.written(place) == Some(wanted) {
        vmm::note_placed(range_of(wanted, size));
    }
    code
}

pub fn unreserve(call: &Call<cuMemAddressFree>) -> i32 {
    call.forward_then(|| vmm::note_unreserved(call.arguments.0))
}

pub fn create(call: &Call<cuMemCreate>, forward: impl Fn() -> i32) -> i32 {
    let (_, size, properties, _) = call.arguments;
    // SAFETY: the program gave the address of its properties, which the driver is about to read.
    let location = (!properties.is_null()).then(|| unsafe { properties.read_unaligned() }.location);
    let on_device = location.filter(|location| location.r#type == CU_MEM_LOCATION_TYPE_DEVICE);
    let device = on_device.map(|location| Device(location.id));
    let code = events::time_call(Source::Vmm, || {
        making_room(Request { size, device }, forward)
    });
    if let Some(device) = device.filter(|_| code == CUDA_SUCCESS) {
        budget::note_allocation(device, size);
    }
    code
}

pub fn import(call: &Call<cuMemImportFromShareableHandle>) -> i32 {
    call.creating(call.arguments.0, |handle| {
        handles::note_origin(handle, Origin::Imported)
    })
}

pub fn retain(call: &Call<cuMemRetainAllocationHandle>) -> i32 {
    let (place, address) = call.arguments;
    pressure::release_if_cached(address);
    call.creating(place, |handle| {
        if imported::contains(address) {
            handles::note_origin(handle, Origin::Imported);
        } else if vmm::has_added_type(address) {
            handles::note_origin(handle, Origin::TypeAdded);
        }
        handles::note_retained(handle, address);
    })
}

/// Marks a block as exposed, since its next owner would expect the access that gpumem gave it.
pub fn set_access(call: &Call<cuMemSetAccess>) -> i32 {
    let (base, size, ..) = call.arguments;
    registry::mark_exposed(range_of(base, size));
    let forward = || making_room(Request::default(), || call.forward_waiting());
    let code = events::time_call(Source::Vmm, forward);
    // The CPU's access decides whether memory on a NUMA node counts as host memory.
    if registry::find(base).is_some_and(|entry| matches!(entry.kind, Kind::Vmm | Kind::Pinned)) {
        registry::forget_with_adjacent_runs(range_of(base, size));
    }
    code
}

/// Marks the memory as exposed, since a bind lets other GPUs write to it.
pub fn bind_on_device<Group: Copy>(call: &Call<(Group, Device, usize, usize, usize, u64)>) -> i32 {
    let (.., address, size, _) = call.arguments;
    registry::mark_exposed(range_of(address, size));
    call.forward()
}

/// Marks a block whose handle is exported as exposed, since gpumem cannot order a peer's use of it.
pub fn export(call: &Call<cuMemExportToShareableHandle>) -> i32 {
    let (_, handle, ..) = call.arguments;
    handles::expose_retained(|other| other == handle);
    call.forward()
}

/// Handles a call that binds handles. Such calls are rare, so each exposes every block with a retained handle.
pub fn bind_handles(call: &Call<impl Arguments>) -> i32 {
    handles::expose_retained(|_| true);
    call.forward()
}

pub fn release(call: &Call<cuMemRelease>) -> i32 {
    handles::note_released(call.arguments.0);
    events::time_call(Source::Vmm, || call.forward())
}

pub fn map(call: &Call<cuMemMap>) -> i32 {
    let (timer, (base, size, offset, handle, _)) = (Timer::start_allocation(), call.arguments);
    handles::expose_retained(|other| other == handle);
    let code = making_room(Request::default(), || {
        pointer::while_nothing_is_asked(|| call.forward())
    });
    if code != CUDA_SUCCESS {
        return code;
    }
    let range = range_of(base, size);
    let origin = handles::origin_of(handle);
    match origin {
        Some(Origin::Imported) => imported::mark(range.clone()),
        Some(Origin::TypeAdded) => vmm::note_mapped(range.clone(), HandleTypes::Added),
        None => vmm::note_mapped(range.clone(), HandleTypes::AsAsked),
    }
    if trace::wants_events()
        && origin != Some(Origin::Imported)
        && let Ok(location) = pointer::locate(base)
        && location.memory == MemoryType::Device
    {
        let handle = if offset == 0 { handle } else { 0 };
        timer.record_mapping(location.device, &range, handle);
    }
    registry::forget_with_adjacent_runs(range.clone());
    // A run that grew is another buffer, and whoever cached its handle must hear of that.
    for run in export::runs_touching(&range) {
        let _ = free::run([claim_run(run)], How::Destroy, || Ok::<_, ()>(()));
    }
    code
}

pub fn unmap(call: &Call<cuMemUnmap>) -> i32 {
    let range = range_of(call.arguments.0, call.arguments.1);
    pressure::release_if_cached(range.start);
    let is_owned = |buffer: Buffer| buffer.ownership.is_some() && buffer.entry.range == range;
    let claims = if registry::buffer_at(range.start).is_some_and(is_owned) {
        Vec::from_iter(free::claim(range.start, |_| true))
    } else if free::has_listeners() {
        claim_segments(&range)
    } else {
        Vec::new()
    };
    let has_timed_frees = !claims.is_empty();
    code_of(free::run(claims, How::Destroy, || {
        let unmap = || pointer::while_nothing_is_asked(|| call.try_forward());
        match has_timed_frees {
            true => unmap()?,
            false => events::time_call(Source::Vmm, unmap)?,
        }
        imported::unmark(range.clone());
        vmm::note_unmapped(range.clone());
        sync_memops::end(&range);
        registry::forget_with_adjacent_runs(range.clone());
        Ok(())
    }))
}

/// Gives the segments that an unmap of `range` removes, or none if it would cut one, which the driver refuses.
fn whole_segments(range: &Range<usize>) -> Vec<Attributes> {
    let mut found = Vec::new();
    let mut next = range.start;
    while next < range.end && range.len() <= MAX_HOLE_BYTES {
        found.extend(retry_once(|| registry::segments(next..range.end)).unwrap_or_default());
        next = found
            .last()
            .map_or(next, |last: &Attributes| last.mapping.end.max(next))
            .saturating_add(PAGE);
    }
    let is_whole = |segment: &Attributes| {
        let is_vmm = segment.context.is_none() && segment.pool.is_none();
        is_vmm && range.start <= segment.mapping.start && segment.mapping.end <= range.end
    };
    if found.iter().all(is_whole) {
        found
    } else {
        Vec::new()
    }
}

/// Claims a run with no location, so that the trace gets a free for each segment and none for the run.
fn claim_run(run: Range<usize>) -> Claim {
    registry::claim_range(Buffer::new(run, Location::UNREGISTERED, Kind::Vmm))
}

/// Claims what an unmap of `range` ends: each exported run whole, since its handle ends, and the other pieces.
fn claim_segments(range: &Range<usize>) -> Vec<Claim> {
    let segments = whole_segments(range);
    let is_own = |segment: &&Attributes| {
        segment.location.memory == MemoryType::Device && !imported::contains(segment.mapping.start)
    };
    let own = segments.iter().filter(is_own);
    for segment in own.clone() {
        let (device, mapping) = (segment.location.device, &segment.mapping);
        events::begin_free(
            Operation::Free,
            Source::Vmm,
            device,
            mapping,
            FreeDetail::Ordinary,
        );
    }
    let mut pieces = registry::merge_adjacent(own.map(|segment| segment.mapping.clone()));
    let mut runs = export::runs_touching(range);
    runs.retain(|run| segments.iter().any(|other| overlap(run, &other.mapping)));
    pieces.retain(|piece| !runs.iter().any(|run| overlap(run, piece)));
    runs.into_iter().chain(pieces).map(claim_run).collect()
}
