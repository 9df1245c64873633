//! The intercepted entry points, each with its handler and with the trust that depends on seeing its calls.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::atomic::AtomicUsize;

use super::answer::{self, host, mempool, stream_ordered, sync_memops};
use super::call::{Arguments, Call, Receiver};
use super::dispatch::dispatch;
use super::track::{array, capture, checkpoint, context, foreign, graph, launch, vmm, waits};
use crate::driver::api;
use crate::driver::loader::Unobserved;
use crate::lifecycle::readings;
use crate::patch::{Target, Trust};

/// Each row has the trust that a missed call would cost, the handler, and its entry points.
/// A second handler, after `|`, takes the calls once the registry is no longer trusted, so that
/// what gpumem has handed out keeps working. Without one, they go to the driver. A row of allocations
/// says which argument has the size, since a trace may take a reading after them.
macro_rules! table {
    ($($protects:ident $handler:path $(| $untrusted:path)? $(, size at $size:tt)?: $names:tt)*) => {
        [$(table!(@row $protects table!(@handler $handler $(, $size)?), table!(@first $($untrusted,)? Call::forward,), $names)),*]
            .into_iter()
            .flatten()
            .collect()
    };
    (@handler $handler:path) => { $handler };
    (@handler $handler:path, $size:tt) => { |call| readings::after(call.arguments.$size, || $handler(call)) };
    (@first $first:path, $($rest:path,)?) => { $first };
    (@row $protects:ident $handler:expr, $untrusted:expr, [$($name:ident),* $(,)?]) => {
        vec![$({
            const NAME: &CStr = c_name(concat!(stringify!($name), "\0"));
            static DRIVER_SLOT: AtomicUsize = AtomicUsize::new(0);
            struct Entry;
            impl Receiver<api::$name> for Entry {
                #[inline(always)]
                fn receive(arguments: api::$name) -> i32 {
                    let call = Call {
                        arguments,
                        is_per_thread: const { matches!(NAME.to_bytes(), [.., b'_', b'p', b't', _, _]) },
                        driver_slot: &DRIVER_SLOT,
                        unobserved: Unobserved::of_this_thread(),
                        outcome: Cell::new(None),
                    };
                    dispatch(NAME, &call, $handler, $untrusted)
                }
            }
            Target {
                name: NAME,
                handler: <api::$name>::function::<Entry>(),
                protects: Trust::$protects,
                driver_slot: &DRIVER_SLOT,
            }
        },)*]
    };
}

const fn c_name(name: &str) -> &CStr {
    match CStr::from_bytes_with_nul(name.as_bytes()) {
        Ok(name) => name,
        Err(_) => panic!("a name ends with its only NUL"),
    }
}

