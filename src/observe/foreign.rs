//! Memory that others share or own: exports, imports, and the variables of modules.

use super::call::Call;
use crate::alloc::malloc;
use crate::driver::pointer::{self, Location};
use crate::driver::sys::CUDA_ERROR_INVALID_VALUE;
use crate::registry::{self, Buffer, Kind, State, imported};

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
pub fn may_appear(call: &Call) -> i32 {
    let code = call.forward_making_room();
    registry::forget_pageable();
    code
}

/// A module's variables, a graphics buffer or an imported pool's allocations may go.
pub fn may_go(call: &Call) -> i32 {
    registry::forget_foreign();
    let code = call.forward();
    registry::forget_foreign();
    imported::keep_only(|start| pointer::locate(start) != Ok(Location::UNREGISTERED));
    code
}
