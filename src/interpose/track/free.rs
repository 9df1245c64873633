//! Runs the free sequence for device, stream-ordered, pinned and imported memory. `vmm.rs` has the unmaps.

use super::graph;
use crate::base::trace;
use crate::driver::api::*;
use crate::driver::sys::CUDA_SUCCESS;
use crate::interpose::call::{Call, code_of};
use crate::lifecycle::free::{self, How};
use crate::lifecycle::graph_needs;
use crate::order::{captures, frees};
use crate::patch;
use crate::registry::events::{self, Operation, Source, Timer};
use crate::registry::{self, Kind};

#[inline(always)]
pub fn device(call: &Call<cuMemFree_v2>) -> i32 {
    let (address,) = call.arguments;
    let Some(claim) = &mut free::claim(address, Kind::is_freed_by_mem_free) else {
        return forward_unclaimed(address, |address| call.forward_with((address,)));
    };
    let how = match captures::forbids_unsafe_calls() {
        true => How::LikelyRefused,
        false => How::Free,
    };
    code_of(free::run(std::slice::from_mut(claim), how, || {
        frees::admit(|| call.try_forward())
    }))
}

pub fn in_stream_order(call: &Call<cuMemFreeAsync>) -> i32 {
    let (address, stream) = call.arguments;
    if captures::is_capturing(call.resolve(stream)) {
        return graph::note_free(call.forward(), address);
    }
    graph_needs::note_queued_free(address, call.resolve(stream));
    // A buffer with no record is from the driver's pool, and describing it would cost more than the free.
    if !patch::has_missed_calls()
        && !free::is_heard_of(address)
        && registry::find(address).is_none()
    {
        return events::time_call(Source::Pool, || call.forward());
    }
    match free::claim(address, Kind::is_freed_by_mem_free) {
        Some(claim) => code_of(free::run([claim], How::InStreamOrder, || {
            call.try_forward()
        })),
        None => forward_unclaimed(address, |address| call.forward_with((address, stream))),
    }
}

#[cold]
fn forward_unclaimed(address: usize, forward: impl FnOnce(usize) -> i32) -> i32 {
    // The driver would carry out a second free of a block that a cache holds. So it is given an interior
    // pointer, for which it returns stock's error and has stock's effect on a capture.
    if registry::buffer_at(address).is_some_and(|buffer| buffer.ownership.is_some()) {
        return forward(address | 1);
    }
    let code = forward(address);
    // The driver may free what gpumem did not expect it to, such as a host pool's memory.
    if code == CUDA_SUCCESS && address != 0 {
        registry::forget(address..address.saturating_add(1));
    }
    code
}

fn end(call: &Call<(usize,)>, accepts: fn(Kind) -> bool) -> i32 {
    let (address,) = call.arguments;
    match free::claim(address, accepts) {
        Some(claim) => code_of(free::run([claim], How::Free, || {
            frees::admit(|| call.try_forward())
        })),
        None => forward_unclaimed(address, |address| call.forward_with((address,))),
    }
}

pub fn host(call: &Call<cuMemFreeHost>) -> i32 {
    end(call, |kind| kind == Kind::Pinned)
}

pub fn close_import(call: &Call<cuIpcCloseMemHandle>) -> i32 {
    let traced = trace::wants_events().then(|| registry::find(call.arguments.0));
    let (timer, code) = (Timer::start(), end(call, |kind| kind == Kind::Foreign));
    if let (Some(Some(import)), CUDA_SUCCESS) = (traced, code) {
        let (device, range) = (import.location.device, &import.range);
        timer.record(Operation::Unmap, Source::Ipc, device, range, range.len());
    }
    code
}
