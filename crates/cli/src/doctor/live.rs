//! The checks that use gpumem on a device.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use anyhow::{Result, ensure};

use super::devices::Device;
use super::driver::LOOK_AT_THE_GPU;
use super::findings::{Check, Verdict};
use super::native::{Core, Driver};
use super::sharing::{Allocator, BUFFER_BYTES, Peer};

pub const INTERCEPTION: &str = "interception";
pub const ALLOCATION: &str = "ncclMemAlloc";
pub const TWO_PROCESSES: &str = "two processes";
pub const DESCRIPTORS: &str = "descriptors";

pub fn interception(driver: Driver, core: Core) -> Check {
    let cost = "The caches are off, and every query goes to the driver.";
    let fix = "Leave GPUMEM_INTERCEPT on, and unload other tools that patch the driver (for UCX, \
               UCX_MEM_CUDA_HOOK_MODE=none). If neither applies, gpumem does not know this driver: report its version.";
    match why_not_intercepting(driver, core) {
        Ok(None) => Check::ok(INTERCEPTION, "a free made straight to the driver was seen"),
        Ok(Some(why)) => Check::warning(INTERCEPTION, format!("{why}. {cost}"), fix),
        Err(error) => Check::failed(
            INTERCEPTION,
            error,
            format!("{LOOK_AT_THE_GPU} GPUMEM_INTERCEPT=off works without it."),
        ),
    }
}

fn why_not_intercepting(driver: Driver, core: Core) -> Result<Option<String>> {
    static FREED: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn note_free(base: usize, _size: usize, _user: usize) {
        FREED.store(base, SeqCst);
    }

    if core.gpumem_is_intercepting()? == 0 {
        return core.last_error().map(Some);
    }
    let mut hook = 0;
    core.ok(core.gpumem_free_hook_add(note_free, 0, 0, &mut hook))?;
    let address = driver.get(|address| driver.cuMemAlloc_v2(address, BUFFER_BYTES))?;
    driver.ok(driver.cuMemFree_v2(address))?;
    core.ok(core.gpumem_free_hook_remove(hook))?;
    ensure!(
        FREED.load(SeqCst) == address,
        "a free made straight to the driver was missed"
    );
    Ok(None)
}

pub fn allocation(driver: Driver, core: Core) -> Check {
    let use_block = || {
        let mut address = 0;
        core.ok(core.ncclMemAlloc(&mut address, BUFFER_BYTES))?;
        driver.fill(address, BUFFER_BYTES, 0xa5)?;
        ensure!(
            driver.holds_only(address, BUFFER_BYTES, 0xa5)?,
            "the block lost what was written to it"
        );
        core.ok(core.ncclMemFree(address))
    };
    match use_block() {
        Ok(()) => Check::ok(ALLOCATION, "a block was allocated, written, read and freed"),
        Err(error) => Check::failed(ALLOCATION, error, LOOK_AT_THE_GPU),
    }
}

pub fn sharing(driver: Driver, core: Core, device: &Device) -> Vec<Check> {
    // Under MPS an exclusive device does take a second process, so try first.
    let mut peer = match Peer::start(device.ordinal) {
        Ok(peer) => peer,
        Err(error) if device.exclusive => {
            let detail = format!("the device's compute mode admits one process: {error:#}");
            let fix = "To share one device between ranks, use MPS or `nvidia-smi -c DEFAULT`.";
            return vec![Check::new(Verdict::Skipped, TWO_PROCESSES, detail).fix(fix)];
        }
        Err(error) => return vec![Check::failed(TWO_PROCESSES, error, LOOK_AT_THE_GPU)],
    };
    let mut share = |name, allocator, memory| match peer.share(driver, core, allocator) {
        Ok(()) => Check::ok(name, format!("a second process read and wrote {memory}")),
        Err(error) => Check::failed(
            name,
            error,
            "Ranks need Unix sockets that can pass descriptors, and memfd_create: allow them in the \
             container or sandbox. On a busy node, raise GPUMEM_IPC_TIMEOUT.",
        ),
    };
    let plain = share(TWO_PROCESSES, Allocator::Malloc, "cudaMalloc memory");
    let descriptors = match device.vmm {
        true => share(DESCRIPTORS, Allocator::Nccl, "ncclMemAlloc memory"),
        false => Check::new(Verdict::Skipped, DESCRIPTORS, "needs VMM"),
    };
    vec![plain, descriptors]
}