/// Gives every entry point that gpumem would patch. A driver need not have all of them.
pub fn targets() -> Vec<Target> {
    table! {
        MEMORY answer::open::initialize: [cuInit]

        MEMORY answer::memory::allocate, size at 1: [cuMemAlloc_v2]
        MEMORY answer::memory::allocate_pitched, size at 2: [cuMemAllocPitch_v2]
        MEMORY answer::memory::allocate_managed, size at 1: [cuMemAllocManaged]
        ACCESS answer::memory::advise: [cuMemAdvise, cuMemAdvise_v2]
        ACCESS answer::memory::attach | answer::memory::attach: [cuStreamAttachMemAsync, cuStreamAttachMemAsync_ptsz]
        MEMORY stream_ordered::allocate, size at 1: [cuMemAllocAsync, cuMemAllocAsync_ptsz]
        MEMORY stream_ordered::allocate_from, size at 1: [cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync_ptsz]
        MEMORY answer::free::device | answer::free::device_untrusted: [cuMemFree_v2]
        MEMORY answer::free::in_stream_order | answer::free::in_stream_order_untrusted: [cuMemFreeAsync, cuMemFreeAsync_ptsz]
        MEMORY host::allocate, size at 1: [cuMemAllocHost_v2]
        MEMORY host::allocate_with_flags, size at 1: [cuMemHostAlloc]
        MEMORY host::register: [cuMemHostRegister, cuMemHostRegister_v2]
        MEMORY host::free | host::free: [cuMemFreeHost]
        MEMORY host::unregister: [cuMemHostUnregister]
        ACCESS answer::memory::get_info: [cuMemGetInfo_v2]

        ACCESS mempool::create: [cuMemPoolCreate]
        MEMORY mempool::destroy: [cuMemPoolDestroy]
        ACCESS mempool::trim | mempool::trim: [cuMemPoolTrimTo]
        ACCESS mempool::set_attribute | mempool::set_attribute: [cuMemPoolSetAttribute]
        ACCESS mempool::get_attribute | mempool::get_attribute: [cuMemPoolGetAttribute]
        ACCESS mempool::set_access | mempool::set_access: [cuMemPoolSetAccess]

        ACCESS answer::handle::get: [cuIpcGetMemHandle]
        MEMORY answer::open::open | answer::open::open_untrusted: [cuIpcOpenMemHandle, cuIpcOpenMemHandle_v2]
        MEMORY foreign::map_external: [cuExternalMemoryGetMappedBuffer]
        MEMORY foreign::import_pooled: [cuMemPoolImportPointer]
        MEMORY answer::open::close | answer::open::close_untrusted: [cuIpcCloseMemHandle]
        ANSWERS stream_ordered::address_range | stream_ordered::address_range: [cuMemGetAddressRange_v2]
        ANSWERS answer::pointer::get_one: [cuPointerGetAttribute]
        ANSWERS answer::pointer::get_several: [cuPointerGetAttributes]
        NONE answer::open::copy: [cuMemcpyAsync, cuMemcpyAsync_ptsz, cuMemcpyDtoDAsync_v2, cuMemcpyDtoDAsync_v2_ptsz]
        NONE answer::dma_buf::export: [cuMemGetHandleForAddressRange]
        NONE sync_memops::set_context_flags: [cuCtxSetFlags]
        ANSWERS sync_memops::set_attribute: [cuPointerSetAttribute]
        WORK sync_memops::copy | sync_memops::copy: [
            cuMemcpy, cuMemcpy_ptds, cuMemcpyHtoD_v2, cuMemcpyHtoD_v2_ptds, cuMemcpyDtoD_v2, cuMemcpyDtoD_v2_ptds,
        ]
        WORK sync_memops::copy_from_array | sync_memops::copy_from_array: [cuMemcpyAtoD_v2, cuMemcpyAtoD_v2_ptds]
        WORK sync_memops::copy_to_array | sync_memops::copy_to_array: [cuMemcpyDtoA_v2, cuMemcpyDtoA_v2_ptds]
        WORK sync_memops::copy_to_peer | sync_memops::copy_to_peer: [cuMemcpyPeer, cuMemcpyPeer_ptds]
        WORK sync_memops::copy_2d | sync_memops::copy_2d: [
            cuMemcpy2D_v2, cuMemcpy2D_v2_ptds, cuMemcpy2DUnaligned_v2, cuMemcpy2DUnaligned_v2_ptds,
        ]
        WORK sync_memops::copy_3d | sync_memops::copy_3d: [cuMemcpy3D_v2, cuMemcpy3D_v2_ptds, cuMemcpy3DPeer, cuMemcpy3DPeer_ptds]
        WORK sync_memops::fill | sync_memops::fill: [
            cuMemsetD8_v2, cuMemsetD8_v2_ptds, cuMemsetD16_v2, cuMemsetD16_v2_ptds, cuMemsetD32_v2, cuMemsetD32_v2_ptds,
        ]
        WORK sync_memops::fill_2d | sync_memops::fill_2d: [
            cuMemsetD2D8_v2, cuMemsetD2D8_v2_ptds, cuMemsetD2D16_v2, cuMemsetD2D16_v2_ptds,
            cuMemsetD2D32_v2, cuMemsetD2D32_v2_ptds,
        ]
        HOST_ADDRESSES foreign::may_appear: [
            cuModuleLoad, cuModuleLoadData, cuModuleLoadDataEx, cuModuleLoadFatBinary,
            cuModuleGetGlobal_v2, cuModuleGetFunction, cuLibraryGetGlobal, cuLibraryGetManaged, cuLibraryGetKernel,
            cuGraphicsResourceGetMappedPointer_v2,
        ]
        HOST_ADDRESSES graph::add_allocation: [cuGraphAddMemAllocNode]
        HOST_ADDRESSES graph::add_node: [cuGraphAddNode]
        HOST_ADDRESSES graph::add_node_with_edges: [cuGraphAddNode_v2, cuGraphAddNode_v3]
        NONE graph::add_free: [cuGraphAddMemFreeNode]
        NONE graph::instantiate: [cuGraphInstantiateWithFlags]
        NONE graph::instantiate_with_log: [cuGraphInstantiate, cuGraphInstantiate_v2]
        NONE graph::instantiate_with_parameters: [cuGraphInstantiateWithParams, cuGraphInstantiateWithParams_ptsz]
        NONE graph::upload: [cuGraphUpload, cuGraphUpload_ptsz]
        NONE graph::update_with_node: [cuGraphExecUpdate]
        NONE graph::update: [cuGraphExecUpdate_v2]
        NONE graph::destroy_executable: [cuGraphExecDestroy]
        MEMORY foreign::may_go: [
            cuModuleUnload, cuLibraryUnload, cuGraphicsUnmapResources, cuGraphicsUnmapResources_ptsz,
        ]
        HOST_ADDRESSES checkpoint::begin: [cuCheckpointProcessCheckpoint, cuCheckpointProcessRestore]
        MEMORY checkpoint::complete: [cuCheckpointOperationComplete]

        ANSWERS vmm::reserve: [cuMemAddressReserve]
        ANSWERS vmm::unreserve: [cuMemAddressFree]
        MEMORY answer::vmm::create, size at 1: [cuMemCreate]
        ANSWERS answer::vmm::get_properties: [cuMemGetAllocationPropertiesFromHandle]
        MEMORY vmm::import: [cuMemImportFromShareableHandle]
        MEMORY vmm::retain: [cuMemRetainAllocationHandle]
        MEMORY vmm::release: [cuMemRelease]
        MEMORY vmm::map: [cuMemMap]
        MEMORY vmm::unmap: [cuMemUnmap]
        ACCESS answer::vmm::export: [cuMemExportToShareableHandle]
        ACCESS vmm::bind_handles: [cuLogicalEndpointBindMem, cuMemMapArrayAsync, cuMemMapArrayAsync_ptsz]
        ACCESS answer::vmm::bind_handle: [cuMulticastBindMem]
        ACCESS answer::vmm::bind_handle_on_device: [cuMulticastBindMem_v2]
        ACCESS vmm::set_access: [cuMemSetAccess]
        ACCESS answer::vmm::bind_address: [cuMulticastBindAddr]
        ACCESS answer::vmm::bind_address_on_device: [cuMulticastBindAddr_v2]
        ACCESS vmm::bind_on_device: [cuLogicalEndpointBindAddr]

        CAPTURES capture::begin_global: [cuStreamBeginCapture, cuStreamBeginCapture_ptsz]
        CAPTURES capture::begin: [cuStreamBeginCapture_v2, cuStreamBeginCapture_v2_ptsz]
        CAPTURES capture::begin_to_graph: [cuStreamBeginCaptureToGraph, cuStreamBeginCaptureToGraph_ptsz]
        CAPTURES capture::begin_again: [cuStreamBeginRecaptureToGraph, cuStreamBeginRecaptureToGraph_ptsz]
        CAPTURES capture::begin_to_graphics: [cuStreamBeginCaptureToCig, cuStreamBeginCaptureToCig_ptsz]
        CAPTURES capture::end: [cuStreamEndCapture, cuStreamEndCapture_ptsz]
        CAPTURES capture::end_with_stream: [cuStreamEndCaptureToCig, cuStreamEndCaptureToCig_ptsz]
        CAPTURES capture::end_with_stream: [cuStreamDestroy, cuStreamDestroy_v2]
        NONE waits::synchronize_current | waits::synchronize_current: [cuCtxSynchronize]
        NONE waits::synchronize_context | waits::synchronize_context: [cuCtxSynchronize_v2]
        NONE waits::synchronize_stream | waits::synchronize_stream: [cuStreamSynchronize, cuStreamSynchronize_ptsz]
        NONE waits::synchronize_event | waits::synchronize_event: [cuEventSynchronize]
        NONE waits::record_event: [cuEventRecord, cuEventRecord_ptsz]
        NONE waits::record_event_with_flags: [cuEventRecordWithFlags, cuEventRecordWithFlags_ptsz]
        NONE waits::destroy_event: [cuEventDestroy, cuEventDestroy_v2]
        WORK waits::launch_graph: [cuGraphLaunch, cuGraphLaunch_ptsz]
        WORK waits::wait_for_event: [cuStreamWaitEvent, cuStreamWaitEvent_ptsz]

        MEMORY context::create | answer::context::create_untrusted: [cuCtxCreate, cuCtxCreate_v2]
        MEMORY context::create_with_affinity | answer::context::create_with_affinity_untrusted: [cuCtxCreate_v3]
        MEMORY context::create_with_parameters | answer::context::create_with_parameters_untrusted: [cuCtxCreate_v4]
        MEMORY context::retain_primary | answer::context::retain_untrusted: [cuDevicePrimaryCtxRetain]
        CAPTURES context::make_current: [cuCtxSetCurrent, cuCtxPushCurrent, cuCtxPushCurrent_v2]
        ACCESS answer::context::enable_peer_access | answer::context::enable_peer_access: [cuCtxEnablePeerAccess]
        ACCESS answer::context::disable_peer_access | answer::context::disable_peer_access: [cuCtxDisablePeerAccess]
        MEMORY answer::context::destroy: [cuCtxDestroy, cuCtxDestroy_v2, cuCtxDetach]
        MEMORY context::create_green: [cuGreenCtxCreate]
        MEMORY context::destroy_green: [cuGreenCtxDestroy]
        MEMORY answer::context::reset_primary | answer::context::reset_untrusted: [cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset_v2]
        MEMORY answer::context::release_primary | answer::context::release_untrusted: [cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2]
        WORK launch::kernel: [cuLaunchKernel, cuLaunchKernel_ptsz]
        WORK launch::cooperative: [cuLaunchCooperativeKernel, cuLaunchCooperativeKernel_ptsz]
        WORK launch::configured: [cuLaunchKernelEx, cuLaunchKernelEx_ptsz]
        WORK launch::legacy: [cuLaunch, cuLaunchGrid, cuLaunchGridAsync, cuLaunchCooperativeKernelMultiDevice]
        WORK launch::queue_wait: [
            cuStreamWaitValue32, cuStreamWaitValue32_ptsz, cuStreamWaitValue32_v2, cuStreamWaitValue32_v2_ptsz,
            cuStreamWaitValue64, cuStreamWaitValue64_ptsz, cuStreamWaitValue64_v2, cuStreamWaitValue64_v2_ptsz,
            cuStreamBatchMemOp, cuStreamBatchMemOp_ptsz, cuStreamBatchMemOp_v2, cuStreamBatchMemOp_v2_ptsz,
            cuLaunchHostFunc, cuLaunchHostFunc_ptsz, cuLaunchHostFunc_v2, cuLaunchHostFunc_v2_ptsz,
            cuStreamAddCallback, cuStreamAddCallback_ptsz,
            cuCtxWaitEvent, cuGreenCtxWaitEvent, cuWaitExternalSemaphoresAsync, cuWaitExternalSemaphoresAsync_ptsz,
        ]

        NONE array::create: [cuArrayCreate_v2]
        NONE array::create_3d: [cuArray3DCreate_v2]
        NONE array::create_mipmapped: [cuMipmappedArrayCreate]
        NONE array::destroy: [cuArrayDestroy, cuMipmappedArrayDestroy]
        NONE Call::forward_making_room: [
            cuCtxSetLimit, cuStreamCreate, cuStreamCreateWithPriority, cuKernelGetFunction, cuLibraryGetModule,
            cuLibraryLoadData, cuLibraryLoadFromFile, cuKernelGetAttribute,
            cuOccupancyMaxActiveBlocksPerMultiprocessor, cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags,
        ]
    }
}
