//! Which handler each intercepted entry point has, and what rests on seeing it.

use std::cell::Cell;
use std::ffi::CStr;
use std::sync::atomic::AtomicUsize;

use super::answer::{self, pool};
use super::call::{Arguments, Call, Receiver};
use super::dispatch::dispatch;
use super::return_address;
use super::track::{capture, checkpoint, context, foreign, free, memory, vmm};
use crate::driver::api;
use crate::driver::loader::Unobserved;
use crate::patch::{Target, Trust};

/// Each row has the trust that a missed call would cost, the handler, and its entry points.
/// A second handler, after `|`, takes the calls once the registry is no longer trusted, so that
/// what gpumem has handed out keeps working. Without one, they go to the driver.
macro_rules! table {
    ($($protects:ident $handler:path $(| $untrusted:path)?: $names:tt)*) => {
        [$(table!(@row $protects $handler, table!(@first $($untrusted,)? Call::forward,), $names)),*]
            .into_iter()
            .flatten()
            .collect()
    };
    (@first $first:path, $($rest:path,)?) => { $first };
    (@row $protects:ident $handler:path, $untrusted:expr, [$($name:ident),* $(,)?]) => {
        vec![$({
            const NAME: &CStr = c_name(concat!(stringify!($name), "\0"));
            static DRIVER_SLOT: AtomicUsize = AtomicUsize::new(0);
            struct Entry;
            impl Receiver<api::$name> for Entry {
                #[inline(always)]
                fn receive(arguments: api::$name) -> i32 {
                    let call = Call {
                        arguments,
                        is_per_thread: NAME.to_bytes().ends_with(b"_ptsz"),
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

pub fn targets() -> Vec<Target> {
    let mut all = rows();
    let asks_for_caller = |target: &&mut Target| target.name == c"cuMemGetAddressRange_v2";
    all.iter_mut()
        .filter(asks_for_caller)
        .for_each(return_address::follow);
    all
}

fn rows() -> Vec<Target> {
    table! {
        MEMORY Call::forward: [cuInit]

        MEMORY answer::memory::allocate: [cuMemAlloc_v2]
        MEMORY memory::allocate_pitched: [cuMemAllocPitch_v2]
        MEMORY memory::allocate_managed: [cuMemAllocManaged]
        MEMORY pool::allocate: [cuMemAllocAsync, cuMemAllocAsync_ptsz]
        MEMORY pool::allocate_from: [cuMemAllocFromPoolAsync, cuMemAllocFromPoolAsync_ptsz]
        MEMORY pool::free | pool::free_untrusted: [cuMemFree_v2]
        MEMORY pool::free_in_order | pool::free_in_order_untrusted: [cuMemFreeAsync, cuMemFreeAsync_ptsz]
        MEMORY memory::allocate_host: [cuMemAllocHost_v2]
        MEMORY memory::allocate_host_with_flags: [cuMemHostAlloc]
        MEMORY memory::register_host: [cuMemHostRegister, cuMemHostRegister_v2]
        MEMORY free::host: [cuMemFreeHost, cuMemHostUnregister]
        ACCESS answer::memory::get_info: [cuMemGetInfo_v2]

        ACCESS pool::create: [cuMemPoolCreate]
        MEMORY pool::destroy: [cuMemPoolDestroy]
        ACCESS pool::trim | pool::trim: [cuMemPoolTrimTo]
        ACCESS pool::set_attribute | pool::set_attribute: [cuMemPoolSetAttribute]
        ACCESS pool::get_attribute | pool::get_attribute: [cuMemPoolGetAttribute]
        ACCESS pool::set_access | pool::set_access: [cuMemPoolSetAccess]

        ACCESS answer::ipc::get_handle: [cuIpcGetMemHandle]
        MEMORY answer::ipc::open | answer::ipc::open_untrusted: [cuIpcOpenMemHandle, cuIpcOpenMemHandle_v2]
        MEMORY foreign::map_external: [cuExternalMemoryGetMappedBuffer]
        MEMORY foreign::import_pooled: [cuMemPoolImportPointer]
        MEMORY answer::ipc::close | answer::ipc::close_untrusted: [cuIpcCloseMemHandle]
        ANSWERS pool::address_range | pool::address_range_untrusted: [cuMemGetAddressRange_v2]
        ANSWERS answer::pointer::get_one: [cuPointerGetAttribute]
        ANSWERS answer::pointer::get_several: [cuPointerGetAttributes]
        NONE answer::dma_buf::export: [cuMemGetHandleForAddressRange]
        NONE answer::sync_memops::set_context_flags: [cuCtxSetFlags]
        ANSWERS answer::pointer::set: [cuPointerSetAttribute]
        HOST_ADDRESSES foreign::may_appear: [
            cuModuleLoad, cuModuleLoadData, cuModuleLoadDataEx, cuModuleLoadFatBinary,
            cuModuleGetGlobal_v2, cuModuleGetFunction, cuLibraryGetGlobal, cuLibraryGetManaged, cuLibraryGetKernel,
            cuGraphAddMemAllocNode, cuGraphAddNode, cuGraphAddNode_v2, cuGraphAddNode_v3,
            cuGraphicsResourceGetMappedPointer_v2,
        ]
        MEMORY foreign::may_go: [
            cuModuleUnload, cuLibraryUnload, cuGraphicsUnmapResources, cuGraphicsUnmapResources_ptsz,
        ]
        HOST_ADDRESSES checkpoint::begin: [cuCheckpointProcessCheckpoint, cuCheckpointProcessRestore]
        MEMORY checkpoint::complete: [cuCheckpointOperationComplete]

        MEMORY answer::vmm::create: [cuMemCreate]
        MEMORY vmm::import: [cuMemImportFromShareableHandle]
        MEMORY vmm::retain: [cuMemRetainAllocationHandle]
        MEMORY vmm::release: [cuMemRelease]
        MEMORY vmm::map: [cuMemMap]
        MEMORY vmm::unmap: [cuMemUnmap]
        ACCESS vmm::export: [cuMemExportToShareableHandle]
        ACCESS vmm::bind_handles: [
            cuMulticastBindMem, cuMulticastBindMem_v2, cuLogicalEndpointBindMem, cuMemMapArrayAsync, cuMemMapArrayAsync_ptsz,
        ]
        ACCESS vmm::set_access: [cuMemSetAccess]
        ACCESS vmm::bind_multicast: [cuMulticastBindAddr]
        ACCESS vmm::bind_on_device: [cuMulticastBindAddr_v2, cuLogicalEndpointBindAddr]

        CAPTURES capture::begin_global: [cuStreamBeginCapture, cuStreamBeginCapture_ptsz]
        CAPTURES capture::begin: [cuStreamBeginCapture_v2, cuStreamBeginCapture_v2_ptsz]
        CAPTURES capture::begin_to_graph: [cuStreamBeginCaptureToGraph, cuStreamBeginCaptureToGraph_ptsz]
        CAPTURES capture::begin_again: [cuStreamBeginRecaptureToGraph, cuStreamBeginRecaptureToGraph_ptsz]
        CAPTURES capture::begin_to_graphics: [cuStreamBeginCaptureToCig, cuStreamBeginCaptureToCig_ptsz]
        CAPTURES capture::end: [cuStreamEndCapture, cuStreamEndCapture_ptsz]
        CAPTURES capture::end_with_stream: [cuStreamEndCaptureToCig, cuStreamEndCaptureToCig_ptsz]
        CAPTURES pool::destroy_stream: [cuStreamDestroy, cuStreamDestroy_v2]
        NONE pool::synchronize_current | pool::synchronize_current: [cuCtxSynchronize]
        NONE pool::synchronize_context | pool::synchronize_context: [cuCtxSynchronize_v2]
        NONE pool::synchronize_stream | pool::synchronize_stream: [cuStreamSynchronize, cuStreamSynchronize_ptsz]
        NONE pool::synchronize_event: [cuEventSynchronize]

        MEMORY pool::create_context: [cuCtxCreate, cuCtxCreate_v2, cuCtxCreate_v3, cuCtxCreate_v4]
        MEMORY pool::retain_primary: [cuDevicePrimaryCtxRetain]
        CAPTURES context::make_current: [cuCtxSetCurrent, cuCtxPushCurrent, cuCtxPushCurrent_v2]
        ACCESS pool::enable_peer_access | pool::enable_peer_access: [cuCtxEnablePeerAccess]
        ACCESS pool::disable_peer_access | pool::disable_peer_access: [cuCtxDisablePeerAccess]
        MEMORY context::destroy: [cuCtxDestroy, cuCtxDestroy_v2, cuCtxDetach]
        MEMORY context::create_green: [cuGreenCtxCreate]
        MEMORY context::destroy_green: [cuGreenCtxDestroy]
        MEMORY pool::reset_primary | pool::reset_untrusted: [cuDevicePrimaryCtxReset, cuDevicePrimaryCtxReset_v2]
        MEMORY pool::release_primary | pool::release_untrusted: [cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2]
        WORK context::launch: [
            cuLaunchKernel, cuLaunchKernel_ptsz, cuLaunchCooperativeKernel, cuLaunchCooperativeKernel_ptsz,
            cuLaunchKernelEx, cuLaunchKernelEx_ptsz, cuGraphLaunch, cuGraphLaunch_ptsz,
            cuLaunch, cuLaunchGrid, cuLaunchGridAsync, cuLaunchCooperativeKernelMultiDevice,
        ]
        WORK context::queue_wait: [
            cuStreamWaitValue32, cuStreamWaitValue32_ptsz, cuStreamWaitValue32_v2, cuStreamWaitValue32_v2_ptsz,
            cuStreamWaitValue64, cuStreamWaitValue64_ptsz, cuStreamWaitValue64_v2, cuStreamWaitValue64_v2_ptsz,
            cuStreamBatchMemOp, cuStreamBatchMemOp_ptsz, cuStreamBatchMemOp_v2, cuStreamBatchMemOp_v2_ptsz,
            cuLaunchHostFunc, cuLaunchHostFunc_ptsz, cuLaunchHostFunc_v2, cuLaunchHostFunc_v2_ptsz,
            cuStreamAddCallback, cuStreamAddCallback_ptsz, cuStreamWaitEvent, cuStreamWaitEvent_ptsz,
            cuCtxWaitEvent, cuGreenCtxWaitEvent, cuWaitExternalSemaphoresAsync, cuWaitExternalSemaphoresAsync_ptsz,
        ]

        NONE Call::forward_making_room: [
            cuArrayCreate_v2, cuArray3DCreate_v2, cuMipmappedArrayCreate, cuCtxSetLimit,
            cuStreamCreate, cuStreamCreateWithPriority, cuKernelGetFunction, cuLibraryGetModule,
            cuGraphInstantiateWithFlags, cuGraphInstantiateWithParams, cuGraphInstantiateWithParams_ptsz,
            cuGraphUpload, cuGraphUpload_ptsz, cuLibraryLoadData, cuLibraryLoadFromFile, cuKernelGetAttribute,
            cuOccupancyMaxActiveBlocksPerMultiprocessor, cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags,
        ]
    }
}
