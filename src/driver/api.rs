//! The entry points that gpumem intercepts. One declaration serves both directions.
//!
//! Each name is a function that calls the driver unseen by the interception, a function of the same
//! name in [`observed`] that the interception sees as the program's own call, and a type: the tuple
//! of arguments that a handler receives. Opaque handles, and structs that gpumem only passes on, are
//! `usize`.
#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_void};

use super::handles::{Context, Device, Pool, StreamRef};
use super::sys::{
    CUDA_ARRAY_DESCRIPTOR, CUDA_ARRAY3D_DESCRIPTOR, CUDA_MEM_ALLOC_NODE_PARAMS, CUDA_MEMCPY2D,
    CUDA_MEMCPY3D, CUipcMemHandle, CUmemAccessDesc, CUmemAllocationProp, CUmemLocation,
    CUmemPoolProps, CUmemPoolPtrExportData,
};

/// A place that the driver writes to. The program may pass NULL, or an unaligned address.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Clone for Out<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Out<T> {}

impl<T> Out<T> {
    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Gives `None` for NULL.
    ///
    /// # Safety
    /// The driver has written there during the call that is still being handled.
    #[inline(always)]
    pub unsafe fn read(self) -> Option<T> {
        // SAFETY: the caller's promise.
        (!self.is_null()).then(|| unsafe { self.0.read_unaligned() })
    }

    /// Does nothing for NULL.
    ///
    /// # Safety
    /// The call that passed it is still being handled.
    #[inline(always)]
    pub unsafe fn write(self, value: T) {
        if !self.is_null() {
            // SAFETY: the program gave this place for a result of this type.
            unsafe { self.0.write_unaligned(value) };
        }
    }
}

/// What a caller may pass for a parameter of type `T`.
pub trait Argument<T> {
    /// # Safety
    /// The result is not used once `self`'s borrow would have ended.
    unsafe fn into_parameter(self) -> T;
}

impl<T> Argument<T> for T {
    #[inline(always)]
    unsafe fn into_parameter(self) -> T {
        self
    }
}

impl<T> Argument<Out<T>> for &mut T {
    #[inline(always)]
    unsafe fn into_parameter(self) -> Out<T> {
        Out(self)
    }
}

/// Names that are joined by `|` share a signature. `safe` asserts that no argument can break
/// the host's memory safety. `handled` makes only the type, for a function that gpumem never calls.
macro_rules! intercepted {
    ($($word:ident $($name:ident)|+: $parameters:tt;)*) => {
        $($(intercepted!(@type $name $parameters);)+)*
        $($(intercepted!(@function unobserved $word $name $parameters);)+)*

        pub mod observed {
            use super::*;
            $($(intercepted!(@function observed $word $name $parameters);)+)*
        }
    };
    (@type $name:ident ($($parameter:ident: $type:ty),* $(,)?)) => {
        pub type $name = ($($type,)*);
    };
    (@function $mode:ident handled $name:ident $parameters:tt) => {};
    (@function $mode:ident safe $name:ident $parameters:tt) => {
        intercepted!(@wrapper $mode [] $name $parameters);
    };
    (@function $mode:ident unsafe $name:ident $parameters:tt) => {
        intercepted!(@wrapper $mode [unsafe] $name $parameters);
    };
    (@wrapper $mode:ident [$($unsafe:tt)?] $name:ident ($($parameter:ident: $type:ty),* $(,)?)) => {
        #[allow(non_snake_case, dead_code)]
        #[inline]
        pub $($unsafe)? fn $name($($parameter: impl Argument<$type>),*) -> crate::base::error::Result<()> {
            crate::driver::loader::entry_points! { $mode; unsafe fn $name($($parameter: $type),*); }
            // SAFETY: the borrows outlast the call, and the declaration vouches for the rest.
            unsafe { $name($($parameter.into_parameter()),*) }
        }
    };
}

