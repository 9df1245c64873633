//! Builds `ncclMemAlloc` buffers as NCCL builds them.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::alloc::cache::Block;
use crate::base::error::{Error, Result};
use crate::driver::sys::{self, CUmemAllocationProp};
use crate::driver::vmm::{self, Physical, WholeAllocation};
use crate::driver::{Device, PAGE, devices, pointer};

const DESCRIPTOR: u32 = sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
const FABRIC: u32 = sys::CU_MEM_HANDLE_TYPE_FABRIC;

/// How blocks are made on one device.
pub struct Recipe {
    pub device: Device,
    rdma: bool,
    advertises_fabric: bool,
    refused_fabric: AtomicBool,
    granularity: usize,
    total_memory: usize,
    pub accessors: &'static [Device],
}

impl Recipe {
    pub fn for_device(device: Device) -> Result<Recipe> {
        let advertises_fabric = device.advertises_fabric()?;
        let mut recipe = Recipe {
            device,
            rdma: device
                .attribute(sys::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)?
                != 0,
            advertises_fabric,
            refused_fabric: AtomicBool::new(false),
            granularity: 1,
            total_memory: devices::get(device)?.total_memory,
            accessors: devices::accessors(device)?,
        };
        let properties = recipe.properties(advertises_fabric);
        recipe.granularity =
            vmm::granularity(&properties, sys::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED)?;
        Ok(recipe)
    }

    pub fn refused_fabric(&self) -> bool {
        self.refused_fabric.load(Relaxed)
    }

    fn properties(&self, fabric: bool) -> CUmemAllocationProp {
        let handle_types = DESCRIPTOR | if fabric { FABRIC } else { 0 };
        vmm::properties(self.device, handle_types, self.rdma)
    }

    /// Rounds a request up to a block's size. A size beyond the device's whole memory fails at once.
    #[inline]
    pub fn round(&self, requested: usize) -> Result<usize> {
        let size = match self.granularity {
            // The usual granularity is a constant here, and so needs no division.
            PAGE => requested.checked_next_multiple_of(PAGE),
            other => requested.checked_next_multiple_of(other),
        };
        size.filter(|&size| size <= self.total_memory)
            .ok_or_else(|| {
                let (device, total) = (self.device, self.total_memory);
                Error::OutOfMemory(format!(
                    "out of memory: {requested} bytes are more than the {total} of {device}"
                ))
            })
    }

    fn create_physical(&self, size: usize) -> Result<Physical> {
        if self.advertises_fabric && !self.refused_fabric() {
            match Physical::create(size, &self.properties(true)) {
                Err(error)
                    if matches!(
                        error.driver_code(),
                        Some(sys::CUDA_ERROR_NOT_PERMITTED | sys::CUDA_ERROR_NOT_SUPPORTED)
                    ) =>
                {
                    log::info!(
                        "{} refuses fabric handles ({error}); using descriptors",
                        self.device
                    );
                    self.refused_fabric.store(true, Relaxed);
                }
                outcome => return outcome,
            }
        }
        Physical::create(size, &self.properties(false))
    }

    pub fn create(&self, size: usize, requested: usize) -> Result<Block> {
        let physical = self.create_physical(size)?;
        let memory = WholeAllocation::map(physical, size, self.granularity, self.accessors)?;
        let base = memory.range().start;
        let driver_id = pointer::buffer_id(base)?.unwrap_or(0);
        let (device, handle) = (self.device, memory.into_handle());
        Ok(Block {
            base,
            size,
            requested,
            device,
            context: None,
            driver_id,
            handle,
        })
    }
}

/// Gives a block back to the driver, without waiting for any kernel. After a failure the block is intact.
pub fn release(block: &Block) -> Result<()> {
    WholeAllocation::release(block.range(), block.handle)
}
