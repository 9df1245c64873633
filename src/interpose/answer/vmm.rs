//! Adds a handle type to VMM memory that the program creates with none, so that gpumem can share it, and hides
//! that type from every other caller.
//!
//! A library that found the type would share the memory by itself, and keep its mapping when the
//! program replaces that memory. On stock it is refused, and takes another way.

use crate::base::config;
use crate::driver::api::*;
use crate::driver::sys::*;
use crate::driver::vmm::Physical;
use crate::interpose::call::Call;
use crate::interpose::track;
use crate::registry::handles::{self, Origin};
use crate::registry::{self, vmm};

pub fn create(call: &Call<cuMemCreate>) -> i32 {
    let (place, size, properties, flags) = call.arguments;
    // SAFETY: the program gave the address of its properties, which the driver is about to read.
    let asked = (!properties.is_null()).then(|| unsafe { properties.read_unaligned() });
    // A handle type could cost the program its compression, or its use in a sparse array.
    let is_plain = |asked: &CUmemAllocationProp| {
        asked.requestedHandleTypes == 0
            && asked.location.r#type == CU_MEM_LOCATION_TYPE_DEVICE
            && (asked.allocFlags.compressionType, asked.allocFlags.usage) == (0, 0)
    };
    let Some(mut shareable) = asked.filter(|asked| config::is_sharing() && is_plain(asked)) else {
        return track::vmm::create(call, || call.forward());
    };
    shareable.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    track::vmm::create(call, || {
        if call.forward_with((place, size, &raw const shareable, flags)) != CUDA_SUCCESS {
            return call.forward();
        }
        if let Some(handle) = call.written(place) {
            handles::note_origin(handle, Origin::TypeAdded);
        }
        CUDA_SUCCESS
    })
}

fn has_added_type(handle: u64) -> bool {
    handles::origin_of(handle) == Some(Origin::TypeAdded)
}

pub fn export(call: &Call<cuMemExportToShareableHandle>) -> i32 {
    match has_added_type(call.arguments.1) {
        true => CUDA_ERROR_INVALID_VALUE,
        false => track::vmm::export(call),
    }
}

pub fn get_properties(call: &Call<cuMemGetAllocationPropertiesFromHandle>) -> i32 {
    let (code, (place, handle)) = (call.forward(), call.arguments);
    if let Some(mut properties) = call.written(place).filter(|_| has_added_type(handle)) {
        properties.requestedHandleTypes = 0;
        // SAFETY: the call is still being handled.
        unsafe { place.write(properties) };
    }
    code
}

/// Refuses to bind memory with an added type to a shareable multicast group, as the driver would without it.
fn bind(is_type_added: bool, group: u64, forward: impl FnOnce() -> i32) -> i32 {
    let is_imported = || handles::origin_of(group) == Some(Origin::Imported);
    match is_type_added && (is_imported() || Physical::is_exportable(group)) {
        true => CUDA_ERROR_INVALID_VALUE,
        false => forward(),
    }
}

pub fn bind_address(call: &Call<cuMulticastBindAddr>) -> i32 {
    let (group, _, address, size, _) = call.arguments;
    registry::mark_exposed(address..address.saturating_add(size));
    bind(vmm::has_added_type(address), group, || call.forward())
}

pub fn bind_address_on_device(call: &Call<cuMulticastBindAddr_v2>) -> i32 {
    let (group, _, _, address, ..) = call.arguments;
    let forward = || track::vmm::bind_on_device(call);
    bind(vmm::has_added_type(address), group, forward)
}

pub fn bind_handle(call: &Call<cuMulticastBindMem>) -> i32 {
    let forward = || track::vmm::bind_handles(call);
    bind(has_added_type(call.arguments.2), call.arguments.0, forward)
}

pub fn bind_handle_on_device(call: &Call<cuMulticastBindMem_v2>) -> i32 {
    let forward = || track::vmm::bind_handles(call);
    bind(has_added_type(call.arguments.3), call.arguments.0, forward)
}
