//! Makes VMM memory shareable that was asked for with no handle type.

use crate::base::config;
use crate::driver::api::cuMemCreate;
use crate::driver::sys::*;
use crate::interpose::call::Call;
use crate::interpose::track;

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
        return track::vmm::create(call);
    };
    shareable.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    track::vmm::create_by(call, || {
        match call.forward_with((place, size, &raw const shareable, flags)) {
            CUDA_SUCCESS => CUDA_SUCCESS,
            _ => call.forward(),
        }
    })
}
