//! The beginning and end of stream captures.

use super::call::Call;
use crate::driver::Context;
use crate::driver::sys::{CU_STREAM_CAPTURE_MODE_GLOBAL, CUDA_ERROR_UNKNOWN, CUDA_SUCCESS};
use crate::intercept::captures;

fn begin_in(call: &Call, mode: i32) -> i32 {
    let mut code = CUDA_ERROR_UNKNOWN;
    captures::begin(call.stream(0), mode, || {
        code = call.forward();
        code == CUDA_SUCCESS
    });
    code
}

/// The first `cuStreamBeginCapture(stream)`
pub fn begin_global(call: &Call) -> i32 {
    begin_in(call, CU_STREAM_CAPTURE_MODE_GLOBAL)
}

/// `cuStreamBeginCapture(stream, mode)`
pub fn begin(call: &Call) -> i32 {
    begin_in(call, call.arguments[1] as i32)
}

/// `cuStreamBeginCaptureToGraph(stream, .., mode)`
pub fn begin_to_graph(call: &Call) -> i32 {
    begin_in(call, call.arguments[5] as i32)
}

/// `cuStreamEndCapture(stream, ..)`. A failure may end the capture or leave it open.
pub fn end(call: &Call) -> i32 {
    let stream = call.stream(0);
    let was_known = captures::is_known_on(stream);
    let code = call.forward();
    if code == CUDA_SUCCESS || (was_known && stream.is_capturing() == Ok(false)) {
        captures::ended(stream);
    }
    code
}

/// `cuStreamDestroy(stream)`
pub fn destroy_stream(call: &Call) -> i32 {
    let stream = call.stream(0);
    let was_capturing = captures::is_known_on(stream);
    let code = call.forward();
    if code == CUDA_SUCCESS && was_capturing {
        captures::ended(stream);
    }
    code
}

fn synchronize_in(call: &Call, named: Option<Context>) -> i32 {
    let code = captures::outside_probe(|| call.forward());
    if code == CUDA_SUCCESS
        && captures::may_be_hidden()
        && let Some(context) = named.or_else(|| Context::current().ok()?)
    {
        captures::acquit(context);
    }
    code
}

/// `cuCtxSynchronize()`
pub fn synchronize_current(call: &Call) -> i32 {
    synchronize_in(call, None)
}

/// `cuCtxSynchronize_v2(context)`
pub fn synchronize(call: &Call) -> i32 {
    synchronize_in(call, Context::from_handle(call.arguments[0]))
}
