//! The beginning and end of contexts.

use crate::base::error::retry_once;
use crate::base::trace;
use crate::driver::api::*;
use crate::driver::sys::CUDA_SUCCESS;
use crate::driver::{Context, Device};
use crate::interpose::call::{Arguments, Call, code_of, making_room};
use crate::lifecycle::context::{destroy_context, may_destroy_contexts};
use crate::lifecycle::pressure::Request;
use crate::lifecycle::readings;
use crate::order::{barrier, contexts, launches};
use crate::patch::{self, Trust};

/// The new context is also made current, whichever version of the call creates it.
pub fn create(call: &Call<impl Arguments>, device: Device) -> i32 {
    let code = making_room(Request::of(0, device), || call.forward_waiting());
    if code == CUDA_SUCCESS {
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

/// A launch shows an older context, and may need memory for a module or a stack. `handle` names the
/// kernel or the graph.
#[inline(always)]
pub fn launch_of(call: &Call<impl Arguments>, handle: usize) -> i32 {
    contexts::notice_current();
    trace::count_launch();
    let launch = || making_room(Request::default(), || launches::admit(|| call.forward()));
    readings::after(0, || match readings::is_first_launch(handle) {
        true => readings::measure(handle, launch),
        false => launch(),
    })
}

/// Handles the oldest forms of launch, whose kernels are loaded already.
pub fn launch(call: &Call<impl Arguments>) -> i32 {
    launch_of(call, 0)
}

pub fn launch_kernel(call: &Call<cuLaunchKernel>) -> i32 {
    launch_of(call, call.arguments.0)
}

pub fn launch_cooperative(call: &Call<cuLaunchCooperativeKernel>) -> i32 {
    launch_of(call, call.arguments.0)
}

pub fn launch_configured(call: &Call<cuLaunchKernelEx>) -> i32 {
    launch_of(call, call.arguments.1)
}

/// Handles work other than a kernel or a graph that can wait for the host or a peer.
pub fn queue_wait(call: &Call<impl Arguments>) -> i32 {
    contexts::notice_current();
    launches::admit(|| call.forward())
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

/// A green context retains the primary one unseen. The primary's fence covers its work.
pub fn create_green(call: &Call<cuGreenCtxCreate>) -> i32 {
    let (place, _, device, _) = call.arguments;
    call.allocating(
        Request::of(0, device),
        place,
        |_| match Context::active_primary(device) {
            Ok(Some(primary)) => add(primary, device, true),
            _ => lose_track_of("a green context"),
        },
    )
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

/// Only afterwards is it known whether that was the last reference.
pub fn release_primary(call: &Call<cuDevicePrimaryCtxRelease>) -> i32 {
    code_of(may_destroy_contexts(|| {
        call.try_forward()?;
        let ended = contexts::find_primary(call.arguments.0).filter(is_ended_primary);
        Ok(ended.iter().map(|known| known.context).collect())
    }))
}
