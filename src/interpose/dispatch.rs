//! What every intercepted call goes through before its handler.

use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};

use super::attach;
use super::call::{Arguments, Call};
use crate::base::process;
use crate::driver::{self, sys};
use crate::patch::{self, Trust};

type Handler<A> = fn(&Call<A>) -> i32;

/// Gives the call to `handler`, or to `untrusted` if the registry cannot be relied on. gpumem's own calls and
/// a forked child's go to the driver. A handler's panic ends all trust, and the program gets the driver's code.
#[inline(always)]
pub fn dispatch<A: Arguments>(
    name: &CStr,
    call: &Call<A>,
    handler: Handler<A>,
    untrusted: Handler<A>,
) -> i32 {
    if call.unobserved.is_on() || process::is_forked_child() {
        return pass_on(call);
    }
    // An MPI makes several pointer queries for each message, and their answers take only nanoseconds.
    let is_query = name.to_bytes().starts_with(b"cuPointerGet");
    let _uncancellable = (!is_query).then(process::defer_cancellation);
    let handle = || match patch::trusts(Trust::MEMORY) {
        true => handler(call),
        false => dispatch_untrusted(name, call, handler, untrusted),
    };
    catch_unwind(AssertUnwindSafe(handle)).unwrap_or_else(|_| {
        give_up_after_panic(name);
        call.outcome.get().unwrap_or_else(|| pass_on(call))
    })
}

#[inline(never)]
fn pass_on<A: Arguments>(call: &Call<A>) -> i32 {
    call.forward()
}

#[cold]
fn give_up_after_panic(name: &CStr) {
    let why = format!("its handling of {name:?} failed");
    patch::distrust(Trust::ALL, log::Level::Error, &why);
}

#[cold]
fn dispatch_untrusted<A: Arguments>(
    name: &CStr,
    call: &Call<A>,
    handler: Handler<A>,
    untrusted: Handler<A>,
) -> i32 {
    if attach::answer_self_test() {
        return sys::CUDA_SUCCESS;
    }
    // Before `cuInit` nothing can exist, and the process may still fork freely.
    if !attach::is_attached() && (name == c"cuInit" || driver::is_initialized()) {
        let _ = attach::attach();
    }
    match patch::verify(Trust::MEMORY) {
        true => handler(call),
        false => untrusted(call),
    }
}
