//! The beginning and end of contexts.

use crate::base::error::retry_once;
use crate::base::trace;
use crate::driver::api::*;
use crate::driver::sys::CUDA_SUCCESS;
use crate::driver::{Context, Device};
use crate::interpose::call::{Arguments, Call, code_of, making_room};
use crate::lifecycle::context::{destroy_context, may_destroy_contexts};
use crate::lifecycle::pressure::Request;
use crate::lifecycle::{owner, readings};
use crate::order::{barrier, contexts};
use crate::patch::{self, Trust};

pub fn create(call: &Call<cuCtxCreate_v2>) -> i32 {
    create_on(call, call.arguments.2)
}

pub fn create_with_affinity(call: &Call<cuCtxCreate_v3>) -> i32 {
    create_on(call, call.arguments.4)
}

pub fn create_with_parameters(call: &Call<cuCtxCreate_v4>) -> i32 {
    create_on(call, call.arguments.3)
}

fn create_on(call: &Call<impl Arguments>, device: Device) -> i32 {
    let code = making_room(Request::of(0, device), || call.forward_waiting());
    if code == CUDA_SUCCESS {
        // Every version of the call makes the new context current.
        match (Context::current(), Context::current_device()) {
            (Ok(Some(context)), Ok(device)) => add(context, device, false),
            _ => lose_track_of("a new context"),
        }
    }
    code
}

fn add(context: Context, device: Device, is_primary: bool) {
    let is_new = trace::is_on() && contexts::find(context).is_none();
    if contexts::add(context, device, is_primary) {
        barrier::wait_before_sharing();
    }
    if is_new {
        readings::note_new_context(device);
    }
    owner::stores().for_each(|store| store.context_began());
}

fn lose_track_of(what: &str) {
    let why = format!("{what} cannot be followed");
    patch::distrust(Trust::ALL, log::Level::Warn, &why);
}

pub fn retain_primary(call: &Call<cuDevicePrimaryCtxRetain>) -> i32 {
    let (place, device) = call.arguments;
    call.allocating(Request::of(0, device), place, |context| {
        add(context, device, true)
    })
}

pub fn make_current(call: &Call<cuCtxSetCurrent>) -> i32 {
    let code = call.forward();
    contexts::notice_current();
    code
}

pub fn enable_peer_access(call: &Call<cuCtxEnablePeerAccess>) -> i32 {
    let (code, (owner, _)) = (call.forward_making_room(), call.arguments);
    if code == CUDA_SUCCESS
        && let Ok(Some(accessor)) = Context::current()
    {
        contexts::note_peer_access(accessor, owner);
    }
    code
}

pub fn destroy(call: &Call<cuCtxDestroy_v2>) -> i32 {
    let (context,) = call.arguments;
    // The driver refuses to destroy a primary context this way.
    match contexts::find(context) {
        Some(known) if known.is_primary => call.forward(),
        _ => code_of(destroy_context(context, || call.try_forward())),
    }
}

/// A green context retains the primary one without a call of its own, and the primary's fence covers its work.
pub fn create_green(call: &Call<cuGreenCtxCreate>) -> i32 {
    let (place, _, device, _) = call.arguments;
    let add_primary = |_| match Context::active_primary(device) {
        Ok(Some(primary)) => add(primary, device, true),
        _ => lose_track_of("a green context"),
    };
    call.allocating(Request::of(0, device), place, add_primary)
}

/// A green context may take the last reference to a primary context with it.
pub fn destroy_green(call: &Call<cuGreenCtxDestroy>) -> i32 {
    let (green,) = call.arguments;
    let green = Context::of_green(green).ok().and_then(contexts::find);
    code_of(may_destroy_contexts(|| {
        call.try_forward()?;
        let mut ended: Vec<Context> = green.iter().map(|known| known.context).collect();
        ended.extend(contexts::list(is_ended_primary));
        Ok(ended)
    }))
}

fn is_ended_primary(known: &contexts::Known) -> bool {
    // A wrong "no" would run the free hooks for live memory, so a passing fault gets a second try.
    known.is_primary && retry_once(|| Context::is_primary_active(known.device)) != Ok(true)
}

pub fn reset_primary(call: &Call<cuDevicePrimaryCtxReset>) -> i32 {
    match contexts::find_primary(call.arguments.0) {
        Some(known) => code_of(destroy_context(known.context, || call.try_forward())),
        None => call.forward(),
    }
}

/// Only after the call can gpumem tell whether it released the last reference, and so ended the context.
pub fn release_primary(call: &Call<cuDevicePrimaryCtxRelease>) -> i32 {
    code_of(may_destroy_contexts(|| {
        call.try_forward()?;
        let ended = contexts::find_primary(call.arguments.0).filter(is_ended_primary);
        Ok(ended.iter().map(|known| known.context).collect())
    }))
}
