//! Launches, and the other calls that queue work which can wait for the host or a peer.

use crate::base::trace;
use crate::driver::api::*;
use crate::interpose::call::{Arguments, Call, making_room};
use crate::lifecycle::pressure::Request;
use crate::lifecycle::readings;
use crate::order::{contexts, launches};

/// Forwards the launch of the kernel or the graph that `handle` names. A launch may reveal a context from
/// before the interception, and may need device memory for a module or a stack.
#[inline(always)]
pub fn of(call: &Call<impl Arguments>, handle: usize) -> i32 {
    contexts::notice_current();
    trace::count_launch();
    let launch = || making_room(Request::default(), || launches::admit(|| call.forward()));
    readings::after(0, || match readings::is_first_launch(handle) {
        true => readings::measure(handle, launch),
        false => launch(),
    })
}

/// Handles the oldest forms of launch, whose kernels are loaded already.
pub fn legacy(call: &Call<impl Arguments>) -> i32 {
    of(call, 0)
}

pub fn kernel(call: &Call<cuLaunchKernel>) -> i32 {
    of(call, call.arguments.0)
}

pub fn cooperative(call: &Call<cuLaunchCooperativeKernel>) -> i32 {
    of(call, call.arguments.0)
}

pub fn configured(call: &Call<cuLaunchKernelEx>) -> i32 {
    of(call, call.arguments.1)
}

/// Handles work other than a kernel or a graph that can wait for the host or a peer.
pub fn queue_wait(call: &Call<impl Arguments>) -> i32 {
    contexts::notice_current();
    launches::admit(|| call.forward())
}
