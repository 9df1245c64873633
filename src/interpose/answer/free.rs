//! Frees of device memory. A stream-ordered block of gpumem's must never reach the driver's free, which would
//! wait for the device, so such blocks are served even after the interception has lost its trust.

use super::ucx_staging;
use crate::alloc::pool;
use crate::driver::api::*;
use crate::driver::sys::{CUDA_ERROR_INVALID_VALUE, CUDA_SUCCESS};
use crate::interpose::call::Call;
use crate::interpose::track;
use crate::lifecycle::graph_needs;

#[inline(never)]
fn free_block(call: &Call<cuMemFree_v2>) -> Option<i32> {
    let forward = |address| call.forward_with((address,));
    pool::free(call.arguments.0, None, forward)
}

#[inline(always)]
fn free_block_in_order(call: &Call<cuMemFreeAsync>) -> Option<i32> {
    let (address, stream) = call.arguments;
    let forward = |address| call.forward_with((address, stream));
    pool::free(address, Some(call.resolve(stream)), forward)
}

#[inline(always)]
pub fn device(call: &Call<cuMemFree_v2>) -> i32 {
    if pool::is_in_use()
        && let Some(code) = free_block(call)
    {
        return code;
    }
    match track::free::device(call) {
        CUDA_SUCCESS => {
            graph_needs::note_free(call.arguments.0);
            CUDA_SUCCESS
        }
        CUDA_ERROR_INVALID_VALUE if ucx_staging::free(call.arguments.0) => CUDA_SUCCESS,
        code => code,
    }
}

pub fn in_stream_order(call: &Call<cuMemFreeAsync>) -> i32 {
    if pool::is_in_use()
        && let Some(code) = free_block_in_order(call)
    {
        return code;
    }
    track::free::in_stream_order(call)
}

pub fn device_untrusted(call: &Call<cuMemFree_v2>) -> i32 {
    free_block(call).unwrap_or_else(|| call.forward())
}

pub fn in_stream_order_untrusted(call: &Call<cuMemFreeAsync>) -> i32 {
    free_block_in_order(call).unwrap_or_else(|| call.forward())
}
