//! Device, pitched and managed memory from the cache, and free memory that includes the caches.

use super::ucx_staging;
use crate::alloc::malloc::{self, device, managed};
use crate::alloc::pool::pools;
use crate::base::config::Kinds;
use crate::base::trace::{self, Source};
use crate::driver::Context;
use crate::driver::api::*;
use crate::driver::loader::output;
use crate::driver::sys::CUDA_SUCCESS;
use crate::interpose::call::Call;
use crate::interpose::track;
use crate::lifecycle::owner;
use crate::registry;

#[inline(always)]
pub fn allocate(call: &Call<cuMemAlloc_v2>) -> i32 {
    #[inline(never)]
    fn from_cache(call: &Call<cuMemAlloc_v2>) -> Option<i32> {
        let (place, size) = call.arguments;
        call.answer(place, || {
            device::allocate(size, |size| call.create(place, (place, size)))
        })
    }
    let (place, size) = call.arguments;
    if let Some(code) = call.answer(place, || ucx_staging::allocate(size)) {
        return code;
    }
    if malloc::is_on(Kinds::DEVICE)
        && let Some(code) = from_cache(call)
    {
        return code;
    }
    track::memory::allocate(call)
}

pub fn allocate_pitched(call: &Call<cuMemAllocPitch_v2>) -> i32 {
    trace::with_source(Source::Pitched, || serve_pitched(call))
}

fn serve_pitched(call: &Call<cuMemAllocPitch_v2>) -> i32 {
    let (place, pitch_place, width, height, element) = call.arguments;
    if !malloc::is_on(Kinds::PITCHED) || pitch_place.is_null() || !matches!(element, 4 | 8 | 16) {
        return track::memory::allocate_pitched(call);
    }
    let from_cache = || {
        let pitch = device::pitch_for(width)?;
        let create = |size| output(|base| cuMemAlloc_v2(base, size)).ok();
        let base = device::allocate(pitch.checked_mul(height)?, create)?;
        // SAFETY: the call is still being handled.
        unsafe { pitch_place.write(pitch) };
        Some(base)
    };
    call.answer(place, from_cache).unwrap_or_else(|| {
        let code = track::memory::allocate_pitched(call);
        if let Some(pitch @ 1..) = call.written(pitch_place) {
            device::note_pitch(width, pitch);
        }
        code
    })
}

pub fn allocate_managed(call: &Call<cuMemAllocManaged>) -> i32 {
    let (place, size, flags) = call.arguments;
    let from_cache =
        || managed::allocate(size, flags, |size| call.create(place, (place, size, flags)));
    if malloc::is_on(Kinds::MANAGED)
        && let Some(code) = call.answer(place, from_cache)
    {
        return code;
    }
    track::memory::allocate_managed(call)
}

/// Advice stays with managed memory, so a block that has had any is not reused.
pub fn advise<Location: Copy>(call: &Call<(usize, usize, i32, Location)>) -> i32 {
    let (address, size, ..) = call.arguments;
    registry::mark_exposed(address..address.saturating_add(size));
    call.forward()
}

/// As [`advise`]. The driver wants the size of the whole allocation, and a block may be larger than the
/// program knows, so it gets the size 0, which means the same.
pub fn attach(call: &Call<cuStreamAttachMemAsync>) -> i32 {
    let (stream, address, size, flags) = call.arguments;
    registry::mark_exposed(address..address.saturating_add(1));
    let is_whole = managed::is_block(&(address..address.saturating_add(size)));
    call.forward_with((stream, address, if is_whole { 0 } else { size }, flags))
}

/// Gives the free memory that stock would have: with the cached bytes, and without those that pools would keep.
pub fn get_info(call: &Call<cuMemGetInfo_v2>) -> i32 {
    let Ok(device) = Context::current_device() else {
        return call.forward();
    };
    // This may release blocks, so it comes before the driver's answer.
    let owed = pools::owed_to_thresholds(device);
    let (free, total) = call.arguments;
    let mut cached = owner::cached_bytes(device);
    // A block that a background thread has released meanwhile would be counted twice, or not at all.
    let code = loop {
        let code = call.forward();
        let cached_now = owner::cached_bytes(device);
        if cached_now >= cached {
            break code;
        }
        cached = cached_now;
    };
    if code == CUDA_SUCCESS {
        // SAFETY: the driver has just written both sizes there.
        unsafe {
            let available = free.read().unwrap_or(0) + cached;
            let available = available.checked_sub(owed).unwrap_or_else(|| {
                pools::give_up_thresholds(device);
                available
            });
            free.write(available.min(total.read().unwrap_or(usize::MAX)));
        }
    }
    code
}
