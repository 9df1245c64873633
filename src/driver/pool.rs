//! Stream-ordered allocation, and what it needs to know about streams.

use std::ffi::c_void;

use super::loader::{entry_points, log_failed_release, output};
use super::sharing::Pool;
use super::stream::{Event, StreamRef};
use super::{Context, Device, sys};
use crate::error::{Error, Result};

const CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES: i32 = 3;
const CUDA_ERROR_INVALID_CONTEXT: i32 = 201;
const CUDA_ERROR_CONTEXT_IS_DESTROYED: i32 = 709;

entry_points! { unobserved;
    unsafe fn cuMemPoolCreate(pool: &mut usize, properties: *const c_void);
    unsafe fn cuMemPoolSetAttribute(pool: Pool, attribute: i32, value: *const c_void);
    fn cuStreamGetCtx(stream: StreamRef, context: &mut usize);
    fn cuStreamGetId(stream: StreamRef, id: &mut u64);
    fn cuStreamWaitEvent(stream: StreamRef, event: usize, flags: u32);
    fn cuCtxGetId(context: Context, id: &mut u64);
}

// The memory is the program's, so the registry and the free hooks must see it come and go.
entry_points! { observed;
    fn cuMemAllocFromPoolAsync(address: &mut usize, size: usize, pool: Pool, stream: StreamRef);
    fn cuMemFreeAsync(address: usize, stream: StreamRef);
}

/// The C suite checks this layout against `cuda.h`.
#[repr(C)]
#[derive(Default)]
struct CUmemPoolProps {
    alloc_type: i32,
    handle_types: u32,
    location: sys::CUmemLocation,
    unused: [u64; 9],
}

const _: () = assert!(size_of::<CUmemPoolProps>() == 88);

impl Pool {
    /// Only `device` can reach its memory, which cannot be exported. It never makes one stream
    /// wait for another in order to reuse memory.
    pub fn private(device: Device) -> Result<Pool> {
        let properties = CUmemPoolProps {
            alloc_type: sys::CU_MEM_ALLOCATION_TYPE_PINNED,
            location: sys::CUmemLocation {
                r#type: sys::CU_MEM_LOCATION_TYPE_DEVICE,
                id: device.0,
            },
            ..CUmemPoolProps::default()
        };
        // SAFETY: the struct has the driver's layout, and outlives the call.
        let pool = output(|pool| unsafe { cuMemPoolCreate(pool, (&raw const properties).cast()) });
        let pool = Pool(pool?);
        pool.forbid_waits()
            .inspect_err(|_| log_failed_release(pool.destroy()))?;
        Ok(pool)
    }

    fn forbid_waits(self) -> Result<()> {
        let (attribute, off) = (CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0i32);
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
    /// Whether it stands for a stream of whichever context is current.
    pub fn is_default(self) -> bool {
        [0, sys::CU_STREAM_LEGACY, sys::CU_STREAM_PER_THREAD].contains(&self.0)
    }

    pub fn free(self, address: usize) -> Result<()> {
        cuMemFreeAsync(address, self)
    }

    pub fn context(self) -> Result<Context> {
        output(|context| cuStreamGetCtx(self, context)).map(Context)
    }

    /// Unlike the handle it is never reused, and it tells the threads' default streams apart.
    pub fn id(self) -> Result<u64> {
        output(|id| cuStreamGetId(self, id))
    }

    pub fn wait_for(self, event: &Event) -> Result<()> {
        cuStreamWaitEvent(self, event.handle(), 0)
    }
}

impl Context {
    /// Unlike the handle, it changes when a primary context is reset. `None` once it has ended.
    pub fn unique_id(self) -> Result<Option<u64>> {
        match output(|id| cuCtxGetId(self, id)) {
            Err(Error::Driver {
                code: CUDA_ERROR_INVALID_CONTEXT | CUDA_ERROR_CONTEXT_IS_DESTROYED,
                ..
            }) => Ok(None),
            id => id.map(Some),
        }
    }
}
