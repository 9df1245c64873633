//! `ncclMemAlloc` and `ncclMemFree`: VMM blocks, or plain memory where NCCL would use that.
//!
//! `recipe.rs` builds a block as NCCL does, and `blocks.rs` caches it. A block's free waits for nothing:
//! `cleaner.rs` later takes the block past the fence and, by default, zeroes it. Only then is it reused.
//!
//! A block is reused only for the same rounded size. None is cached without the fence or a trusted
//! interception, and a block that a peer is still using is replaced instead of reused.

mod blocks;
mod cleaner;
mod recipe;
mod zeroer;

use std::sync::OnceLock;

pub use blocks::{allocate as allocate_block, fabric_fallbacks, usage};

use super::plain;
use crate::base::config;
use crate::base::error::{Error, Result, invalid};
use crate::base::symbols::{self, Library};
use crate::base::sync::get_or_try_init;
use crate::driver::vmm::WholeAllocation;
use crate::driver::{self, Context, Device, devices, pointer, sys};
use crate::lifecycle::free::{self, How};
use crate::order::{context_devices, contexts};
use crate::patch::{self, Trust};
use crate::registry::{self, Kind, State};

const VMM_SINCE: i32 = 12000;

/// Whether `ncclMemAlloc` gives VMM memory. As in NCCL, the first answer holds for the whole process.
#[inline]
fn uses_vmm() -> Result<bool> {
    static USES_VMM: OnceLock<bool> = OnceLock::new();
    let decide = || match config::nccl::cumem_enable(loaded_nccl_version()) {
        Some(chosen) => Ok(chosen),
        None => {
            let attribute = sys::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
            Ok(driver::version()? >= VMM_SINCE && devices::current()?.attribute(attribute)? != 0)
        }
    };
    get_or_try_init(&USES_VMM, decide).copied()
}

/// The version of the loaded NCCL, if there is one: 22809 for NCCL 2.28.9.
fn loaded_nccl_version() -> Option<i32> {
    let name = c"ncclGetVersion";
    let function = Library::FIRST
        .symbol(name)
        .or_else(|| symbols::definition_seen_by(c"libnccl.so.2", name))?;
    let mut version = 0;
    // SAFETY: this is the signature in `nccl.h`.
    let get = unsafe { std::mem::transmute::<usize, extern "C" fn(&mut i32) -> i32>(function) };
    (get(&mut version) == 0).then_some(version)
}

/// Allocates on the current device. Size 0 gives address 0.
#[inline(always)]
pub fn allocate(size: usize) -> Result<usize> {
    if size == 0 {
        return Ok(0);
    }
    if !uses_vmm()? {
        return plain::allocate(contexts::current_or_primary()?, size);
    }
    let device = match Context::current()? {
        Some(context) => {
            if patch::has_missed_calls() {
                contexts::notice(context);
            }
            match patch::trusts(Trust::MEMORY) {
                true => context_devices::of(context)?,
                false => Context::current_device()?,
            }
        }
        None => contexts::primary(Device(0)).map(|_| Device(0))?,
    };
    allocate_block(device, size)
}

/// Frees a buffer from [`allocate`] or from stock `pncclMemAlloc`. Address 0 is accepted.
#[inline(always)]
pub fn free(address: usize) -> Result<()> {
    contexts::notice_current();
    match blocks::free(address)? {
        true => Ok(()),
        false => free_other(address),
    }
}

#[cold]
fn free_other(address: usize) -> Result<()> {
    match address {
        0 => Ok(()),
        _ if uses_vmm()? => free_stock(address),
        _ => plain::free(address),
    }
}

/// Frees memory from stock `pncclMemAlloc`, which is one segment that fills its reservation.
fn free_stock(address: usize) -> Result<()> {
    let refuse = |why: &str| -> Error {
        invalid!("{address:#x} is not a live buffer from ncclMemAlloc: {why}")
    };
    let not_live = || refuse("it is host memory, or freed already");
    match registry::find(address).filter(|entry| entry.kind == Kind::Nccl) {
        Some(block) if block.state == State::Cached => return Err(not_live()),
        Some(block) if block.state == State::Freeing => {
            return Err(refuse("it is being freed already"));
        }
        _ => {}
    }
    let found = pointer::attributes(address)?.ok_or_else(not_live)?;
    if found.range.start != address {
        return Err(refuse("it points inside a buffer"));
    }
    let is_whole = found.range == found.mapping;
    let claim = is_whole.then(|| free::claim(address, |kind| kind == Kind::Vmm));
    let claim = claim
        .flatten()
        .ok_or_else(|| refuse("another allocator made it"))?;
    match WholeAllocation::adopt(claim.buffer.range()) {
        Ok(memory) => free::run([claim], How::Destroy, || {
            drop(memory);
            Ok(())
        }),
        Err(error) => {
            claim.cancel();
            Err(error)
        }
    }
}
