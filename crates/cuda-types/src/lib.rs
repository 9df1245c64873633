//! The driver's constants and structs that gpumem uses, under `cuda.h`'s names.
//! Codes are plain integers: a newer driver returns values that no closed enum lists.
#![allow(non_camel_case_types, non_snake_case)]

pub const CUDA_SUCCESS: i32 = 0;
pub const CUDA_ERROR_INVALID_VALUE: i32 = 1;
pub const CUDA_ERROR_OUT_OF_MEMORY: i32 = 2;
pub const CUDA_ERROR_NOT_INITIALIZED: i32 = 3;
pub const CUDA_ERROR_DEINITIALIZED: i32 = 4;
pub const CUDA_ERROR_STUB_LIBRARY: i32 = 34;
pub const CUDA_ERROR_NO_DEVICE: i32 = 100;
pub const CUDA_ERROR_INVALID_CONTEXT: i32 = 201;
pub const CUDA_ERROR_MAP_FAILED: i32 = 205;
pub const CUDA_ERROR_ALREADY_MAPPED: i32 = 208;
pub const CUDA_ERROR_INVALID_HANDLE: i32 = 400;
pub const CUDA_ERROR_NOT_READY: i32 = 600;
pub const CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED: i32 = 704;
pub const CUDA_ERROR_PEER_ACCESS_NOT_ENABLED: i32 = 705;
pub const CUDA_ERROR_CONTEXT_IS_DESTROYED: i32 = 709;
pub const CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED: i32 = 712;
pub const CUDA_ERROR_NOT_PERMITTED: i32 = 800;
pub const CUDA_ERROR_NOT_SUPPORTED: i32 = 801;
pub const CUDA_ERROR_STREAM_CAPTURE_INVALIDATED: i32 = 901;
pub const CUDA_ERROR_STREAM_CAPTURE_IMPLICIT: i32 = 906;
pub const CUDA_ERROR_UNKNOWN: i32 = 999;

pub const CU_DEVICE_ATTRIBUTE_TEXTURE_ALIGNMENT: i32 = 14;
pub const CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS: i32 = 89;
pub const CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM: i32 = 91;
pub const CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: i32 = 102;
pub const CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: i32 = 110;
pub const CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: i32 = 115;
pub const CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED: i32 = 128;

pub const CU_MEM_ATTACH_GLOBAL: u32 = 1;
pub const CU_MEMHOSTALLOC_PORTABLE: u32 = 1;
pub const CU_MEMHOSTALLOC_DEVICEMAP: u32 = 2;

pub const CU_POINTER_ATTRIBUTE_CONTEXT: i32 = 1;
pub const CU_POINTER_ATTRIBUTE_MEMORY_TYPE: i32 = 2;
pub const CU_POINTER_ATTRIBUTE_DEVICE_POINTER: i32 = 3;
pub const CU_POINTER_ATTRIBUTE_HOST_POINTER: i32 = 4;
pub const CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: i32 = 6;
pub const CU_POINTER_ATTRIBUTE_BUFFER_ID: i32 = 7;
pub const CU_POINTER_ATTRIBUTE_IS_MANAGED: i32 = 8;
pub const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: i32 = 9;
pub const CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: i32 = 10;
pub const CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: i32 = 11;
pub const CU_POINTER_ATTRIBUTE_RANGE_SIZE: i32 = 12;
pub const CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES: i32 = 14;
pub const CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE: i32 = 17;
pub const CU_POINTER_ATTRIBUTE_MAPPING_SIZE: i32 = 18;
pub const CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR: i32 = 19;

pub const CU_MEMORYTYPE_HOST: u32 = 1;

pub const CU_MEM_ALLOCATION_TYPE_PINNED: i32 = 1;
pub const CU_MEM_LOCATION_TYPE_DEVICE: i32 = 1;
pub const CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR: u32 = 1;
pub const CU_MEM_HANDLE_TYPE_FABRIC: u32 = 8;
pub const CU_MEM_ACCESS_FLAGS_PROT_READWRITE: i32 = 3;
pub const CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES: i32 = 3;
pub const CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: i32 = 4;
pub const CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT: i32 = 5;
pub const CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH: i32 = 6;
pub const CU_MEMPOOL_ATTR_USED_MEM_CURRENT: i32 = 7;
pub const CU_MEMPOOL_ATTR_USED_MEM_HIGH: i32 = 8;

pub const CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT: i32 = 2;
pub const CU_GRAPH_NODE_TYPE_GRAPH: i32 = 4;
pub const CU_GRAPH_NODE_TYPE_MEM_ALLOC: i32 = 10;
pub const CU_GRAPH_NODE_TYPE_MEM_FREE: i32 = 11;

