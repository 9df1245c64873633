//! Stream-ordered allocations from gpumem's own blocks, and the ranges that the program is told of them.
//! A request that gpumem does not serve goes on to the handlers in `track`.

use std::sync::OnceLock;

use crate::alloc::pool::{self, Duty, Served, carried};
use crate::base::config::{Mode, settings};
use crate::base::program;
use crate::caller::{self, Family};
use crate::driver::api::*;
use crate::driver::sys::*;
use crate::driver::{Pool, StreamRef};
use crate::interpose::call::Call;
use crate::interpose::track::memory;

/// Says how far gpumem must go to serve this process, or gives `None` if the driver serves everything.
#[inline(always)]
fn duty() -> Option<Duty> {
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

/// Gives the size that the program asked for, where a block is larger. An MPI keeps what it maps for
/// the block's next owner, so it alone is told the `whole` size.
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

/// Tells the pool of a pointer query, from which it learns the sizes that the MPI uses.
#[inline(always)]
pub fn note_query(address: usize) {
    if pool::is_in_use() && duty() < Some(Duty::Required) {
        pool::note_query(address, caller::is_mpi_or_libfabric);
    }
}
