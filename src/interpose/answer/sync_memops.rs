//! `SYNC_MEMOPS`, which makes a buffer's synchronous copies and memsets wait until they have ended.
//!
//! The attribute must apply to the one buffer and to no other memory. The driver refuses it for VMM memory, so
//! there gpumem adds the wait to those calls. A cached block loses the attribute before its next owner gets it.

use std::cell::Cell;
use std::ops::Range;

use crate::base::config;
use crate::caller::{self, Caller, Family};
use crate::driver::api::*;
use crate::driver::stream::RelaxedCapture;
use crate::driver::sys::*;
use crate::driver::{Context, StreamRef, devices, pointer};
use crate::interpose::call::{Arguments, Call};
use crate::lifecycle::sync_memops::{self, Keeper};
use crate::ops::query;
use crate::order::{barrier, captures};
use crate::patch::{self, Trust};
use crate::registry::{self, Entry, Kind};

thread_local! {
    /// The address for which Open MPI has just been given a handle that stock refuses.
    static MESSAGE: Cell<Option<usize>> = const { Cell::new(None) };
}

/// Notes a handle that stock refuses, since Open MPI goes on to set the attribute on that address.
pub fn note_handle(caller: &Caller, address: usize) {
    MESSAGE.set((caller.family == Family::OpenMpi).then_some(address));
}

pub fn set_attribute(call: &Call<cuPointerSetAttribute>) -> i32 {
    // CUDA wants this call before a card or a drive is given a buffer.
    barrier::wait_before_sharing();
    let (value, name, address) = call.arguments;
    if name != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS || value.is_null() {
        return call.forward();
    }
    // Open MPI asks anew for each message, and needs only that no copy is pending now. Stock sets
    // nothing here, so neither does gpumem, and a refusal makes Open MPI copy in stream order.
    if MESSAGE.take() == Some(address) {
        return match is_default_stream_idle() {
            true => CUDA_SUCCESS,
            false => CUDA_ERROR_NOT_SUPPORTED,
        };
    }
    // SAFETY: the program gave a boolean there, whose first byte is the lowest.
    let is_on = unsafe { value.cast::<u8>().read() } != 0;
    match call.forward() {
        CUDA_SUCCESS => confine_to_buffer(address, is_on),
        CUDA_ERROR_NOT_SUPPORTED if may_keep_for_vmm(address, is_on) => {}
        code => return code,
    }
    CUDA_SUCCESS
}

fn is_default_stream_idle() -> bool {
    let ask = || RelaxedCapture::enter().and_then(|_relaxed| StreamRef(CU_STREAM_LEGACY).is_idle());
    captures::while_none(ask) == Some(Ok(true))
}

fn keep(buffer: Range<usize>, is_on: bool) {
    match is_on {
        true => sync_memops::begin(buffer, Keeper::Gpumem),
        false => sync_memops::end(&buffer),
    }
}

/// Keeps the attribute that the driver has just set on a block from reaching the block's next owner.
fn confine_to_buffer(address: usize, is_on: bool) {
    if let Some(block) = registry::buffer_at(address).filter(|it| it.ownership.is_some()) {
        // Managed memory begins with the attribute on, and other memory with it off.
        match (block.entry.kind == Kind::Managed, is_on) {
            (false, true) => sync_memops::begin(block.entry.range, Keeper::Driver),
            (true, false) => registry::mark_exposed(block.entry.range),
            _ => {}
        }
    }
}

