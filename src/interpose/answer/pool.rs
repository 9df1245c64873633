//! Stream-ordered allocation from gpumem's own chunks, and the calls that must agree with it.
//! What is not the pool's goes on to the handlers that follow the program.

use crate::alloc::pool::pools::{self, Wait};
use crate::alloc::pool::{self, Served, peers, reset};
use crate::caller::{self, Family};
use crate::driver::api::*;
use crate::driver::sys::*;
use crate::driver::{Context, Pool, StreamRef};
use crate::interpose::call::{Arguments, Call, code_of, result_of};
use crate::interpose::track::{capture, context, foreign, free as tracked, memory};

#[inline(always)]
fn serve(place: Out<usize>, size: usize, from: Option<Pool>, stream: StreamRef) -> Option<i32> {
    (pools::is_on() && !place.is_null()).then_some(())?;
    Some(match pool::allocate(size, from, stream)? {
        Served::At(address) => {
            // SAFETY: the call is still being handled.
            unsafe { place.write(address) };
            CUDA_SUCCESS
        }
        Served::OverLimit => CUDA_ERROR_OUT_OF_MEMORY,
    })
}

pub fn allocate(call: &Call<cuMemAllocAsync>) -> i32 {
    let (place, size, stream) = call.arguments;
    serve(place, size, None, call.resolve(stream))
        .unwrap_or_else(|| memory::allocate_in_stream_order(call))
}

pub fn allocate_from(call: &Call<cuMemAllocFromPoolAsync>) -> i32 {
    let (place, size, from, stream) = call.arguments;
    serve(place, size, Some(from), call.resolve(stream))
        .unwrap_or_else(|| memory::allocate_from_pool(call))
}

#[inline(always)]
fn free_block(call: &Call<cuMemFree_v2>) -> Option<i32> {
    #[inline(never)]
    fn free(call: &Call<cuMemFree_v2>) -> Option<i32> {
        let (address,) = call.arguments;
        pool::free(address, None, || call.forward_with((address | 1,)))
    }
    pool::is_in_use().then(|| free(call))?
}

#[inline(always)]
pub fn free(call: &Call<cuMemFree_v2>) -> i32 {
    match free_block(call) {
        Some(code) => code,
        None => tracked::device(call),
    }
}

pub fn free_untrusted(call: &Call<cuMemFree_v2>) -> i32 {
    free_block(call).unwrap_or_else(|| call.forward())
}

#[inline(always)]
fn free_block_in_order(call: &Call<cuMemFreeAsync>) -> Option<i32> {
    let (address, stream) = call.arguments;
    let refusal = || call.forward_with((address | 1, stream));
    pool::is_in_use().then(|| pool::free(address, Some(call.resolve(stream)), refusal))?
}

pub fn free_in_order(call: &Call<cuMemFreeAsync>) -> i32 {
    free_block_in_order(call).unwrap_or_else(|| tracked::in_stream_order(call))
}

pub fn free_in_order_untrusted(call: &Call<cuMemFreeAsync>) -> i32 {
    free_block_in_order(call).unwrap_or_else(|| call.forward())
}

/// UCX's hook asks for the range of each buffer that is freed, and takes all of it for host memory
/// from then on. So it is told of the block, and everybody else of the chunk.
pub fn address_range(call: &Call<cuMemGetAddressRange_v2>) -> i32 {
    let (base, size, address) = call.arguments;
    let block = pool::is_in_use()
        .then(|| pool::block_size(address))
        .flatten();
    let Some(block) = block.filter(|_| caller::family() == Some(Family::UcxHooks)) else {
        return call.forward();
    };
    // SAFETY: the call is still being handled.
    unsafe {
        base.write(address);
        size.write(block);
    }
    CUDA_SUCCESS
}

pub fn create(call: &Call<cuMemPoolCreate>) -> i32 {
    let (place, properties) = call.arguments;
    // SAFETY: the driver has just read the properties there.
    let properties = || unsafe { properties.read_unaligned() };
    call.creating(place, |handle| pools::created(handle, &properties()))
}

/// The driver refuses to destroy a default pool, and may give any other's handle out again at once.
pub fn destroy(call: &Call<cuMemPoolDestroy>) -> i32 {
    let id = pools::id_of(call.arguments.0);
    let code = foreign::may_go(call);
    if let Some(id) = id.filter(|_| code == CUDA_SUCCESS) {
        pools::destroyed(id);
    }
    code
}

