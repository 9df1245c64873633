//! `cuMemAlloc` from the cache, and free memory that includes the caches.

use crate::alloc::malloc;
use crate::driver::Context;
use crate::driver::api::{cuMemAlloc_v2, cuMemGetInfo_v2};
use crate::driver::sys::CUDA_SUCCESS;
use crate::interpose::call::Call;
use crate::interpose::track;
use crate::lifecycle::pressure;

#[inline(always)]
pub fn allocate(call: &Call<cuMemAlloc_v2>) -> i32 {
    match malloc::is_on().then(|| allocate_from_cache(call)).flatten() {
        Some(base) => {
            // SAFETY: the call is still being handled.
            unsafe { call.arguments.0.write(base) };
            CUDA_SUCCESS
        }
        None => track::memory::allocate(call),
    }
}

#[inline(never)]
fn allocate_from_cache(call: &Call<cuMemAlloc_v2>) -> Option<usize> {
    let (place, requested) = call.arguments;
    let create = |size| match call.forward_with((place, size)) {
        // SAFETY: the driver has just written the address there.
        CUDA_SUCCESS => unsafe { place.read() },
        _ => None,
    };
    (!place.is_null()).then(|| malloc::allocate(requested, create))?
}

/// What the caches hold can be allocated, so it counts as free.
pub fn get_info(call: &Call<cuMemGetInfo_v2>) -> i32 {
    let (code, (free, total)) = (call.forward(), call.arguments);
    if code == CUDA_SUCCESS
        && let Ok(device) = Context::current_device()
    {
        // SAFETY: the driver has just written both sizes there.
        unsafe {
            let available = free.read().unwrap_or(0) + pressure::cached_bytes(device);
            free.write(available.min(total.read().unwrap_or(usize::MAX)));
        }
    }
    code
}
