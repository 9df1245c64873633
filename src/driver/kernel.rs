//! Modules, their functions, context limits and tensor maps.
#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{CStr, c_void};

// These calls are observed: they take device memory, for which caches give way, or end a module's variables.
use super::api::observed::{cuCtxSetLimit, cuModuleGetFunction, cuModuleLoadData, cuModuleUnload};
use super::loader::{entry_points, log_failed_release, output};
use crate::base::error::Result;

pub const CU_DEVICE_ATTRIBUTE_WARP_SIZE: i32 = 10;
pub const CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: i32 = 12;
pub const CU_DEVICE_ATTRIBUTE_CLOCK_RATE: i32 = 13;
pub const CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: i32 = 16;
pub const CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: i32 = 36;
pub const CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: i32 = 37;
pub const CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: i32 = 97;

pub const CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: i32 = 0;
pub const CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: i32 = 1;
pub const CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: i32 = 3;
pub const CU_FUNC_ATTRIBUTE_NUM_REGS: i32 = 4;
pub const CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: i32 = 8;
pub const CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED: i32 = 14;
pub const CU_FUNC_CACHE_PREFER_SHARED: i32 = 1;
pub const CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: i32 = 4;
pub const CU_LIMIT_PRINTF_FIFO_SIZE: i32 = 1;
pub const CUDA_ERROR_NOT_FOUND: i32 = 500;

pub const CU_TENSOR_MAP_DATA_TYPE_UINT8: i32 = 0;
pub const CU_TENSOR_MAP_DATA_TYPE_UINT16: i32 = 1;
pub const CU_TENSOR_MAP_DATA_TYPE_UINT32: i32 = 2;
pub const CU_TENSOR_MAP_INTERLEAVE_NONE: i32 = 0;
pub const CU_TENSOR_MAP_SWIZZLE_NONE: i32 = 0;
pub const CU_TENSOR_MAP_SWIZZLE_32B: i32 = 1;
pub const CU_TENSOR_MAP_SWIZZLE_64B: i32 = 2;
pub const CU_TENSOR_MAP_SWIZZLE_128B: i32 = 3;
pub const CU_TENSOR_MAP_L2_PROMOTION_NONE: i32 = 0;
pub const CU_TENSOR_MAP_L2_PROMOTION_L2_128B: i32 = 2;
pub const CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE: i32 = 0;

#[repr(C, align(8))]
struct CUlaunchAttribute {
    id: i32,
    pad: [u8; 4],
    value: [u32; 16],
}

#[repr(C)]
struct CUlaunchConfig<'a> {
    gridDim: [u32; 3],
    blockDim: [u32; 3],
    sharedMemBytes: u32,
    hStream: usize,
    attrs: &'a CUlaunchAttribute,
    numAttrs: u32,
}

#[repr(C, align(128))]
#[derive(Debug, Clone, Copy)]
pub struct CUtensorMap(pub [u8; 128]);

entry_points! { unobserved;
    fn cuFuncGetAttribute(value: &mut i32, attribute: i32, function: KernelFunction);
    fn cuFuncSetAttribute(function: KernelFunction, attribute: i32, value: i32);
    fn cuFuncSetCacheConfig(function: KernelFunction, preference: i32);
    unsafe fn cuOccupancyMaxActiveClusters(count: &mut i32, function: KernelFunction, config: *const c_void);
    fn cuCtxGetLimit(value: &mut usize, limit: i32);
    fn cuTensorMapEncodeTiled(
        map: &mut [u8; 128], data_type: i32, rank: u32, address: usize,
        extents: &[u64; 2], strides: &[u64; 1], tile: &[u32; 2], steps: &[u32; 2],
        interleave: i32, swizzle: i32, promotion: i32, fill: i32,
    );
}

/// A loaded module, which is unloaded when this value is dropped.
#[derive(Debug)]
pub struct Module(usize);

impl Module {
    /// Loads `image` into the current context.
    ///
    /// # Safety
    /// The driver takes no length: `image` holds all that its headers name, or ends with a NUL.
    pub unsafe fn load(image: &[u64]) -> Result<Module> {
        // SAFETY: the caller vouches for the image.
        output(|module| unsafe { cuModuleLoadData(module, image.as_ptr() as usize) }).map(Module)
    }

    pub fn function(&self, name: &CStr) -> Result<KernelFunction> {
        // SAFETY: the name is a C string.
        output(|function| unsafe { cuModuleGetFunction(function, self.0, name.as_ptr()) })
            .map(KernelFunction)
    }

    /// Gives the module's handle, and leaves the module loaded until [`Module::unload`].
    pub fn into_handle(self) -> usize {
        std::mem::ManuallyDrop::new(self).0
    }

    pub fn unload(handle: usize) -> Result<()> {
        cuModuleUnload(handle)
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        log_failed_release(Module::unload(self.0));
    }
}

#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct KernelFunction(pub usize);

impl KernelFunction {
    pub fn attribute(self, attribute: i32) -> Result<i32> {
        output(|value| cuFuncGetAttribute(value, attribute, self))
    }

    pub fn set_attribute(self, attribute: i32, value: i32) -> Result<()> {
        cuFuncSetAttribute(self, attribute, value)
    }

    pub fn prefer_shared_memory(self) -> Result<()> {
        cuFuncSetCacheConfig(self, CU_FUNC_CACHE_PREFER_SHARED)
    }

    /// How many clusters of that shape, with blocks of `threads`, the device runs at once.
    pub fn max_active_clusters(self, cluster: [u32; 3], threads: u32, shared: u32) -> Result<i32> {
        let mut shape = CUlaunchAttribute {
            id: CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
            pad: [0; 4],
            value: [0; 16],
        };
        shape.value[..3].copy_from_slice(&cluster);
        let config = CUlaunchConfig {
            gridDim: cluster,
            blockDim: [threads, 1, 1],
            sharedMemBytes: shared,
            hStream: 0,
            attrs: &shape,
            numAttrs: 1,
        };
        let config = (&raw const config).cast();
        // SAFETY: it points to a launch configuration with its one attribute.
        output(|count| unsafe { cuOccupancyMaxActiveClusters(count, self, config) })
    }
}

/// Sets the size of the current context's buffer for `printf` in kernels.
pub fn set_printf_fifo_size(size: usize) -> Result<()> {
    // Once a kernel has printed, the driver refuses even the size that it already has.
    if output(|value| cuCtxGetLimit(value, CU_LIMIT_PRINTF_FIFO_SIZE))? == size {
        return Ok(());
    }
    cuCtxSetLimit(CU_LIMIT_PRINTF_FIFO_SIZE, size)
}

/// A dense tensor of one or two dimensions, and the tile that one copy moves, innermost dimension first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tiling {
    pub address: usize,
    pub data_type: i32,
    pub is_matrix: bool,
    pub extents: [u64; 2],
    pub row_bytes: u64,
    pub tile: [u32; 2],
    pub swizzle: i32,
    pub promotion: i32,
}

impl Tiling {
    /// Has the driver encode the descriptor. A context must be current.
    pub fn encode(&self) -> Result<CUtensorMap> {
        let mut map = CUtensorMap([0; 128]);
        cuTensorMapEncodeTiled(
            &mut map.0,
            self.data_type,
            1 + u32::from(self.is_matrix),
            self.address,
            &self.extents,
            &[self.row_bytes],
            &self.tile,
            &[1, 1],
            CU_TENSOR_MAP_INTERLEAVE_NONE,
            self.swizzle,
            self.promotion,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )?;
        Ok(map)
    }
}