pub const CUDA_ARRAY3D_LAYERED: u32 = 0x01;
pub const CUDA_ARRAY3D_CUBEMAP: u32 = 0x04;
pub const CUDA_ARRAY3D_SPARSE: u32 = 0x40;
pub const CUDA_ARRAY3D_DEFERRED_MAPPING: u32 = 0x80;
pub const CU_AD_FORMAT_UNSIGNED_INT16: i32 = 0x02;
pub const CU_AD_FORMAT_UNSIGNED_INT32: i32 = 0x03;
pub const CU_AD_FORMAT_SIGNED_INT16: i32 = 0x09;
pub const CU_AD_FORMAT_SIGNED_INT32: i32 = 0x0a;
pub const CU_AD_FORMAT_HALF: i32 = 0x10;
pub const CU_AD_FORMAT_FLOAT: i32 = 0x20;
pub const CU_AD_FORMAT_UNORM_INT16X1: i32 = 0xc3;
pub const CU_AD_FORMAT_UNORM_INT16X4: i32 = 0xc5;
pub const CU_AD_FORMAT_SNORM_INT16X1: i32 = 0xc9;
pub const CU_AD_FORMAT_SNORM_INT16X4: i32 = 0xcb;
pub const CU_MEM_ALLOC_GRANULARITY_MINIMUM: i32 = 0;
pub const CU_MEM_ALLOC_GRANULARITY_RECOMMENDED: i32 = 1;
pub const CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS: u32 = 1;
pub const CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD: u32 = 1;

pub const CU_CTX_SYNC_MEMOPS: u32 = 0x80;
pub const CU_STREAM_NON_BLOCKING: u32 = 1;
pub const CU_STREAM_LEGACY: usize = 1;
pub const CU_STREAM_PER_THREAD: usize = 2;
pub const CU_STREAM_WAIT_VALUE_GEQ: u32 = 0;
pub const CU_EVENT_DISABLE_TIMING: u32 = 2;
pub const CU_STREAM_CAPTURE_MODE_GLOBAL: i32 = 0;
pub const CU_STREAM_CAPTURE_MODE_RELAXED: i32 = 2;
pub const CU_STREAM_CAPTURE_STATUS_NONE: i32 = 0;

#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct CUmemLocation {
    pub r#type: i32,
    pub id: i32,
}

#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct CUmemAllocationFlags {
    pub compressionType: u8,
    pub gpuDirectRDMACapable: u8,
    pub usage: u16,
    pub reserved: [u8; 4],
}

#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub struct CUmemAllocationProp {
    pub r#type: i32,
    pub requestedHandleTypes: u32,
    pub location: CUmemLocation,
    pub win32HandleMetaData: usize,
    pub allocFlags: CUmemAllocationFlags,
}

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub struct CUmemAccessDesc {
    pub location: CUmemLocation,
    pub flags: i32,
}

#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CUipcMemHandle {
    pub reserved: [u8; 64],
}

#[repr(C)]
#[derive(Default)]
pub struct CUmemPoolProps {
    pub allocType: i32,
    pub handleTypes: u32,
    pub location: CUmemLocation,
    /// Its fields differ between CUDA versions. The second word is `maxSize`, or else reserved.
    pub rest: [u64; 9],
}

/// Opaque and 64 bytes long, like the IPC handle.
pub type CUmemFabricHandle = [u8; 64];
pub type CUmemPoolPtrExportData = [u8; 64];
pub type CUuuid = [u8; 16];

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CUDA_MEMCPY2D {
    before_source: [usize; 4],
    pub srcDevice: usize,
    before_target: [usize; 6],
    pub dstDevice: usize,
    after_target: [usize; 4],
}

/// `CUDA_MEMCPY3D_PEER` has the same size, and these fields at the same places.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct CUDA_MEMCPY3D {
    before_source: [usize; 6],
    pub srcDevice: usize,
    before_target: [usize; 10],
    pub dstDevice: usize,
    after_target: [usize; 7],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CUDA_ARRAY_DESCRIPTOR {
    pub Width: usize,
    pub Height: usize,
    pub Format: i32,
    pub NumChannels: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct CUDA_ARRAY3D_DESCRIPTOR {
    pub Width: usize,
    pub Height: usize,
    pub Depth: usize,
    pub Format: i32,
    pub NumChannels: u32,
    pub Flags: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct CUDA_MEM_ALLOC_NODE_PARAMS {
    pub poolProps: CUmemPoolProps,
    access: [usize; 2],
    pub bytesize: usize,
    pub dptr: usize,
}
