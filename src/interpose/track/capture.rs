//! The beginning and end of stream captures.

use crate::base::error::retry_once;
use crate::driver::api::*;
use crate::driver::sys::{
    CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_RELAXED, CUDA_SUCCESS,
};
use crate::driver::{Context, StreamRef};
use crate::interpose::call::{Arguments, Call, code_of};
use crate::order::captures;

fn begin_on(call: &Call<impl Arguments>, stream: StreamRef, mode: i32) -> i32 {
    code_of(captures::begin(call.resolve(stream), mode, || {
        call.try_forward()
    }))
}

pub fn begin_global(call: &Call<cuStreamBeginCapture>) -> i32 {
    let (stream,) = call.arguments;
    begin_on(call, stream, CU_STREAM_CAPTURE_MODE_GLOBAL)
}

pub fn begin(call: &Call<cuStreamBeginCapture_v2>) -> i32 {
    let (stream, mode) = call.arguments;
    begin_on(call, stream, mode)
}

pub fn begin_to_graph(call: &Call<cuStreamBeginCaptureToGraph>) -> i32 {
    let (stream, .., mode) = call.arguments;
    begin_on(call, stream, mode)
}

pub fn begin_again(call: &Call<cuStreamBeginRecaptureToGraph>) -> i32 {
    let (stream, mode, ..) = call.arguments;
    begin_on(call, stream, mode)
}

/// Counts a capture into a graphics command list like any other, since a fence must stay out of that too.
pub fn begin_to_graphics(call: &Call<cuStreamBeginCaptureToCig>) -> i32 {
    let (stream, _) = call.arguments;
    begin_on(call, stream, CU_STREAM_CAPTURE_MODE_RELAXED)
}

/// A failed call may have ended the capture or left it open, so the driver is then asked which.
pub fn end(call: &Call<cuStreamEndCapture>) -> i32 {
    let stream = call.resolve(call.arguments.0);
    let was_known = captures::is_known_on(stream);
    let code = call.forward();
    if code == CUDA_SUCCESS || (was_known && retry_once(|| stream.is_capturing()) == Ok(false)) {
        captures::ended(stream);
    }
    code
}

/// Handles a call whose success ends any capture on its stream.
pub fn end_with_stream(call: &Call<cuStreamDestroy_v2>) -> i32 {
    let stream = call.resolve(call.arguments.0);
    let was_capturing = captures::is_known_on(stream);
    let code = call.forward();
    if code == CUDA_SUCCESS && was_capturing {
        captures::ended(stream);
    }
    code
}

fn synchronize_in(call: &Call<impl Arguments>, named: Option<Context>) -> i32 {
    let context = || named.or_else(|| Context::current().ok()?);
    code_of(captures::synchronize(context, || call.try_forward()))
}

pub fn synchronize_current(call: &Call<cuCtxSynchronize>) -> i32 {
    synchronize_in(call, None)
}

pub fn synchronize(call: &Call<cuCtxSynchronize_v2>) -> i32 {
    let (context,) = call.arguments;
    synchronize_in(call, Context::from_handle(context.0))
}
