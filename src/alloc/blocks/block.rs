//! One `ncclMemAlloc` buffer, built as NCCL builds it.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::alloc::shelf::Item;
use crate::driver::sys::{self, CUmemAllocationProp};
use crate::driver::vmm::{self, Physical, WholeAllocation};
use crate::driver::{Device, pointer};
use crate::error::{Error, Result};
use crate::events::{Operation, Source, Timer};
use crate::ipc::exports;
use crate::{devices, registry};

const DESCRIPTOR: u32 = sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
const DESCRIPTOR_AND_FABRIC: u32 = DESCRIPTOR | sys::CU_MEM_HANDLE_TYPE_FABRIC;

/// How blocks are made on one device.
pub struct Recipe {
    device: Device,
    rdma: bool,
    advertises_fabric: bool,
    refused_fabric: AtomicBool,
    granularity: usize,
    total_memory: usize,
    pub accessors: &'static [Device],
}

impl Recipe {
    pub fn for_device(device: Device) -> Result<Recipe> {
        let advertises_fabric =
            match device.attribute(sys::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED) {
                // A driver from before CUDA 12.3 does not know the attribute.
                Err(error) if error.driver_code() == Some(sys::CUDA_ERROR_INVALID_VALUE) => false,
                answer => answer? != 0,
            };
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
        vmm::properties(
            self.device,
            if fabric {
                DESCRIPTOR_AND_FABRIC
            } else {
                DESCRIPTOR
            },
            self.rdma,
        )
    }

    /// Refuses at once what no flush of the caches could make room for.
    #[inline]
    pub fn round(&self, requested: usize) -> Result<usize> {
        let size = requested.checked_next_multiple_of(self.granularity);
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

    pub fn create(&self, size: usize) -> Result<Block> {
        let physical = self.create_physical(size)?;
        let memory = WholeAllocation::map(physical, size, self.granularity, self.accessors)?;
        let buffer_id = pointer::buffer_id(memory.range().start)?;
        Ok(Block(Box::new(Parts {
            memory,
            device: self.device,
            buffer_id,
            is_reusable: true,
        })))
    }
}

/// Boxed, so that passing it between a caller and the background thread moves one word between cores.
pub struct Block(Box<Parts>);

struct Parts {
    memory: WholeAllocation,
    device: Device,
    buffer_id: Option<u64>,
    is_reusable: bool,
}

impl Block {
    #[inline]
    pub fn range(&self) -> Range<usize> {
        self.0.memory.range()
    }

    #[inline]
    pub fn device(&self) -> Device {
        self.0.device
    }

    #[inline]
    pub fn is_reusable(&self) -> bool {
        self.0.is_reusable
    }

    pub fn never_reuse(&mut self) {
        self.0.is_reusable = false;
    }

    /// Asks the driver: stock `pncclMemFree` may have freed it unseen.
    pub fn still_exists(&self) -> Result<bool> {
        Ok(pointer::buffer_id(self.range().start)? == self.0.buffer_id)
    }

    /// Gives the memory back, without waiting for kernels. `operation` is for the trace.
    pub fn release(self, operation: Operation) {
        let range = self.range();
        Timer::UNTIMED.record(operation, Source::Nccl, self.0.device, &range, range.len());
        exports::release(&range);
        registry::departing(range, || drop(self));
    }

    /// Somebody else is taking it apart.
    pub fn abandon(self, operation: Operation) {
        Timer::UNTIMED.record(
            operation,
            Source::Nccl,
            self.0.device,
            &self.range(),
            self.size(),
        );
        std::mem::forget(self.0.memory);
    }
}

impl Item for Block {
    type Key = usize;

    #[inline]
    fn key(&self) -> usize {
        self.size()
    }

    #[inline]
    fn size(&self) -> usize {
        self.range().len()
    }
}
