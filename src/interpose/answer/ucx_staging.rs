//! Serves the buffers in which UCX stages messages on the device.
//!
//! A handle that gpumem adds can make a peer's UCX stage a message on the device, where stock stages it on the host.
//! UCX keeps those buffers until it exits. It hangs if there is no room for them, and loses data if their context
//! ends. So UCX gets an `ncclMemAlloc` block, which belongs to no context, or managed memory on a nearly full device.

use crate::alloc::nccl;
use crate::base::config;
use crate::caller::{self, Handles};
use crate::driver::loader::output;
use crate::driver::{Context, LARGEST_SMALL, api, sys};
use crate::ipc::ranks;
use crate::lifecycle::budget;
use crate::order::contexts;
use crate::registry::{self, Kind};

fn is_for_ucx() -> bool {
    caller::identify_allocator().handles == Handles::Blocks
}

/// Serves a `cuMemAlloc` for UCX's staging in a job that has such handles. `None` leaves it to the usual way.
#[inline(always)]
pub fn allocate(size: usize) -> Option<usize> {
    let is_for_staging = size > LARGEST_SMALL
        && ranks::are_known()
        && config::is_sharing()
        && is_for_ucx()
        && caller::is_within(c"ucs_mpool_grow");
    match is_for_staging && ranks::has_one_that_adds_mappings() {
        true => create(size),
        false => None,
    }
}

#[cold]
fn create(size: usize) -> Option<usize> {
    let device = Context::current_device().ok()?;
    // A block is taken only if it leaves the program as much again. UCX copies VMM memory only in the primary
    // context, which a program with contexts of its own may lack.
    if budget::free_memory(device)? / 2 >= size
        && contexts::primary(device).is_ok()
        && let Ok(block) = nccl::allocate_block(device, size)
    {
        return Some(block);
    }
    output(|base| api::observed::cuMemAllocManaged(base, size, sys::CU_MEM_ATTACH_GLOBAL)).ok()
}

/// Frees a block from [`allocate`], which the driver has just refused to, and says whether there was one.
#[cold]
pub fn free(address: usize) -> bool {
    registry::find(address).is_some_and(|buffer| buffer.kind == Kind::Nccl)
        && is_for_ucx()
        && nccl::free(address).is_ok()
}
