//! Stream-ordered allocation.

use std::ffi::c_void;

use super::api::{cuMemPoolCreate, cuMemPoolGetAttribute, cuMemPoolSetAttribute};
use super::stream::RelaxedCapture;
use super::vmm::location;
use super::{Device, Pool, StreamRef, sys};
use crate::base::error::Result;
// These calls are observed: the memory is the program's, so the registry and the hooks must follow it.
use super::api::observed::{cuMemAllocFromPoolAsync, cuMemFreeAsync};
use super::loader::{entry_points, log_failed_release, output};

entry_points! { unobserved;
    fn cuDeviceGetDefaultMemPool(pool: &mut Pool, device: Device);
    fn cuMemPoolGetAccess(flags: &mut i32, pool: Pool, location: &sys::CUmemLocation);
}

// This call is never intercepted, so the warm path need not pay for hiding it.
entry_points! { observed;
    fn cuDeviceGetMemPool(pool: &mut Pool, device: Device);
}

impl Pool {
    /// Creates a pool whose memory only `device` can reach, and which cannot be exported. The pool never
    /// makes one stream wait for another in order to reuse memory.
    pub fn private(device: Device) -> Result<Pool> {
        let properties = sys::CUmemPoolProps {
            allocType: sys::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: location(device),
            ..sys::CUmemPoolProps::default()
        };
        // SAFETY: the properties are valid for the call.
        let pool = output(|pool| unsafe { cuMemPoolCreate(pool, &raw const properties) })?;
        pool.forbid_waits()
            .inspect_err(|_| log_failed_release(pool.destroy()))?;
        Ok(pool)
    }

    fn forbid_waits(self) -> Result<()> {
        let (attribute, off) = (sys::CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0i32);
        // SAFETY: this attribute's value is an `int`.
        match unsafe { cuMemPoolSetAttribute(self, attribute, (&raw const off).cast::<c_void>()) } {
            // A driver without the policy has none to turn off.
            Err(error) if error.driver_code() == Some(sys::CUDA_ERROR_NOT_SUPPORTED) => Ok(()),
            outcome => outcome,
        }
    }

    pub fn default_of(device: Device) -> Result<Pool> {
        output(|pool| cuDeviceGetDefaultMemPool(pool, device))
    }

    #[inline]
    pub fn current_of(device: Device) -> Result<Pool> {
        output(|pool| cuDeviceGetMemPool(pool, device))
    }

    /// Reads an attribute into a `u64`. No value is larger, and both architectures are little-endian.
    pub fn attribute(self, attribute: i32) -> Result<u64> {
        let _relaxed = RelaxedCapture::enter()?;
        output(|value| cuMemPoolGetAttribute(self, attribute, value))
    }

    pub fn release_threshold(self) -> Result<usize> {
        Ok(self.attribute(sys::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)? as usize)
    }

    /// Whether one stream may be made to wait for another in order to reuse memory.
    pub fn allows_waits(self) -> Result<bool> {
        Ok(self.attribute(sys::CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES)? != 0)
    }

    pub fn is_accessible_from(self, device: Device) -> Result<bool> {
        let _relaxed = RelaxedCapture::enter()?;
        Ok(output(|flags| cuMemPoolGetAccess(flags, self, &location(device)))? != 0)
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
