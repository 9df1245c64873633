//! The program's events and waits, from which the stream-ordered pool learns which stream may reuse a block,
//! and when to give finished blocks back.

use super::{capture, launch};
use crate::alloc::pool::{self, progress};
use crate::driver::StreamRef;
use crate::driver::api::*;
use crate::driver::sys::CUDA_SUCCESS;
use crate::interpose::call::{Arguments, Call, code_of, result_of};
use crate::lifecycle::{graph_needs, graphs};

fn record(call: &Call<impl Arguments>, event: usize, stream: StreamRef) -> i32 {
    call.forward_then(|| progress::note_record(event, Some(call.resolve(stream))))
}

pub fn record_event(call: &Call<cuEventRecord>) -> i32 {
    record(call, call.arguments.0, call.arguments.1)
}

pub fn record_event_with_flags(call: &Call<cuEventRecordWithFlags>) -> i32 {
    record(call, call.arguments.0, call.arguments.1)
}

pub fn destroy_event(call: &Call<cuEventDestroy_v2>) -> i32 {
    progress::note_record(call.arguments.0, None);
    call.forward()
}

pub fn launch_graph(call: &Call<cuGraphLaunch>) -> i32 {
    progress::note_graph_launch();
    let (executable, stream) = call.arguments;
    graphs::with_room_for_launch(executable, call.resolve(stream), || {
        launch::of(call, executable)
    })
}

pub fn wait_for_event(call: &Call<cuStreamWaitEvent>) -> i32 {
    let (stream, event, _) = call.arguments;
    let code = result_of(launch::queue_wait(call));
    code_of(code.map(|()| progress::note_wait(call.resolve(stream), event)))
}

/// After a wait the driver gives back what its pools do not keep, and so does gpumem.
#[inline(always)]
fn after_wait(code: i32) -> i32 {
    pool::note_wait_for_gpu();
    code
}

/// Ends a wait for `stream`, or for the whole context if that is `None`.
#[inline(always)]
fn after_wait_for(stream: Option<StreamRef>, code: i32) -> i32 {
    if code == CUDA_SUCCESS {
        graph_needs::note_wait(stream);
    }
    after_wait(code)
}

pub fn synchronize_event(call: &Call<impl Arguments>) -> i32 {
    after_wait(call.forward())
}

pub fn synchronize_stream(call: &Call<cuStreamSynchronize>) -> i32 {
    after_wait_for(Some(call.resolve(call.arguments.0)), call.forward())
}

pub fn synchronize_current(call: &Call<cuCtxSynchronize>) -> i32 {
    after_wait_for(None, capture::synchronize_current(call))
}

pub fn synchronize_context(call: &Call<cuCtxSynchronize_v2>) -> i32 {
    after_wait_for(None, capture::synchronize(call))
}
