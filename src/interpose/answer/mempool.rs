//! The `cuMemPool` calls. The driver's pool stays real, and these handlers apply the program's settings to
//! gpumem's blocks too, and add those blocks to the pool's counters.

use crate::alloc::pool::pools;
use crate::driver::api::*;
use crate::driver::sys::*;
use crate::interpose::call::{Call, code_of};
use crate::interpose::track::foreign;
use crate::lifecycle::readings;

pub fn create(call: &Call<cuMemPoolCreate>) -> i32 {
    let (place, properties) = call.arguments;
    // SAFETY: the driver has just read the properties there.
    let properties = || unsafe { properties.read_unaligned() };
    call.creating(place, |handle| pools::created(handle, &properties()))
}

pub fn destroy(call: &Call<cuMemPoolDestroy>) -> i32 {
    let (handle, mut code) = (call.arguments.0, CUDA_SUCCESS);
    readings::forget_pool(handle);
    pools::destroy(handle, || {
        code = foreign::may_go(call);
        code == CUDA_SUCCESS
    });
    code
}

pub fn trim(call: &Call<cuMemPoolTrimTo>) -> i32 {
    let (handle, keep) = call.arguments;
    call.forward_then(|| pools::trim(handle, keep))
}

pub fn set_attribute(call: &Call<cuMemPoolSetAttribute>) -> i32 {
    let (handle, attribute, _) = call.arguments;
    call.forward_then(|| pools::attribute_set(handle, attribute))
}

pub fn get_attribute(call: &Call<cuMemPoolGetAttribute>) -> i32 {
    let (code, (handle, attribute, value)) = (call.forward(), call.arguments);
    // SAFETY: the pool asks only for a counter, which the driver has just written there.
    let drivers = || unsafe { value.read() }.unwrap_or(0) as usize;
    if code == CUDA_SUCCESS
        && let Some(total) = pools::counter(handle, attribute, drivers)
    {
        // SAFETY: the attribute is a counter, which the driver has just written there.
        unsafe { value.write(total as u64) };
    }
    code
}

pub fn set_access(call: &Call<cuMemPoolSetAccess>) -> i32 {
    let follow = |()| {
        pools::read_access(call.arguments.0).map_err(|error| {
            log::error!("cuMemPoolSetAccess: a peer cannot be given access: {error}");
            error.driver_code().unwrap_or(CUDA_ERROR_UNKNOWN)
        })
    };
    code_of(call.try_forward().and_then(follow))
}