intercepted! {
    safe cuInit: (flags: u32);

    safe cuMemAlloc_v2: (address: Out<usize>, size: usize);
    handled cuMemAllocPitch_v2: (address: Out<usize>, pitch: Out<usize>, width: usize, height: usize, element: u32);
    safe cuMemAllocManaged: (address: Out<usize>, size: usize, flags: u32);
    handled cuMemAdvise: (address: usize, size: usize, advice: i32, device: Device);
    handled cuMemAdvise_v2: (address: usize, size: usize, advice: i32, location: CUmemLocation);
    handled cuStreamAttachMemAsync | cuStreamAttachMemAsync_ptsz: (stream: StreamRef, address: usize, size: usize, flags: u32);
    handled cuMemAllocAsync | cuMemAllocAsync_ptsz: (address: Out<usize>, size: usize, stream: StreamRef);
    safe cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz: (address: Out<usize>, size: usize, pool: Pool, stream: StreamRef);
    safe cuMemFree_v2: (address: usize);
    safe cuMemFreeAsync | cuMemFreeAsync_ptsz: (address: usize, stream: StreamRef);
    safe cuMemGetInfo_v2: (free: Out<usize>, total: Out<usize>);

    safe cuMemHostAlloc: (address: Out<usize>, size: usize, flags: u32);
    handled cuMemAllocHost_v2: (address: Out<usize>, size: usize);
    safe cuMemHostRegister | cuMemHostRegister_v2: (address: usize, size: usize, flags: u32);
    safe cuMemFreeHost | cuMemHostUnregister: (address: usize);

    safe cuIpcGetMemHandle: (handle: Out<CUipcMemHandle>, address: usize);
    safe cuIpcOpenMemHandle | cuIpcOpenMemHandle_v2: (address: Out<usize>, handle: CUipcMemHandle, flags: u32);
    safe cuIpcCloseMemHandle: (address: usize);
    handled cuMemGetAddressRange_v2: (base: Out<usize>, size: Out<usize>, address: usize);
    handled cuMemGetHandleForAddressRange: (fd: Out<i32>, address: usize, size: usize, kind: u32, flags: u64);
    unsafe cuPointerGetAttribute: (value: *mut c_void, name: i32, address: usize);
    unsafe cuPointerGetAttributes: (count: u32, names: *const i32, values: *const *mut c_void, address: usize);
    unsafe cuPointerSetAttribute: (value: *const c_void, name: i32, address: usize);
    handled cuExternalMemoryGetMappedBuffer: (address: Out<usize>, memory: usize, description: usize);
    safe cuMemPoolImportPointer: (address: Out<usize>, pool: Pool, data: Out<CUmemPoolPtrExportData>);
    unsafe cuMemPoolCreate: (pool: Out<Pool>, properties: *const CUmemPoolProps);
    safe cuMemPoolDestroy: (pool: Pool);
    handled cuMemPoolTrimTo: (pool: Pool, keep: usize);
    unsafe cuMemPoolSetAttribute: (pool: Pool, attribute: i32, value: *const c_void);
    safe cuMemPoolGetAttribute: (pool: Pool, attribute: i32, value: Out<u64>);
    unsafe cuMemPoolSetAccess: (pool: Pool, access: *const CUmemAccessDesc, count: usize);

    unsafe cuMemCreate: (handle: Out<u64>, size: usize, properties: *const CUmemAllocationProp, flags: u64);
    unsafe cuMemImportFromShareableHandle: (handle: Out<u64>, shared: usize, kind: u32);
    safe cuMemRetainAllocationHandle: (handle: Out<u64>, address: usize);
    safe cuMemRelease: (handle: u64);
    handled cuMemGetAllocationPropertiesFromHandle: (properties: Out<CUmemAllocationProp>, handle: u64);
    safe cuMemAddressReserve: (base: Out<usize>, size: usize, alignment: usize, wanted: usize, flags: u64);
    safe cuMemAddressFree: (base: usize, size: usize);
    safe cuMemMap: (base: usize, size: usize, offset: usize, handle: u64, flags: u64);
    safe cuMemUnmap: (base: usize, size: usize);
    unsafe cuMemSetAccess: (base: usize, size: usize, access: *const CUmemAccessDesc, count: usize);
    unsafe cuMemExportToShareableHandle: (shared: *mut c_void, handle: u64, kind: u32, flags: u64);
    handled cuMemMapArrayAsync | cuMemMapArrayAsync_ptsz: (mappings: usize, count: u32, stream: StreamRef);
    handled cuMulticastBindMem: (group: u64, offset: usize, handle: u64, handle_offset: usize, size: usize, flags: u64);
    handled cuMulticastBindMem_v2: (group: u64, device: Device, offset: usize, handle: u64, handle_offset: usize, size: usize, flags: u64);
    handled cuLogicalEndpointBindMem: (endpoint: u32, device: Device, offset: usize, handle: u64, handle_offset: usize, size: usize, flags: u64);
    handled cuMulticastBindAddr: (group: u64, offset: usize, address: usize, size: usize, flags: u64);
    handled cuMulticastBindAddr_v2: (group: u64, device: Device, offset: usize, address: usize, size: usize, flags: u64);
    handled cuLogicalEndpointBindAddr: (endpoint: u32, device: Device, offset: usize, address: usize, size: usize, flags: u64);

    handled cuModuleLoad | cuModuleLoadFatBinary: (module: Out<usize>, source: usize);
    unsafe cuModuleLoadData: (module: Out<usize>, image: usize);
    handled cuModuleLoadDataEx: (module: Out<usize>, image: usize, count: u32, options: usize, values: usize);
    safe cuModuleUnload: (module: usize);
    unsafe cuModuleGetFunction: (function: Out<usize>, module: usize, name: *const c_char);
    handled cuModuleGetGlobal_v2 | cuLibraryGetGlobal | cuLibraryGetManaged: (
        address: Out<usize>, size: Out<usize>, module: usize, name: *const c_char,
    );
    handled cuLibraryGetKernel: (kernel: Out<usize>, library: usize, name: *const c_char);
    handled cuLibraryGetModule | cuKernelGetFunction: (found: Out<usize>, of: usize);
    handled cuLibraryLoadData | cuLibraryLoadFromFile: (
        library: Out<usize>, source: usize, jit_options: usize, jit_values: usize, jit_count: u32,
        options: usize, values: usize, count: u32,
    );
    handled cuKernelGetAttribute: (value: Out<i32>, attribute: i32, kernel: usize, device: Device);
    handled cuOccupancyMaxActiveBlocksPerMultiprocessor: (count: Out<i32>, function: usize, threads: i32, shared: usize);
    handled cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags: (
        count: Out<i32>, function: usize, threads: i32, shared: usize, flags: u32,
    );
    handled cuLibraryUnload: (library: usize);
    handled cuGraphicsResourceGetMappedPointer_v2: (address: Out<usize>, size: Out<usize>, resource: usize);
    handled cuGraphicsUnmapResources | cuGraphicsUnmapResources_ptsz: (count: u32, resources: usize, stream: StreamRef);

    handled cuGraphAddMemAllocNode: (
        node: Out<usize>, graph: usize, after: usize, count: usize, parameters: Out<CUDA_MEM_ALLOC_NODE_PARAMS>,
    );
    handled cuGraphAddMemFreeNode: (node: Out<usize>, graph: usize, after: usize, count: usize, address: usize);
    handled cuGraphAddNode: (node: Out<usize>, graph: usize, after: usize, count: usize, parameters: usize);
    handled cuGraphAddNode_v2 | cuGraphAddNode_v3: (
        node: Out<usize>, graph: usize, after: usize, edges: usize, count: usize, parameters: usize,
    );
    handled cuGraphExecUpdate: (executable: usize, graph: usize, failed_node: usize, result: usize);
    handled cuGraphExecUpdate_v2: (executable: usize, graph: usize, result: usize);
    handled cuGraphExecDestroy: (executable: usize);
    handled cuGraphInstantiate | cuGraphInstantiate_v2: (
        executable: Out<usize>, graph: usize, failed_node: usize, log: usize, log_size: usize,
    );
    handled cuGraphInstantiateWithFlags: (executable: Out<usize>, graph: usize, flags: u64);
    handled cuGraphInstantiateWithParams | cuGraphInstantiateWithParams_ptsz: (executable: Out<usize>, graph: usize, parameters: usize);
    handled cuGraphUpload | cuGraphUpload_ptsz | cuGraphLaunch | cuGraphLaunch_ptsz: (executable: usize, stream: StreamRef);

    handled cuStreamBeginCapture | cuStreamBeginCapture_ptsz: (stream: StreamRef);
    safe cuStreamBeginCapture_v2 | cuStreamBeginCapture_v2_ptsz: (stream: StreamRef, mode: i32);
    handled cuStreamBeginCaptureToGraph | cuStreamBeginCaptureToGraph_ptsz: (
        stream: StreamRef, graph: usize, after: usize, edges: usize, count: usize, mode: i32,
    );
    handled cuStreamBeginRecaptureToGraph | cuStreamBeginRecaptureToGraph_ptsz: (
        stream: StreamRef, mode: i32, graph: usize, callback: usize, user: usize,
    );
    handled cuStreamBeginCaptureToCig | cuStreamBeginCaptureToCig_ptsz: (stream: StreamRef, parameters: usize);
    safe cuStreamEndCapture | cuStreamEndCapture_ptsz: (stream: StreamRef, graph: Out<usize>);
    handled cuStreamEndCaptureToCig | cuStreamEndCaptureToCig_ptsz: (stream: StreamRef);
    safe cuStreamCreate: (stream: Out<usize>, flags: u32);
    handled cuStreamCreateWithPriority: (stream: Out<usize>, flags: u32, priority: i32);
    safe cuStreamSynchronize | cuStreamSynchronize_ptsz: (stream: StreamRef);
    safe cuEventSynchronize: (event: usize);
    safe cuStreamDestroy | cuStreamDestroy_v2: (stream: StreamRef);

    handled cuCtxCreate | cuCtxCreate_v2: (context: Out<Context>, flags: u32, device: Device);
    handled cuCtxCreate_v3: (context: Out<Context>, affinities: usize, count: i32, flags: u32, device: Device);
    handled cuCtxCreate_v4: (context: Out<Context>, parameters: usize, flags: u32, device: Device);
    handled cuCtxDestroy | cuCtxDestroy_v2 | cuCtxDetach: (context: Context);
    safe cuCtxSetCurrent | cuCtxPushCurrent | cuCtxPushCurrent_v2: (context: Context);
    safe cuCtxSynchronize: ();
    handled cuCtxSynchronize_v2: (context: Context);
    handled cuCtxSetFlags: (flags: u32);
    safe cuCtxEnablePeerAccess: (owner: Context, flags: u32);
    handled cuCtxDisablePeerAccess: (owner: Context);
    safe cuCtxSetLimit: (limit: i32, value: usize);
    handled cuGreenCtxCreate: (green: Out<usize>, resources: usize, device: Device, flags: u32);
    handled cuGreenCtxDestroy: (green: usize);
    safe cuDevicePrimaryCtxRetain: (context: Out<Context>, device: Device);
    safe cuDevicePrimaryCtxRelease | cuDevicePrimaryCtxRelease_v2: (device: Device);
    handled cuDevicePrimaryCtxReset | cuDevicePrimaryCtxReset_v2: (device: Device);
    handled cuCheckpointProcessCheckpoint | cuCheckpointProcessRestore: (process: i32, options: usize);
    handled cuCheckpointOperationComplete: (operation: usize);

    handled cuLaunchKernel | cuLaunchKernel_ptsz: (
        function: usize, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared: u32, stream: StreamRef, parameters: usize, extra: usize,
    );
    handled cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz: (
        function: usize, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared: u32, stream: StreamRef, parameters: usize,
    );
    handled cuLaunchKernelEx | cuLaunchKernelEx_ptsz: (configuration: usize, function: usize, parameters: usize, extra: usize);
    handled cuLaunch: (function: usize);
    handled cuLaunchGrid: (function: usize, width: i32, height: i32);
    handled cuLaunchGridAsync: (function: usize, width: i32, height: i32, stream: StreamRef);
    handled cuLaunchCooperativeKernelMultiDevice: (launches: usize, count: u32, flags: u32);

    handled cuStreamWaitValue32 | cuStreamWaitValue32_ptsz | cuStreamWaitValue32_v2 | cuStreamWaitValue32_v2_ptsz: (
        stream: StreamRef, address: usize, value: u32, flags: u32,
    );
    handled cuStreamWaitValue64 | cuStreamWaitValue64_ptsz | cuStreamWaitValue64_v2 | cuStreamWaitValue64_v2_ptsz: (
        stream: StreamRef, address: usize, value: u64, flags: u32,
    );
    handled cuStreamBatchMemOp | cuStreamBatchMemOp_ptsz | cuStreamBatchMemOp_v2 | cuStreamBatchMemOp_v2_ptsz: (
        stream: StreamRef, count: u32, operations: usize, flags: u32,
    );
    handled cuLaunchHostFunc | cuLaunchHostFunc_ptsz: (stream: StreamRef, function: usize, user: usize);
    handled cuLaunchHostFunc_v2 | cuLaunchHostFunc_v2_ptsz | cuStreamAddCallback | cuStreamAddCallback_ptsz: (
        stream: StreamRef, function: usize, user: usize, flags: u32,
    );
    safe cuEventRecord | cuEventRecord_ptsz: (event: usize, stream: StreamRef);
    handled cuEventRecordWithFlags | cuEventRecordWithFlags_ptsz: (event: usize, stream: StreamRef, flags: u32);
    safe cuStreamWaitEvent | cuStreamWaitEvent_ptsz: (stream: StreamRef, event: usize, flags: u32);
    safe cuCtxWaitEvent | cuGreenCtxWaitEvent: (context: usize, event: usize);
    handled cuWaitExternalSemaphoresAsync | cuWaitExternalSemaphoresAsync_ptsz: (
        semaphores: usize, parameters: usize, count: u32, stream: StreamRef,
    );

    handled cuMemcpy | cuMemcpy_ptds | cuMemcpyHtoD_v2 | cuMemcpyHtoD_v2_ptds | cuMemcpyDtoD_v2 | cuMemcpyDtoD_v2_ptds: (
        to: usize, from: usize, size: usize,
    );
    handled cuMemcpyAsync | cuMemcpyAsync_ptsz | cuMemcpyDtoDAsync_v2 | cuMemcpyDtoDAsync_v2_ptsz: (
        to: usize, from: usize, size: usize, stream: StreamRef,
    );
    handled cuMemcpyAtoD_v2 | cuMemcpyAtoD_v2_ptds: (to: usize, array: usize, offset: usize, size: usize);
    handled cuMemcpyDtoA_v2 | cuMemcpyDtoA_v2_ptds: (array: usize, offset: usize, from: usize, size: usize);
    handled cuMemcpyPeer | cuMemcpyPeer_ptds: (to: usize, to_context: usize, from: usize, from_context: usize, size: usize);
    handled cuMemcpy2D_v2 | cuMemcpy2D_v2_ptds | cuMemcpy2DUnaligned_v2 | cuMemcpy2DUnaligned_v2_ptds: (copy: Out<CUDA_MEMCPY2D>);
    handled cuMemcpy3D_v2 | cuMemcpy3D_v2_ptds | cuMemcpy3DPeer | cuMemcpy3DPeer_ptds: (copy: Out<CUDA_MEMCPY3D>);
    handled cuMemsetD8_v2 | cuMemsetD8_v2_ptds: (to: usize, value: u8, count: usize);
    handled cuMemsetD16_v2 | cuMemsetD16_v2_ptds: (to: usize, value: u16, count: usize);
    handled cuMemsetD32_v2 | cuMemsetD32_v2_ptds: (to: usize, value: u32, count: usize);
    handled cuMemsetD2D8_v2 | cuMemsetD2D8_v2_ptds: (to: usize, pitch: usize, value: u8, width: usize, height: usize);
    handled cuMemsetD2D16_v2 | cuMemsetD2D16_v2_ptds: (to: usize, pitch: usize, value: u16, width: usize, height: usize);
    handled cuMemsetD2D32_v2 | cuMemsetD2D32_v2_ptds: (to: usize, pitch: usize, value: u32, width: usize, height: usize);

    handled cuArrayCreate_v2: (array: Out<usize>, description: *const CUDA_ARRAY_DESCRIPTOR);
    handled cuArray3DCreate_v2: (array: Out<usize>, description: *const CUDA_ARRAY3D_DESCRIPTOR);
    handled cuArrayDestroy | cuMipmappedArrayDestroy: (array: usize);
    handled cuEventDestroy | cuEventDestroy_v2: (event: usize);
    handled cuMipmappedArrayCreate: (array: Out<usize>, description: *const CUDA_ARRAY3D_DESCRIPTOR, levels: u32);
}
