//! The beginning and end of contexts, and of the memory that goes with them.

use super::call::Call;
use crate::alloc::{self, blocks, malloc};
use crate::driver::sys::CUDA_SUCCESS;
use crate::driver::{Context, Device};
use crate::frees;
use crate::intercept::{captures, contexts, fence, patch};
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
    call.forward_making_room()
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

/// `cuGreenCtxDestroy(green)`. Its memory belongs to the primary context, and stays.
pub fn destroy_green(call: &Call) -> i32 {
    match Context::of_green(call.arguments[0])
        .ok()
        .filter(|&context| contexts::find(context).is_some())
    {
        Some(context) => end_with(call, context, || true, false),
        None => call.forward(),
    }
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
    let Some(known) = primary_of(call) else {
        return call.forward();
    };
    end_with(
        call,
        known.context,
        || Context::is_primary_active(known.device) != Ok(true),
        true,
    )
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
    let code = end_with(call, context, || true, true);
    claims
        .into_iter()
        .for_each(|claim| claim.settle(code == CUDA_SUCCESS));
    code
}

/// Forwards a call that may destroy `context`, with our threads kept out of it.
fn end_with(
    call: &Call,
    context: Context,
    has_ended: impl FnOnce() -> bool,
    owns_memory: bool,
) -> i32 {
    let device = contexts::find(context).map(|known| known.device);
    let excluded = contexts::exclude_pins();
    let code = call.forward();
    if code != CUDA_SUCCESS || !has_ended() {
        return code;
    }
    contexts::remove(context);
    captures::context_ended(context);
    fence::context_ended(context);
    blocks::context_ended(context);
    malloc::context_ended(context);
    imports::context_ended(context);
    let is_doomed =
        |buffer: &Buffer| buffer.context == Some(context) && buffer.entry.state == State::Live;
    let unannounced = registry::select(is_doomed);
    // A pool's memory has no context, and may or may not survive a reset.
    registry::forget_where(|buffer| {
        buffer.context == Some(context) || matches!(buffer.entry.kind, Kind::Pooled | Kind::Foreign)
    });
    drop(excluded);

    if owns_memory {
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
        alloc::flush(|other| Some(other) == device);
    }
    code
}
