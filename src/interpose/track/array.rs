//! CUDA arrays, which only a trace and the summary follow. An array's handle stands for its address.

use crate::base::trace;
use crate::driver::api::*;
use crate::driver::sys::*;
use crate::driver::{Context, Device};
use crate::interpose::call::{Arguments, Call, code_of, making_room, result_of};
use crate::lifecycle::pressure::Request;
use crate::lifecycle::readings;
use crate::registry::events::{self, FreeDetail, Operation, Source, Timer};

/// Gives the array's bytes without the driver's padding. A format that is not listed counts one byte a channel.
fn size_of_array(shape: &CUDA_ARRAY3D_DESCRIPTOR, levels: u32) -> usize {
    if shape.Flags & (CUDA_ARRAY3D_SPARSE | CUDA_ARRAY3D_DEFERRED_MAPPING) != 0 {
        return 0;
    }
    let channel = match shape.Format {
        CU_AD_FORMAT_UNSIGNED_INT32 | CU_AD_FORMAT_SIGNED_INT32 | CU_AD_FORMAT_FLOAT => 4,
        CU_AD_FORMAT_UNSIGNED_INT16 | CU_AD_FORMAT_SIGNED_INT16 | CU_AD_FORMAT_HALF => 2,
        CU_AD_FORMAT_UNORM_INT16X1..=CU_AD_FORMAT_UNORM_INT16X4 => 2,
        CU_AD_FORMAT_SNORM_INT16X1..=CU_AD_FORMAT_SNORM_INT16X4 => 2,
        _ => 1,
    };
    let has_layers = shape.Flags & (CUDA_ARRAY3D_LAYERED | CUDA_ARRAY3D_CUBEMAP) != 0;
    let mut extent = [shape.Width, shape.Height, shape.Depth].map(|length| length.max(1));
    let shrinking = if has_layers { 2 } else { 3 };
    let mut elements = 0;
    for _ in 0..levels.max(1) {
        elements += extent.iter().product::<usize>();
        if extent[..shrinking].iter().all(|&length| length == 1) {
            break;
        }
        extent[..shrinking]
            .iter_mut()
            .for_each(|length| *length = (*length / 2).max(1));
    }
    elements * channel * shape.NumChannels as usize
}

/// Forwards the creation of an array and records it. `size` is called only after the driver has succeeded.
fn create_with(
    call: &Call<impl Arguments>,
    place: Out<usize>,
    size: impl FnOnce() -> usize,
) -> i32 {
    let timer = Timer::start_allocation();
    let code = making_room(Request::default(), || call.forward_waiting());
    if trace::wants_events()
        && let (Some(array), Ok(device)) = (call.written(place), Context::current_device())
    {
        let size = size();
        readings::note_array(array, Context::current().ok().flatten());
        timer.record(
            Operation::AllocateMiss,
            Source::Array,
            device,
            &(array..array + size),
            size,
        );
    }
    code
}

pub fn create(call: &Call<cuArrayCreate_v2>) -> i32 {
    create_with(call, call.arguments.0, || {
        // SAFETY: the driver has just read the description there.
        let flat = unsafe { call.arguments.1.read_unaligned() };
        let shape = CUDA_ARRAY3D_DESCRIPTOR {
            Width: flat.Width,
            Height: flat.Height,
            Depth: 0,
            Format: flat.Format,
            NumChannels: flat.NumChannels,
            Flags: 0,
        };
        size_of_array(&shape, 1)
    })
}

pub fn create_3d(call: &Call<cuArray3DCreate_v2>) -> i32 {
    // SAFETY: this is read only after the driver has read it.
    let shape = || unsafe { call.arguments.1.read_unaligned() };
    create_with(call, call.arguments.0, || size_of_array(&shape(), 1))
}

pub fn create_mipmapped(call: &Call<cuMipmappedArrayCreate>) -> i32 {
    let (place, shape, levels) = call.arguments;
    // SAFETY: this is read only after the driver has read it.
    let shape = || unsafe { shape.read_unaligned() };
    create_with(call, place, || size_of_array(&shape(), levels))
}

/// Records the array's free with a size of 0. A reader of the trace takes the size from the allocation.
pub fn destroy(call: &Call<cuArrayDestroy>) -> i32 {
    let (array,) = call.arguments;
    if trace::wants_events() {
        readings::note_array(array, None);
        let device = Context::current_device().unwrap_or(Device(0));
        events::begin_free(
            Operation::Free,
            Source::Array,
            device,
            &(array..array),
            FreeDetail::Ordinary,
        );
    }
    code_of(events::time_frees(|| result_of(call.forward_waiting())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_level_halves_all_but_the_layers() {
        let size = |flags, levels| {
            let shape = CUDA_ARRAY3D_DESCRIPTOR {
                Width: 4,
                Height: 2,
                Depth: 6,
                Format: CU_AD_FORMAT_HALF,
                NumChannels: 2,
                Flags: flags,
            };
            size_of_array(&shape, levels) / 4
        };
        assert_eq!(size(0, 1), 48);
        assert_eq!(size(0, u32::MAX), 48 + 6 + 1);
        assert_eq!(size(CUDA_ARRAY3D_LAYERED, 3), 48 + 12 + 6);
        assert_eq!(size(CUDA_ARRAY3D_SPARSE, 1), 0);
    }
}
