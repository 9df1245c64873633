//! `ncclMemAlloc` and `ncclMemFree`: VMM blocks, or plain memory where NCCL would use that.

use std::sync::OnceLock;

use super::{blocks, plain};
use crate::driver::vmm::WholeAllocation;
use crate::driver::{self, Context, Device, sys};
use crate::error::{Result, invalid};
use crate::intercept::{self, context_devices, contexts};
use crate::ipc::exports;
use crate::registry::Kind;
use crate::sync::get_or_try_init;
use crate::{config, devices, frees, query};

const VMM_SINCE: i32 = 12000;

/// Decided once for the process, as NCCL does.
#[inline]
fn uses_vmm() -> Result<bool> {
    static USES_VMM: OnceLock<bool> = OnceLock::new();
    static SETTING: OnceLock<Option<bool>> = OnceLock::new();
    let decide = || match *SETTING.get_or_init(config::nccl::cumem_enable) {
        Some(chosen) => Ok(chosen),
        None => {
            let attribute = sys::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
            Ok(driver::version()? >= VMM_SINCE && devices::current()?.attribute(attribute)? != 0)
        }
    };
    get_or_try_init(&USES_VMM, decide).copied()
}

/// On the current device. Size 0 gives address 0.
#[inline]
pub fn allocate(size: usize) -> Result<usize> {
    if size == 0 {
        return Ok(0);
    }
    if !uses_vmm()? {
        return plain::allocate_in(contexts::current_or_primary()?, size);
    }
    let device = match Context::current()? {
        Some(context) => {
            if contexts::started_late() {
                contexts::notice(context);
            }
            match intercept::looks_intact() {
                true => context_devices::of(context)?,
                false => Context::current_device()?,
            }
        }
        None => contexts::primary(Device(0)).map(|_| Device(0))?,
    };
    blocks::allocate(device, size)
}

#[inline]
pub fn free(address: usize) -> Result<()> {
    contexts::notice_current();
    if address == 0 || blocks::free(address)? {
        return Ok(());
    }
    if uses_vmm()? {
        free_stock(address)
    } else {
        plain::free(address)
    }
}

/// Memory from stock `pncclMemAlloc`: one segment that fills its reservation.
#[cold]
fn free_stock(address: usize) -> Result<()> {
    let refuse = |why: &str| invalid!("{address:#x} is not a live buffer from ncclMemAlloc: {why}");
    let entry =
        query::buffer(address)?.ok_or_else(|| refuse("it is host memory, or freed already"))?;
    if entry.range.start != address {
        return Err(refuse("it points inside a buffer"));
    }
    let is_whole =
        driver::pointer::attributes(address)?.is_some_and(|found| found.range == found.mapping);
    let claim = is_whole
        .then(|| frees::claim(address, |kind| kind == Kind::Vmm))
        .flatten();
    let claim = claim.ok_or_else(|| refuse("another allocator made it"))?;
    let memory = WholeAllocation::adopt(claim.buffer.range());
    if memory.is_ok() {
        frees::announce(claim.buffer.range());
        frees::trace_free(&claim.buffer);
    }
    let freed = memory.map(drop);
    exports::release_superseded(&claim.buffer.entry.range);
    claim.settle(freed.is_ok());
    freed
}
