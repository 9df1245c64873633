//! The calls on contexts that stream-ordered blocks would otherwise change. The driver's pool memory has no
//! context, so it outlives a reset and needs no peer access between contexts. gpumem's blocks have one.

use crate::alloc::pool::{self, peers, reset};
use crate::driver::api::*;
use crate::driver::sys::*;
use crate::interpose::call::{Arguments, Call, code_of, result_of};
use crate::interpose::track::context;
use crate::ipc::import::lost;

pub fn enable_peer_access(call: &Call<cuCtxEnablePeerAccess>) -> i32 {
    let (owner, flags) = call.arguments;
    match flags == 0 && peers::switch_for_program(owner, true) == Some(false) {
        true => CUDA_SUCCESS,
        false => context::enable_peer_access(call),
    }
}

pub fn disable_peer_access(call: &Call<cuCtxDisablePeerAccess>) -> i32 {
    match peers::switch_for_program(call.arguments.0, false) {
        Some(true) => CUDA_SUCCESS,
        Some(false) => CUDA_ERROR_PEER_ACCESS_NOT_ENABLED,
        None => call.forward(),
    }
}

pub fn release_primary(call: &Call<cuDevicePrimaryCtxRelease>) -> i32 {
    if reset::before_release(call.arguments.0) {
        context::release_primary(call);
    }
    keeping_lost_addresses(context::release_primary(call))
}

pub fn destroy(call: &Call<cuCtxDestroy_v2>) -> i32 {
    keeping_lost_addresses(context::destroy(call))
}

/// Gives back the `code` of a call that may have ended a context. The pool has reserved its own addresses by now.
fn keeping_lost_addresses(code: i32) -> i32 {
    lost::reserve();
    code
}

pub fn reset_primary(call: &Call<cuDevicePrimaryCtxReset>) -> i32 {
    let reset = || result_of(context::reset_primary(call));
    keeping_lost_addresses(code_of(reset::reset(call.arguments.0, reset)))
}

/// Runs `handler` without trust only for a pool in use, whose blocks need every context's beginning and end.
fn if_in_use<A: Arguments>(call: &Call<A>, handler: fn(&Call<A>) -> i32) -> i32 {
    match pool::is_in_use() {
        true => handler(call),
        false => call.forward(),
    }
}

pub fn create_untrusted(call: &Call<cuCtxCreate_v2>) -> i32 {
    if_in_use(call, context::create)
}

pub fn create_with_affinity_untrusted(call: &Call<cuCtxCreate_v3>) -> i32 {
    if_in_use(call, context::create_with_affinity)
}

pub fn create_with_parameters_untrusted(call: &Call<cuCtxCreate_v4>) -> i32 {
    if_in_use(call, context::create_with_parameters)
}

pub fn retain_untrusted(call: &Call<cuDevicePrimaryCtxRetain>) -> i32 {
    if_in_use(call, context::retain_primary)
}

pub fn release_untrusted(call: &Call<cuDevicePrimaryCtxRelease>) -> i32 {
    if_in_use(call, release_primary)
}

pub fn reset_untrusted(call: &Call<cuDevicePrimaryCtxReset>) -> i32 {
    if_in_use(call, reset_primary)
}
