//! Serves UCX's own device buffers with memory that outlives its context.
//!
//! A handle that gpumem adds can make the receiver's UCX stage a message on the device, where stock stages it on
//! the host. UCX keeps those buffers until it exits, and would lose data if the program ended their context first.
//! An `ncclMemAlloc` block belongs to no context, and UCX can share it like `cudaMalloc` memory.

use crate::alloc::nccl;
use crate::base::config;
use crate::caller::{self, Handles};
use crate::driver::{Context, LARGEST_SMALL};
use crate::ipc::ranks;
use crate::order::contexts;
use crate::registry::{self, Kind};

fn is_for_ucx() -> bool {
    caller::identify_allocator().handles == Handles::Blocks
}

/// Serves a `cuMemAlloc` of UCX's in a job that has such handles. `None` leaves the request to the usual way.
#[inline(always)]
pub fn allocate(size: usize) -> Option<usize> {
    if size <= LARGEST_SMALL || !ranks::are_known() || !config::is_sharing() || !is_for_ucx() {
        return None;
    }
    let device = Context::current_device().ok()?;
    if !ranks::has_one_that_adds_mappings() || !ranks::all_can_map(device) {
        return None;
    }
    // UCX copies VMM memory only in the primary context, which a program with contexts of its own may lack.
    contexts::primary(device).ok()?;
    nccl::allocate_block(device, size).ok()
}

/// Frees a block from [`allocate`], which the driver has just refused to, and says whether there was one.
#[cold]
pub fn free(address: usize) -> bool {
    registry::find(address).is_some_and(|buffer| buffer.kind == Kind::Nccl)
        && is_for_ucx()
        && nccl::free(address).is_ok()
}
