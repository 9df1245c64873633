//! Stream-ordered allocation from gpumem's own blocks, and the calls that must agree with it.
//! What is not the pool's goes on to the handlers that follow the program.

use std::sync::OnceLock;

use crate::alloc::pool::{self, Duty, Served, carried, peers, pools, progress, reset};
use crate::base::config::{Mode, settings};
use crate::base::program;
use crate::caller::{self, Family};
use crate::driver::api::*;
use crate::driver::sys::*;
use crate::driver::{Pool, StreamRef};
use crate::interpose::call::{Arguments, Call, code_of, result_of};
use crate::interpose::track::{capture, context, foreign, free as tracked, memory};
use crate::lifecycle::readings;

/// Gives `None` where the driver's pools serve everything.
#[inline(always)]
pub fn duty() -> Option<Duty> {
    static CANNOT_SEND: OnceLock<bool> = OnceLock::new();
    let mode = settings().pool;
    if mode == Mode::Off || (mode == Mode::Auto && !program::is_preloaded_or_relinked()) {
        return None;
    }
    let has_mpi = program::has_mpi();
    // The loader's lock is taken outside the cell's, which a library's constructor may be waiting for.
    if has_mpi && CANNOT_SEND.get().is_none() {
        let _ = CANNOT_SEND.set(program::has_relinked_mpich() || caller::has_known_mpich());
    }
    match (mode, CANNOT_SEND.get() == Some(&true)) {
        (Mode::On, true) => Some(Duty::WhileRoom),
        (Mode::On, false) => Some(Duty::AllSizes),
        (_, true) => Some(Duty::Required),
        (_, false) => (has_mpi && settings().malloc_cache).then_some(Duty::SentSizes),
    }
}

#[inline(always)]
fn serve(place: Out<usize>, size: usize, from: Option<Pool>, stream: StreamRef) -> Option<i32> {
    let duty = duty().filter(|_| !place.is_null())?;
    Some(match pool::allocate(size, from, stream, duty)? {
        Served::At(address) => {
            // SAFETY: the call is still being handled.
            unsafe { place.write(address) };
            CUDA_SUCCESS
        }
        Served::OverLimit => CUDA_ERROR_OUT_OF_MEMORY,
    })
}

pub fn allocate(call: &Call<cuMemAllocAsync>) -> i32 {
    let (place, size, stream) = call.arguments;
    serve(place, size, None, call.resolve(stream))
        .unwrap_or_else(|| memory::allocate_in_stream_order(call, place, size, stream))
}

pub fn allocate_from(call: &Call<cuMemAllocFromPoolAsync>) -> i32 {
    let (place, size, from, stream) = call.arguments;
    serve(place, size, Some(from), call.resolve(stream))
        .unwrap_or_else(|| memory::allocate_in_stream_order(call, place, size, stream))
}

#[inline(always)]
fn free_block(call: &Call<cuMemFree_v2>) -> Option<i32> {
    #[inline(never)]
    fn free(call: &Call<cuMemFree_v2>) -> Option<i32> {
        pool::free(call.arguments.0, None, |address| {
            call.forward_with((address,))
        })
    }
    pool::is_in_use().then(|| free(call))?
}

#[inline(always)]
pub fn free(call: &Call<cuMemFree_v2>) -> i32 {
    match free_block(call) {
        Some(code) => code,
        None => tracked::device(call),
    }
}

pub fn free_untrusted(call: &Call<cuMemFree_v2>) -> i32 {
    free_block(call).unwrap_or_else(|| call.forward())
}

#[inline(always)]
fn free_block_in_order(call: &Call<cuMemFreeAsync>) -> Option<i32> {
    let (address, stream) = call.arguments;
    let forward = |address| call.forward_with((address, stream));
    pool::is_in_use().then(|| pool::free(address, Some(call.resolve(stream)), forward))?
}

pub fn free_in_order(call: &Call<cuMemFreeAsync>) -> i32 {
    free_block_in_order(call).unwrap_or_else(|| tracked::in_stream_order(call))
}

pub fn free_in_order_untrusted(call: &Call<cuMemFreeAsync>) -> i32 {
    free_block_in_order(call).unwrap_or_else(|| call.forward())
}

/// Gives the size that the program asked for, where a block is larger. An MPI keeps what it maps for
/// the block's next owner, so it alone is told the whole size.
pub fn own_size(address: usize, whole: usize) -> usize {
    let own = pool::block_at(address).map_or(whole, |block| block.len());
    match own != whole && caller::family() == Some(Family::Program) {
        true => own,
        false => whole,
    }
}

pub fn address_range(call: &Call<cuMemGetAddressRange_v2>) -> i32 {
    let (code, (base, size, address)) = (call.forward(), call.arguments);
    if code == CUDA_SUCCESS && pool::is_in_use() {
        let is_program = |_: &_| caller::family() == Some(Family::Program);
        // SAFETY: the driver has just written both there.
        unsafe {
            if let Some(block) = carried::block_at(address).filter(is_program) {
                base.write(block.start);
                size.write(block.len());
            } else if let Some(whole) = size.read() {
                size.write(own_size(address, whole));
            }
        }
    }
    code
}

/// Tells the pool which sizes the MPI uses.
#[inline(always)]
pub fn note_query(address: usize) {
    if pool::is_in_use() && duty() < Some(Duty::Required) {
        let is_mpi = |family: Family| family.is_mpi() || family == Family::Libfabric;
        pool::note_query(address, || caller::family().is_some_and(is_mpi));
    }
}

pub fn create(call: &Call<cuMemPoolCreate>) -> i32 {
    let (place, properties) = call.arguments;
    // SAFETY: the driver has just read the properties there.
    let properties = || unsafe { properties.read_unaligned() };
    call.creating(place, |handle| pools::created(handle, &properties()))
}

