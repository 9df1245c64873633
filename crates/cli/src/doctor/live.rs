//! The checks that use gpumem on a device.

use anyhow::ensure;

use super::check::{Check, Verdict};
use super::devices::Device;
use super::driver::LOOK_AT_THE_GPU;
use super::native::{Core, Driver};
use super::sharing::{Allocator, BUFFER_BYTES, Peer};

pub const ALLOCATION: &str = "ncclMemAlloc";
pub const TWO_PROCESSES: &str = "two processes";
pub const DESCRIPTORS: &str = "descriptors";

/// Checks that a block from `ncclMemAlloc` can be written, read and freed. A context must be current.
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

/// Checks that a second process can map `cudaMalloc` and `ncclMemAlloc` memory of `device`, whose
/// context must be current.
pub fn sharing(driver: Driver, core: Core, device: &Device) -> Vec<Check> {
    // Under MPS an exclusive device does take a second process, so the peer is started in any case.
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
