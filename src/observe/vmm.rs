//! The program's own virtual memory management.

use std::ops::Range;

use super::call::{Call, making_room};
use crate::alloc::{blocks, spare};
use crate::driver::pointer::{self, Attributes, MemoryType};
use crate::driver::sys::CUDA_SUCCESS;
use crate::events::{Operation, Source, Timer};
use crate::intercept::hooks;
use crate::ipc::exports;
use crate::registry::{self, Kind, State, imported, overlap};
use crate::sync::{Map, Mutex, new_map};
use crate::{frees, trace};

/// The smallest granularity of any device, by which holes in an unmapped range are stepped over.
const GRANULE: usize = 2 << 20;
/// Of a 48-bit address space, the most that an unmap is searched through for holes.
const MAX_HOLE_BYTES: usize = 1 << 41;

static IMPORTED_HANDLES: Mutex<Map<usize, ()>> = Mutex::new(new_map());

/// `cuMemCreate(handle*, ..)`
pub fn create(call: &Call) -> i32 {
    call.creating(|handle| {
        IMPORTED_HANDLES.lock().remove(&handle);
    })
}

/// `cuMemImportFromShareableHandle(handle*, ..)`
pub fn import(call: &Call) -> i32 {
    call.creating(|handle| {
        IMPORTED_HANDLES.lock().insert(handle, ());
    })
}

/// `cuMemRetainAllocationHandle(handle*, address)`. With a block's handle the program can map it
/// elsewhere or send it to a peer, as NCCL's registration does, and we could not order that use.
pub fn retain(call: &Call) -> i32 {
    never_reuse_at(call.arguments[1]);
    call.creating(|handle| {
        if imported::contains(call.arguments[1]) {
            IMPORTED_HANDLES.lock().insert(handle, ());
        }
    })
}

/// `cuMemSetAccess(address, ..)`. A block's next owner expects the access that we gave it.
pub fn set_access(call: &Call) -> i32 {
    never_reuse_at(call.arguments[0]);
    call.forward_making_room()
}

/// `cuMulticastBindAddr`, which lets other GPUs write to a block. Its versions take the address as
/// the third or the fourth argument; the other of the two is a size or an offset.
pub fn bind_multicast(call: &Call) -> i32 {
    call.arguments[2..4]
        .iter()
        .copied()
        .for_each(never_reuse_at);
    call.forward()
}

fn never_reuse_at(address: usize) {
    match registry::find(address) {
        Some(entry) if entry.kind == Kind::Block => blocks::never_reuse(entry.range.start),
        Some(entry) if entry.kind == Kind::Arena => spare::stop(),
        _ => {}
    }
}

/// `cuMemRelease(handle)`
pub fn release(call: &Call) -> i32 {
    IMPORTED_HANDLES.lock().remove(&call.arguments[0]);
    call.forward()
}

fn range_of(call: &Call) -> Range<usize> {
    call.arguments[0]..call.arguments[0].saturating_add(call.arguments[1])
}

/// `cuMemMap(address, size, offset, handle, ..)`
pub fn map(call: &Call) -> i32 {
    let timer = Timer::start();
    let code = making_room(|| pointer::while_nothing_is_asked(|| call.forward()));
    if code != CUDA_SUCCESS {
        return code;
    }
    let range = range_of(call);
    if IMPORTED_HANDLES.lock().contains_key(&call.arguments[3]) {
        imported::mark(range.clone());
    } else if trace::is_on()
        && let Ok(location) = pointer::locate(range.start)
        && location.memory == MemoryType::Device
    {
        timer.record(
            Operation::AllocateMiss,
            Source::Vmm,
            location.device,
            &range,
            range.len(),
        );
    }
    registry::forget_with_adjacent_runs(range.clone());
    // A run that grew is another buffer, and whoever cached its handle must hear of that.
    for run in exports::runs_touching(&range) {
        frees::announce(run);
    }
    code
}

/// `cuMemUnmap(address, size)`
pub fn unmap(call: &Call) -> i32 {
    let range = range_of(call);
    let block = registry::find(range.start)
        .filter(|entry| entry.kind == Kind::Block && entry.range == range);
    if let Some(block) = block {
        match block.state {
            State::Live => _ = frees::announce(range.clone()),
            _ => exports::release(&range),
        }
        blocks::disown(range.start, block.location.device);
    } else if hooks::any() || exports::any() || trace::is_on() {
        announce_segments(&range, &whole_segments(&range));
    }
    let code = pointer::while_nothing_is_asked(|| call.forward());
    if code == CUDA_SUCCESS {
        imported::unmark(range.clone());
        exports::release_superseded(&range);
        registry::forget_with_adjacent_runs(range);
    }
    code
}

/// The segments that an unmap of `range` removes: none if it would cut one, which the driver refuses.
fn whole_segments(range: &Range<usize>) -> Vec<Attributes> {
    let mut found = Vec::new();
    let mut next = range.start;
    while next < range.end && range.len() <= MAX_HOLE_BYTES {
        let run =
            registry::segments(next..range.end).or_else(|_| registry::segments(next..range.end));
        found.extend(run.unwrap_or_default());
        next = found
            .last()
            .map_or(next, |last: &Attributes| last.mapping.end.max(next))
            .saturating_add(GRANULE);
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

/// An exported run is announced whole, since all of its handle ends; otherwise each piece that goes.
fn announce_segments(range: &Range<usize>, segments: &[Attributes]) {
    let is_own = |segment: &&Attributes| {
        segment.location.memory == MemoryType::Device && !imported::contains(segment.mapping.start)
    };
    let own = segments.iter().filter(is_own);
    for Attributes {
        mapping, location, ..
    } in own.clone()
    {
        Timer::UNTIMED.record(
            Operation::Free,
            Source::Vmm,
            location.device,
            mapping,
            mapping.len(),
        );
    }
    let mut pieces = registry::merge_adjacent(own.map(|segment| segment.mapping.clone()));
    let mut runs = exports::runs_touching(range);
    runs.retain(|run| {
        segments
            .iter()
            .any(|segment| overlap(run, &segment.mapping))
    });
    pieces.retain(|piece| !runs.iter().any(|run| overlap(run, piece)));
    for buffer in runs.into_iter().chain(pieces) {
        frees::announce(buffer);
    }
}