/// The driver refuses to destroy a default pool, and may give any other's handle out again at once.
pub fn destroy(call: &Call<cuMemPoolDestroy>) -> i32 {
    let id = pools::id_of(call.arguments.0);
    readings::forget_pool(call.arguments.0);
    let code = foreign::may_go(call);
    pools::destroyed(id.filter(|_| code == CUDA_SUCCESS));
    code
}

pub fn trim(call: &Call<cuMemPoolTrimTo>) -> i32 {
    let (handle, keep) = call.arguments;
    code_of(call.try_forward().map(|()| pools::trim(handle, keep)))
}

pub fn set_attribute(call: &Call<cuMemPoolSetAttribute>) -> i32 {
    let (handle, attribute, _) = call.arguments;
    code_of(
        call.try_forward()
            .map(|()| pools::attribute_set(handle, attribute)),
    )
}

pub fn get_attribute(call: &Call<cuMemPoolGetAttribute>) -> i32 {
    let (code, (handle, attribute, value)) = (call.forward(), call.arguments);
    // SAFETY: the pool asks only for a counter, which the driver has just written there.
    let drivers = || unsafe { value.read() }.unwrap_or(0) as usize;
    if code == CUDA_SUCCESS
        && let Some(total) = pools::counter(handle, attribute, drivers)
    {
        // SAFETY: as above.
        unsafe { value.write(total as u64) };
    }
    code
}

pub fn set_access(call: &Call<cuMemPoolSetAccess>) -> i32 {
    let follow = |()| {
        pools::read_access(call.arguments.0).map_err(|error| {
            log::error!("cuMemPoolSetAccess: a peer cannot be given access: {error}");
            error.driver_code().unwrap_or(CUDA_ERROR_UNKNOWN)
        })
    };
    code_of(call.try_forward().and_then(follow))
}

pub fn enable_peer_access(call: &Call<cuCtxEnablePeerAccess>) -> i32 {
    let (owner, flags) = call.arguments;
    match (flags == 0).then(|| peers::switch_for_program(owner, true)) {
        Some(Some(false)) => CUDA_SUCCESS,
        _ => context::enable_peer_access(call),
    }
}

pub fn disable_peer_access(call: &Call<cuCtxDisablePeerAccess>) -> i32 {
    match peers::switch_for_program(call.arguments.0, false) {
        Some(true) => CUDA_SUCCESS,
        Some(false) => CUDA_ERROR_PEER_ACCESS_NOT_ENABLED,
        None => call.forward(),
    }
}

fn with_new_context(code: i32) -> i32 {
    if code == CUDA_SUCCESS
        && let Err(error) = peers::link()
    {
        log::warn!("a new context cannot reach a peer's stream-ordered memory: {error}");
    }
    code
}

pub fn create_context(call: &Call<cuCtxCreate_v2>) -> i32 {
    with_new_context(context::create(call, call.arguments.2))
}

pub fn create_context_with_affinity(call: &Call<cuCtxCreate_v3>) -> i32 {
    with_new_context(context::create(call, call.arguments.4))
}

pub fn create_context_with_parameters(call: &Call<cuCtxCreate_v4>) -> i32 {
    with_new_context(context::create(call, call.arguments.3))
}

pub fn retain_primary(call: &Call<cuDevicePrimaryCtxRetain>) -> i32 {
    with_new_context(context::retain_primary(call))
}

pub fn release_primary(call: &Call<cuDevicePrimaryCtxRelease>) -> i32 {
    if reset::before_release(call.arguments.0) {
        context::release_primary(call);
    }
    context::release_primary(call)
}

pub fn reset_primary(call: &Call<cuDevicePrimaryCtxReset>) -> i32 {
    let reset = || result_of(context::reset_primary(call));
    code_of(reset::reset(call.arguments.0, reset))
}

/// The pool's blocks and events end with the context, whatever else is no longer followed.
fn if_in_use<A: Arguments>(call: &Call<A>, handler: fn(&Call<A>) -> i32) -> i32 {
    match pool::is_in_use() {
        true => handler(call),
        false => call.forward(),
    }
}

pub fn release_untrusted(call: &Call<cuDevicePrimaryCtxRelease>) -> i32 {
    if_in_use(call, release_primary)
}

pub fn reset_untrusted(call: &Call<cuDevicePrimaryCtxReset>) -> i32 {
    if_in_use(call, reset_primary)
}

fn record(call: &Call<impl Arguments>, event: usize, stream: StreamRef) -> i32 {
    code_of(
        call.try_forward()
            .map(|()| progress::note_record(event, Some(call.resolve(stream)))),
    )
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
    context::launch_of(call, call.arguments.0)
}

pub fn wait_for_event(call: &Call<cuStreamWaitEvent>) -> i32 {
    let (stream, event, _) = call.arguments;
    let code = result_of(context::queue_wait(call));
    code_of(code.map(|()| progress::note_wait(call.resolve(stream), event)))
}

/// After a wait the driver gives back what its pools do not keep, and so does gpumem.
#[inline(always)]
fn after_wait(code: i32) -> i32 {
    pool::note_wait_for_gpu();
    code
}

pub fn synchronize(call: &Call<impl Arguments>) -> i32 {
    after_wait(call.forward())
}

pub fn synchronize_current(call: &Call<cuCtxSynchronize>) -> i32 {
    after_wait(capture::synchronize_current(call))
}

pub fn synchronize_context(call: &Call<cuCtxSynchronize_v2>) -> i32 {
    after_wait(capture::synchronize(call))
}
