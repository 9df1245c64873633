//! Memory that others share or own: exports, imports, and the variables of modules.

use crate::base::trace;
use crate::driver::api::*;
use crate::driver::pointer::{self, Location};
use crate::driver::sys::CUDA_ERROR_INVALID_VALUE;
use crate::interpose::call::{Arguments, Call};
use crate::order::barrier;
use crate::registry::events::{Operation, Source, Timer};
use crate::registry::{self, Buffer, Kind, State, imported};

/// Forwards the call, and marks the buffer as exposed, since gpumem cannot tell when a peer has finished with
/// it. A cached block is refused, as the freed buffer would be on stock.
pub fn export(call: &Call<cuIpcGetMemHandle>) -> i32 {
    let (_, address) = call.arguments;
    if let Some(entry) = registry::find(address).filter(|entry| entry.kind == Kind::Malloc) {
        if entry.state == State::Cached {
            return CUDA_ERROR_INVALID_VALUE;
        }
        registry::mark_exposed(entry.range);
        barrier::wait_before_sharing();
    }
    call.forward()
}

/// Records what the driver says of a new import, which replaces anything older at those addresses.
fn record_import(base: usize) {
    let Ok(Some(found)) = pointer::attributes(base) else {
        return registry::forget_pageable();
    };
    if found.pool.is_some() {
        imported::mark(found.range.clone());
    }
    let buffer = Buffer::new(found.range, found.location, Kind::Foreign);
    let _ = registry::insert(&buffer.in_context(found.context));
}

pub fn open(call: &Call<cuIpcOpenMemHandle_v2>) -> i32 {
    let timer = Timer::start();
    call.creating(call.arguments.0, |base| {
        record_import(base);
        if trace::wants_events()
            && let Some(import) = registry::find(base)
        {
            let (device, range) = (import.location.device, &import.range);
            timer.record(Operation::MapMiss, Source::Ipc, device, range, range.len());
        }
    })
}

pub fn map_external(call: &Call<cuExternalMemoryGetMappedBuffer>) -> i32 {
    call.creating(call.arguments.0, record_import)
}

pub fn import_pooled(call: &Call<cuMemPoolImportPointer>) -> i32 {
    call.creating(call.arguments.0, record_import)
}

/// Forwards a call after which device memory may lie at an address that the registry has as host memory.
pub fn may_appear(call: &Call<impl Arguments>) -> i32 {
    let code = call.forward_making_room();
    registry::forget_pageable();
    code
}

/// Forwards a call that may end a module's variables, a graphics buffer or an imported pool's allocations.
pub fn may_go(call: &Call<impl Arguments>) -> i32 {
    registry::forget_foreign();
    let code = call.measured(|| call.forward_waiting());
    registry::forget_foreign();
    imported::keep_only(|start| pointer::locate(start) != Ok(Location::UNREGISTERED));
    code
}
