//! What gpumem does at each intercepted entry point of the driver.

mod call;
mod capture;
mod context;
mod foreign;
mod free;
mod memory;
mod vmm;

use std::cell::Cell;
use std::ffi::CStr;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use call::{Call, StackWords};

use crate::driver::loader::Hiding;
use crate::driver::{self, program};
use crate::error::{Error, Result};
use crate::intercept::patch::{self, Target};
use crate::{process, startup};

type Handler = fn(&Call) -> i32;

/// `essential` or `optional`, the handler, `stack` if arguments go there, and the entry points.
macro_rules! targets {
    ($($need:ident $handler:path $(, $stack:ident)?: $names:tt)*) => {{
        let mut all = Vec::new();
        $(targets!(@group all, $need, $handler, [$($stack)?], $names);)*
        all
    }};
    (@group $all:ident, $need:ident, $handler:path, $stack:tt, [$($name:literal),* $(,)?]) => {
        $($all.push(targets!(@one $need, $handler, $stack, $name));)*
    };
    (@one $need:ident, $handler:path, [$($stack:ident)?], $name:literal) => {{
        static SLOT: AtomicUsize = AtomicUsize::new(0);
        extern "C" fn hook(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize $(, $stack: StackWords)?) -> i32 {
            let call = Call {
                arguments: [a, b, c, d, e, f],
                stack: None$(.or(Some($stack)))?,
                is_per_thread: $name.to_bytes().ends_with(b"_ptsz"),
                driver_slot: &SLOT,
                hiding: Hiding::of_this_thread(),
                outcome: Cell::new(None),
            };
            dispatch($name, &call, $handler)
        }
        Target {
            name: $name,
            hook: hook as *const () as usize,
            essential: stringify!($need) == "essential",
            driver_slot: &SLOT,
        }
    }};
}

pub fn targets() -> Vec<Target> {
    targets! {
        essential Call::forward: [c"cuInit"]

        essential memory::allocate: [c"cuMemAlloc_v2"]
        essential memory::allocate_pitched: [c"cuMemAllocPitch_v2"]
        essential memory::allocate_managed: [c"cuMemAllocManaged"]
        essential memory::allocate_pooled: [
            c"cuMemAllocAsync", c"cuMemAllocAsync_ptsz", c"cuMemAllocFromPoolAsync", c"cuMemAllocFromPoolAsync_ptsz",
        ]
        essential free::device: [c"cuMemFree_v2"]
        essential free::in_stream_order: [c"cuMemFreeAsync", c"cuMemFreeAsync_ptsz"]
        essential memory::allocate_host: [c"cuMemHostAlloc", c"cuMemAllocHost_v2"]
        essential memory::register_host: [c"cuMemHostRegister", c"cuMemHostRegister_v2"]
        essential free::host: [c"cuMemFreeHost", c"cuMemHostUnregister"]
        essential memory::get_info: [c"cuMemGetInfo_v2"]
        essential foreign::export_legacy: [c"cuIpcGetMemHandle"]
        essential foreign::import, stack: [c"cuIpcOpenMemHandle", c"cuIpcOpenMemHandle_v2"]
        essential foreign::import: [c"cuExternalMemoryGetMappedBuffer"]
        essential foreign::import_pooled: [c"cuMemPoolImportPointer"]
        essential free::close_import: [c"cuIpcCloseMemHandle"]
        essential foreign::may_appear: [
            c"cuModuleGetGlobal_v2", c"cuModuleGetFunction", c"cuLibraryGetGlobal", c"cuLibraryGetManaged",
            c"cuLibraryGetKernel", c"cuGraphAddMemAllocNode", c"cuGraphAddNode", c"cuGraphAddNode_v2",
            c"cuGraphicsResourceGetMappedPointer_v2",
            c"cuModuleLoad", c"cuModuleLoadData", c"cuModuleLoadDataEx", c"cuModuleLoadFatBinary",
        ]
        essential foreign::may_go: [
            c"cuModuleUnload", c"cuLibraryUnload", c"cuMemPoolDestroy",
            c"cuGraphicsUnmapResources", c"cuGraphicsUnmapResources_ptsz",
        ]

        essential vmm::create: [c"cuMemCreate"]
        essential vmm::import: [c"cuMemImportFromShareableHandle"]
        essential vmm::retain: [c"cuMemRetainAllocationHandle"]
        essential vmm::set_access: [c"cuMemSetAccess"]
        essential vmm::bind_multicast: [c"cuMulticastBindAddr", c"cuMulticastBindAddr_v2"]
        essential vmm::release: [c"cuMemRelease"]
        essential vmm::map: [c"cuMemMap"]
        essential vmm::unmap: [c"cuMemUnmap"]

        essential capture::begin_global: [c"cuStreamBeginCapture", c"cuStreamBeginCapture_ptsz"]
        essential capture::begin: [c"cuStreamBeginCapture_v2", c"cuStreamBeginCapture_v2_ptsz"]
        essential capture::begin_to_graph: [c"cuStreamBeginCaptureToGraph", c"cuStreamBeginCaptureToGraph_ptsz"]
        essential capture::end: [c"cuStreamEndCapture", c"cuStreamEndCapture_ptsz"]
        essential capture::destroy_stream: [c"cuStreamDestroy_v2"]
        optional capture::synchronize_current: [c"cuCtxSynchronize"]
        optional capture::synchronize: [c"cuCtxSynchronize_v2"]

        essential context::create: [c"cuCtxCreate", c"cuCtxCreate_v2", c"cuCtxCreate_v3", c"cuCtxCreate_v4"]
        essential context::retain_primary: [c"cuDevicePrimaryCtxRetain"]
        essential context::make_current: [c"cuCtxSetCurrent", c"cuCtxPushCurrent_v2"]
        essential context::enable_peer_access: [c"cuCtxEnablePeerAccess"]
        essential context::destroy: [c"cuCtxDestroy", c"cuCtxDestroy_v2", c"cuCtxDetach"]
        essential context::create_green: [c"cuGreenCtxCreate"]
        essential context::destroy_green: [c"cuGreenCtxDestroy"]
        essential context::reset_primary: [c"cuDevicePrimaryCtxReset", c"cuDevicePrimaryCtxReset_v2"]
        essential context::release_primary: [c"cuDevicePrimaryCtxRelease", c"cuDevicePrimaryCtxRelease_v2"]
        optional context::launch, stack: [
            c"cuLaunchKernel", c"cuLaunchKernel_ptsz", c"cuLaunchCooperativeKernel", c"cuLaunchCooperativeKernel_ptsz",
        ]
        optional context::launch: [c"cuLaunchKernelEx", c"cuLaunchKernelEx_ptsz", c"cuGraphLaunch", c"cuGraphLaunch_ptsz"]

        optional Call::forward_making_room: [
            c"cuArrayCreate_v2", c"cuArray3DCreate_v2", c"cuMipmappedArrayCreate", c"cuCtxSetLimit",
            c"cuStreamCreate", c"cuStreamCreateWithPriority", c"cuKernelGetFunction", c"cuLibraryGetModule",
            c"cuGraphInstantiateWithFlags", c"cuGraphInstantiateWithParams", c"cuGraphInstantiateWithParams_ptsz",
            c"cuGraphUpload", c"cuGraphUpload_ptsz",
        ]
    }
}

