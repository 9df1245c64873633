//! Stream-ordered allocation.

use std::ffi::c_void;

use super::loader::{entry_points, log_failed_release, output};
use super::sharing::Pool;
use super::stream::StreamRef;
use super::{Device, sys};
use crate::error::Result;

entry_points! { unobserved;
    fn cuMemPoolCreate(pool: &mut usize, properties: &sys::CUmemPoolProps);
    unsafe fn cuMemPoolSetAttribute(pool: Pool, attribute: i32, value: *const c_void);
}

// The memory is the program's, so the registry and the free hooks must see it come and go.
entry_points! { observed;
    fn cuMemAllocFromPoolAsync(address: &mut usize, size: usize, pool: Pool, stream: StreamRef);
    fn cuMemFreeAsync(address: usize, stream: StreamRef);
}

impl Pool {
    /// Only `device` can reach its memory, which cannot be exported. It never makes one stream
    /// wait for another in order to reuse memory.
    pub fn private(device: Device) -> Result<Pool> {
        let properties = sys::CUmemPoolProps {
            allocType: sys::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: sys::CUmemLocation {
                r#type: sys::CU_MEM_LOCATION_TYPE_DEVICE,
                id: device.0,
            },
            ..sys::CUmemPoolProps::default()
        };
        let pool = Pool(output(|pool| cuMemPoolCreate(pool, &properties))?);
        pool.forbid_waits()
            .inspect_err(|_| log_failed_release(pool.destroy()))?;
        Ok(pool)
    }

    fn forbid_waits(self) -> Result<()> {
        let (attribute, off) = (sys::CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0i32);
        // SAFETY: this attribute's value is an `int`.
        match unsafe { cuMemPoolSetAttribute(self, attribute, (&raw const off).cast()) } {
            // A driver without the policy has none to turn off.
            Err(error) if error.driver_code() == Some(sys::CUDA_ERROR_NOT_SUPPORTED) => Ok(()),
            outcome => outcome,
        }
    }

    pub fn allocate(self, size: usize, stream: StreamRef) -> Result<usize> {
        output(|address| cuMemAllocFromPoolAsync(address, size, self, stream))
    }
}

impl StreamRef {
    pub fn free(self, address: usize) -> Result<()> {
        cuMemFreeAsync(address, self)
    }
}