pub fn trim(call: &Call<cuMemPoolTrimTo>) -> i32 {
    let (handle, keep) = call.arguments;
    code_of(call.try_forward().map(|()| pools::trim(handle, keep)))
}

pub fn set_attribute(call: &Call<cuMemPoolSetAttribute>) -> i32 {
    let (handle, attribute, _) = call.arguments;
    code_of(
        call.try_forward()
            .map(|()| pools::attribute_set(handle, attribute)),
    )
}

pub fn get_attribute(call: &Call<cuMemPoolGetAttribute>) -> i32 {
    let (code, (handle, attribute, value)) = (call.forward(), call.arguments);
    if code == CUDA_SUCCESS
        && let Some(ours) = pools::counter(handle, attribute)
    {
        // SAFETY: the driver has just written a counter there.
        unsafe { value.write(value.read().unwrap_or(0) + ours as u64) };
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

pub fn enable_peer_access(call: &Call<cuCtxEnablePeerAccess>) -> i32 {
    let (owner, flags) = call.arguments;
    match (flags == 0).then(|| peers::switch_for_program(owner, true)) {
        Some(Some(false)) => CUDA_SUCCESS,
        _ => context::enable_peer_access(call),
    }
}

pub fn disable_peer_access(call: &Call<cuCtxDisablePeerAccess>) -> i32 {
    match peers::switch_for_program(call.arguments.0, false) {
        Some(true) => CUDA_SUCCESS,
        Some(false) => CUDA_ERROR_PEER_ACCESS_NOT_ENABLED,
        None => call.forward(),
    }
}

fn with_new_context(code: i32) -> i32 {
    if code == CUDA_SUCCESS
        && let Err(error) = peers::link()
    {
        log::warn!("a new context cannot reach a peer's stream-ordered memory: {error}");
    }
    code
}

pub fn create_context(call: &Call<impl Arguments>) -> i32 {
    with_new_context(context::create(call))
}

pub fn retain_primary(call: &Call<cuDevicePrimaryCtxRetain>) -> i32 {
    with_new_context(context::retain_primary(call))
}

pub fn release_primary(call: &Call<cuDevicePrimaryCtxRelease>) -> i32 {
    if reset::before_release(call.arguments.0) {
        context::release_primary(call);
    }
    context::release_primary(call)
}

pub fn reset_primary(call: &Call<cuDevicePrimaryCtxReset>) -> i32 {
    let reset = || result_of(context::reset_primary(call));
    code_of(reset::reset(call.arguments.0, reset))
}

/// The pool's chunks and events end with the context, whatever else is no longer followed.
fn if_in_use<A: Arguments>(call: &Call<A>, handler: fn(&Call<A>) -> i32) -> i32 {
    match pool::is_in_use() {
        true => handler(call),
        false => call.forward(),
    }
}

pub fn release_untrusted(call: &Call<cuDevicePrimaryCtxRelease>) -> i32 {
    if_in_use(call, release_primary)
}

pub fn reset_untrusted(call: &Call<cuDevicePrimaryCtxReset>) -> i32 {
    if_in_use(call, reset_primary)
}

pub fn destroy_stream(call: &Call<cuStreamDestroy_v2>) -> i32 {
    let (stream,) = call.arguments;
    if pool::is_in_use() && !stream.is_default() {
        pool::stream_ends(stream);
    }
    capture::end_with_stream(call)
}

pub fn synchronize_stream(call: &Call<cuStreamSynchronize>) -> i32 {
    let what = Wait::Stream(call.resolve(call.arguments.0));
    code_of(pools::synchronize(what, || call.try_forward()))
}

pub fn synchronize_event(call: &Call<cuEventSynchronize>) -> i32 {
    code_of(pools::synchronize(Wait::Event, || call.try_forward()))
}

pub fn synchronize_current(call: &Call<cuCtxSynchronize>) -> i32 {
    let wait = || result_of(capture::synchronize_current(call));
    code_of(pools::synchronize(Wait::Context(None), wait))
}

pub fn synchronize_context(call: &Call<cuCtxSynchronize_v2>) -> i32 {
    let what = Wait::Context(Context::from_handle(call.arguments.0.0));
    code_of(pools::synchronize(what, || {
        result_of(capture::synchronize(call))
    }))
}