/// Takes over the attribute for VMM memory, and says whether it could. Only the program's own calls qualify:
/// communication libraries get the driver's refusal, and take the way that they take on stock.
fn may_keep_for_vmm(address: usize, is_on: bool) -> bool {
    if !config::is_sharing() || caller::family() != Some(Family::Program) {
        return false;
    }
    let buffer = devices::count()
        .and_then(|_| query::buffer(address))
        .ok()
        .flatten();
    // In a run of several segments, the call does not say which of them the program means.
    let is_one_buffer = |it: &Entry| match it.kind {
        Kind::Vmm => {
            matches!(pointer::attributes(address), Ok(Some(found)) if found.mapping == it.range)
        }
        kind => kind == Kind::Nccl,
    };
    let Some(buffer) = buffer.filter(is_one_buffer) else {
        return false;
    };
    let has_no_pending_copy =
        || sync_memops::is_kept_by_gpumem(address) || is_default_stream_idle();
    let can_keep = !is_on || (patch::verify(Trust::WORK) && has_no_pending_copy());
    if can_keep {
        keep(buffer.range, is_on);
    }
    can_keep
}

/// Forwards a synchronous copy or memset, and waits for it if gpumem keeps the attribute for an address.
#[inline(always)]
fn forward_and_wait<const N: usize>(call: &Call<impl Arguments>, addresses: [usize; N]) -> i32 {
    let (code, stream) = (call.forward(), call.resolve(StreamRef(0)));
    let must_wait =
        code == CUDA_SUCCESS && addresses.into_iter().any(sync_memops::is_kept_by_gpumem);
    if !must_wait || stream.touches_capture() != Ok(false) {
        return code;
    }
    let waited = RelaxedCapture::enter().and_then(|_relaxed| stream.synchronize());
    waited
        .err()
        .and_then(|error| error.driver_code())
        .unwrap_or(code)
}

pub fn copy(call: &Call<cuMemcpy>) -> i32 {
    forward_and_wait(call, [call.arguments.0, call.arguments.1])
}

pub fn copy_from_array(call: &Call<cuMemcpyAtoD_v2>) -> i32 {
    forward_and_wait(call, [call.arguments.0])
}

pub fn copy_to_array(call: &Call<cuMemcpyDtoA_v2>) -> i32 {
    forward_and_wait(call, [call.arguments.2])
}

pub fn copy_to_peer(call: &Call<cuMemcpyPeer>) -> i32 {
    forward_and_wait(call, [call.arguments.0, call.arguments.2])
}

pub fn copy_2d(call: &Call<cuMemcpy2D_v2>) -> i32 {
    // SAFETY: the program gave a description there, which the driver is about to read.
    let copy = unsafe { call.arguments.0.read() };
    forward_and_wait(call, copy.map_or([0; 2], |it| [it.dstDevice, it.srcDevice]))
}

pub fn copy_3d(call: &Call<cuMemcpy3D_v2>) -> i32 {
    // SAFETY: the program gave a description there, which the driver is about to read.
    let copy = unsafe { call.arguments.0.read() };
    forward_and_wait(call, copy.map_or([0; 2], |it| [it.dstDevice, it.srcDevice]))
}

pub fn fill<Value: Copy>(call: &Call<(usize, Value, usize)>) -> i32 {
    forward_and_wait(call, [call.arguments.0])
}

pub fn fill_2d<Value: Copy>(call: &Call<(usize, usize, Value, usize, usize)>) -> i32 {
    forward_and_wait(call, [call.arguments.0])
}

/// UCX sets the flag again for each buffer that is new to it, and the driver takes as long as a
/// message does. So a call that would change nothing is answered here.
pub fn set_context_flags(call: &Call<cuCtxSetFlags>) -> i32 {
    thread_local! {
        /// A context's flags after this thread's last such call.
        static RESULT: Cell<Option<u32>> = const { Cell::new(None) };
    }
    if !config::is_sharing() || call.arguments.0 != CU_CTX_SYNC_MEMOPS {
        return call.forward();
    }
    let flags = || (Context::current_flags().ok()).filter(|flags| flags & CU_CTX_SYNC_MEMOPS != 0);
    if RESULT.get().is_some() && RESULT.get() == flags() {
        return CUDA_SUCCESS;
    }
    let code = call.forward();
    RESULT.set(flags().filter(|_| code == CUDA_SUCCESS));
    code
}
