//! The beginning and end of contexts, and of the memory that goes with them.

use super::call::{Call, making_room};
use crate::alloc::{self, blocks, malloc};
use crate::driver::sys::CUDA_SUCCESS;
use crate::driver::{Context, Device, pointer};
use crate::frees;
use crate::intercept::{captures, contexts, fence, launches, patch};
use crate::ipc::imports;
use crate::registry::{self, Buffer, Claim, Kind, State};

/// `cuCtxCreate(context*, ..)`, which also makes it current.
pub fn create(call: &Call) -> i32 {
    call.creating(|context| match Context::current_device() {
        Ok(device) => _ = contexts::add(Context(context), device, false),
        Err(error) => patch::give_up(
            log::Level::Warn,
            &format!("a new context cannot be followed: {error}"),
        ),
    })
}

/// `cuDevicePrimaryCtxRetain(context*, device)`
pub fn retain_primary(call: &Call) -> i32 {
    call.creating(|context| {
        contexts::add(Context(context), Device(call.arguments[1] as i32), true);
    })
}

/// `cuCtxSetCurrent(context)` and `cuCtxPushCurrent(context)`
pub fn make_current(call: &Call) -> i32 {
    let code = call.forward();
    contexts::notice_current();
    code
}

/// A launch shows an older context, and may need memory for a module or a stack.
pub fn launch(call: &Call) -> i32 {
    contexts::notice_current();
    making_room(|| launches::admit(|| call.forward()))
}

/// `cuCtxEnablePeerAccess(owner, ..)`
pub fn enable_peer_access(call: &Call) -> i32 {
    let code = call.forward_making_room();
    if code == CUDA_SUCCESS
        && let Ok(Some(accessor)) = Context::current()
    {
        malloc::note_peer_access(accessor, Context(call.arguments[0]));
    }
    code
}

/// `cuCtxDestroy(context)`
pub fn destroy(call: &Call) -> i32 {
    let context = Context(call.arguments[0]);
    // The driver refuses to destroy a primary context this way.
    match contexts::find(context) {
        Some(known) if known.is_primary => call.forward(),
        _ => end(call, context),
    }
}

/// `cuGreenCtxCreate(green*, resources, device, ..)`, which retains the primary context unseen.
/// The primary's fence covers the green context's work.
pub fn create_green(call: &Call) -> i32 {
    let device = Device(call.arguments[2] as i32);
    call.creating(|_| match Context::active_primary(device) {
        Ok(Some(primary)) => _ = contexts::add(primary, device, true),
        _ => patch::give_up(log::Level::Warn, "a green context cannot be followed"),
    })
}

/// `cuGreenCtxDestroy(green)`, which may take the last reference to a primary context with it.
pub fn destroy_green(call: &Call) -> i32 {
    let green = Context::of_green(call.arguments[0])
        .ok()
        .and_then(contexts::find);
    end_with(call, || {
        let mut ended: Vec<Context> = green.iter().map(|known| known.context).collect();
        contexts::collect(is_ended_primary, &mut ended);
        ended
    })
}

fn is_ended_primary(known: &contexts::Known) -> bool {
    known.is_primary && !is_primary_active(known.device)
}

/// A wrong "no" would fire hooks for live memory, so a passing fault gets a second try.
fn is_primary_active(device: Device) -> bool {
    Context::is_primary_active(device).or_else(|_| Context::is_primary_active(device)) == Ok(true)
}

fn primary_of(call: &Call) -> Option<contexts::Known> {
    let device = Device(call.arguments[0] as i32);
    contexts::first(|known| known.device == device && known.is_primary)
}

/// `cuDevicePrimaryCtxReset(device)`
pub fn reset_primary(call: &Call) -> i32 {
    primary_of(call).map_or_else(|| call.forward(), |known| end(call, known.context))
}

/// `cuDevicePrimaryCtxRelease(device)`. Only afterwards is it known whether that was the last
/// reference, so here the hooks fire after the memory has gone.
pub fn release_primary(call: &Call) -> i32 {
    end_with(call, || {
        primary_of(call)
            .filter(is_ended_primary)
            .map(|known| known.context)
            .into_iter()
            .collect()
    })
}

/// Claims and announces the memory that the program still has in `context`.
fn announce_all(context: Context) -> Vec<Claim> {
    let is_doomed =
        |buffer: &Buffer| buffer.context == Some(context) && buffer.entry.state == State::Live;
    let claim = |buffer: Buffer| {
        let claim = frees::claim(buffer.entry.range.start, |_| true)?;
        frees::announce_owned(&claim.buffer);
        frees::trace_free(&claim.buffer);
        Some(claim)
    };
    registry::select(is_doomed)
        .into_iter()
        .filter_map(claim)
        .collect()
}

fn end(call: &Call, context: Context) -> i32 {
    let claims = announce_all(context);
    let code = end_with(call, || vec![context]);
    claims
        .into_iter()
        .for_each(|claim| claim.settle(code == CUDA_SUCCESS));
    code
}

/// Forwards a call that may destroy contexts, with our threads kept out of them. `ended` lists those
/// that it did destroy.
fn end_with(call: &Call, ended: impl FnOnce() -> Vec<Context>) -> i32 {
    let excluded = contexts::exclude_pins();
    let code = call.forward();
    let ended = if code == CUDA_SUCCESS {
        ended()
    } else {
        Vec::new()
    };
    if ended.is_empty() {
        return code;
    }
    let known = ended.iter().filter_map(|&context| contexts::find(context));
    let devices: Vec<Device> = known.map(|known| known.device).collect();
    for &context in &ended {
        contexts::remove(context);
        captures::context_ended(context);
        fence::context_ended(context);
        blocks::context_ended(context);
        malloc::context_ended(context);
        imports::context_ended(context);
    }
    let is_in_ended = |buffer: &Buffer| {
        buffer
            .context
            .is_some_and(|context| ended.contains(&context))
    };
    let mut unannounced =
        registry::select(|buffer| is_in_ended(buffer) && buffer.entry.state == State::Live);
    // A pool's memory has no context, and may or may not survive a reset.
    registry::forget_where(|buffer| {
        is_in_ended(buffer) || matches!(buffer.entry.kind, Kind::Pooled | Kind::Foreign)
    });
    // What was allocated under a green context belongs to the primary one, and may still be there.
    unannounced
        .retain(|buffer| !matches!(pointer::buffer_id(buffer.entry.range.start), Ok(Some(_))));
    drop(excluded);

    for buffer in &unannounced {
        frees::announce_owned(buffer);
        frees::trace_free(buffer);
    }
    if let Err(error) = frees::notice_missed(&(0..usize::MAX)) {
        patch::give_up(
            log::Level::Warn,
            &format!("a context's end could not be followed: {error}"),
        );
    }
    alloc::flush(|device| devices.contains(&device));
    code
}
