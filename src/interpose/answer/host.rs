//! Pinned host memory from the cache. A block on huge pages is registered memory to the driver, so
//! the calls that tell the two kinds apart get the answers for an allocation.

use crate::alloc::malloc::{self, pinned};
use crate::base::config::Kinds;
use crate::base::error::Error;
use crate::base::trace::{self, Source};
use crate::driver::api::*;
use crate::driver::sys::*;
use crate::interpose::call::{Arguments, Call};
use crate::interpose::track;
use crate::order::frees;
use crate::patch::{self, Trust};
use crate::registry::State;

#[inline(always)]
fn from_cache<A: Arguments>(
    call: &Call<A>,
    (place, size, flags): cuMemHostAlloc,
    with_size: impl FnOnce(usize) -> A,
) -> Option<i32> {
    if !malloc::is_on(Kinds::PINNED) {
        return None;
    }
    call.answer(place, || {
        pinned::allocate(size, flags, |size| call.create(place, with_size(size)))
    })
}

pub fn allocate(call: &Call<cuMemAllocHost_v2>) -> i32 {
    let (place, size) = call.arguments;
    from_cache(call, (place, size, 0), |size| (place, size))
        .unwrap_or_else(|| track::memory::allocate_host(call))
}

pub fn allocate_with_flags(call: &Call<cuMemHostAlloc>) -> i32 {
    let (place, _, flags) = call.arguments;
    from_cache(call, call.arguments, |size| (place, size, flags))
        .unwrap_or_else(|| track::memory::allocate_host_with_flags(call))
}

pub fn free(call: &Call<cuMemFreeHost>) -> i32 {
    let Some(claim) = &mut pinned::claim(call.arguments.0) else {
        return match patch::trusts(Trust::MEMORY) {
            true => track::free::host(call),
            false => call.forward(),
        };
    };
    let forward =
        || frees::admit(|| call.try_forward()).map_err(|code| Error::Driver { call: "", code });
    match pinned::free(claim, forward) {
        Ok(()) => CUDA_SUCCESS,
        Err(error) => error.driver_code().unwrap_or(CUDA_ERROR_UNKNOWN),
    }
}

pub fn register(call: &Call<cuMemHostRegister_v2>) -> i32 {
    match trace::with_source(Source::Registered, || track::memory::register_host(call)) {
        CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
            if pinned::block_around(call.arguments.0).is_some() =>
        {
            CUDA_ERROR_INVALID_VALUE
        }
        code => code,
    }
}

/// A block is an allocation to the program, and cannot be unregistered. So the driver is given an address for
/// which it returns stock's error and has stock's effect on a capture.
pub fn unregister(call: &Call<cuMemHostUnregister>) -> i32 {
    static NOT_REGISTERED: u8 = 0;
    let (address,) = call.arguments;
    match pinned::block_around(address).map(|block| block.entry.state) {
        Some(State::Cached) => call.forward_with(((&raw const NOT_REGISTERED).addr(),)),
        Some(_) => call.forward_with((address | 1,)),
        None => trace::with_source(Source::Registered, || track::free::host(call)),
    }
}