#[inline(always)]
fn dispatch(name: &CStr, call: &Call, handler: Handler) -> i32 {
    if call.hiding.is_on() || process::is_forked_child() {
        return pass_on(call);
    }
    let handle = || match patch::is_active() {
        true => handler(call),
        false => dispatch_inactive(name, call, handler),
    };
    catch_unwind(AssertUnwindSafe(handle)).unwrap_or_else(|_| recover(name, call))
}

#[inline(never)]
fn pass_on(call: &Call) -> i32 {
    call.forward()
}

#[cold]
fn recover(name: &CStr, call: &Call) -> i32 {
    let why = format!("its handling of {name:?} failed");
    patch::give_up(log::Level::Error, &why);
    call.outcome.get().unwrap_or_else(|| call.forward())
}

#[cold]
fn dispatch_inactive(name: &CStr, call: &Call, handler: Handler) -> i32 {
    if call.arguments[0] == PROBE.as_ptr() as usize {
        PROBE.store(PROBE_SEEN, Relaxed);
        return 0;
    }
    // Before `cuInit` nothing can exist, and the process may still fork freely.
    if !startup::is_attached() && (name == c"cuInit" || driver::is_initialized()) {
        let _ = startup::attach();
    }
    if patch::is_active() {
        handler(call)
    } else {
        call.forward()
    }
}

/// The self-test asks `cuMemGetInfo` to write here, which the hook recognises.
static PROBE: AtomicUsize = AtomicUsize::new(0);
/// No device has this much memory free.
const PROBE_SEEN: usize = usize::MAX;

/// Proves that a call reaches our hook, and that runtimes are given the entry points we patched.
/// The inner error is a verdict; the outer one may pass.
pub fn self_test(exported_free: Option<usize>) -> Result<Result<(), String>> {
    // SAFETY: the word is valid for writing, and only the thread that is attaching uses it.
    let _ = unsafe { program::write_free_memory(PROBE.as_ptr()) };
    if PROBE.swap(0, Relaxed) != PROBE_SEEN {
        return Ok(Err("its self-test did not reach the hook".into()));
    }
    match driver::address_for_runtime(c"cuMemFree") {
        Ok(address) if Some(address) == exported_free => Ok(Ok(())),
        Ok(_) => Ok(Err(
            "this driver gives runtimes other entry points than it exports".into(),
        )),
        Err(Error::Unsupported(why)) => Ok(Err(why)),
        Err(error) => Err(error),
    }
}
