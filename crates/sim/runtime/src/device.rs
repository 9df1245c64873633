//! Versions, errors and devices.

use crate::call::{Call, LAST_ERROR};
use gpumem_sim_common::args::Out;
use gpumem_sim_common::settings::{CUDA_VERSION, name_default_node};
use gpumem_sim_common::status::*;
use std::ffi::{CStr, c_char};

const UNRECOGNISED: &CStr = c"unrecognized error code";

// The driver may be loaded only after a `fork`, too late to give both processes one node.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = name_default_node;

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> Code {
    LAST_ERROR.take()
}

#[unsafe(no_mangle)]
extern "C" fn cudaPeekAtLastError() -> Code {
    LAST_ERROR.get()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(code: Code) -> *const c_char {
    describe(code)
        .map_or(UNRECOGNISED, |it| it.runtime_name)
        .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(code: Code) -> *const c_char {
    describe(code).map_or(UNRECOGNISED, |it| it.text).as_ptr()
}

forward! {
    cudaDeviceSynchronize => cuCtxSynchronize();
    cudaDeviceGetStreamPriorityRange => cuCtxGetStreamPriorityRange(least: usize, greatest: usize);
}

entry_points!(
    #[export(cudaRuntimeGetVersion)]
    fn runtime_version(_: Call, out: Out<i32>) -> Status {
        out.set(CUDA_VERSION)
    }

    #[export(cudaDriverGetVersion)]
    fn driver_version(call: Call, out: Out<i32>) -> Status {
        match driver!(call, cuDriverGetVersion(out.as_ptr())) {
            Err(INSUFFICIENT_DRIVER) => out.set(0),
            outcome => outcome,
        }
    }

    #[export(cudaGetDriverEntryPointByVersion)]
    fn entry_point(
        call: Call,
        name: usize,
        out: usize,
        version: u32,
        flags: u64,
        result: usize,
    ) -> Status {
        driver!(
            call.with_driver()?,
            cuGetProcAddress(name, out, version, flags, result)
        )
    }

    #[export(cudaGetDeviceCount)]
    fn count(call: Call, out: Out<i32>) -> Status {
        out.set(0)?;
        driver!(call.with_driver()?, cuDeviceGetCount(out))
    }

    #[export(cudaGetDevice)]
    fn get(call: Call, out: Out<i32>) -> Status {
        out.set(call.device()?)
    }

    #[export(cudaSetDevice)]
    fn set(call: Call, device: i32) -> Status {
        call.select(device)
    }

    // The real runtime calls the first version of the driver's function, too.
    #[export(cudaDeviceReset)]
    fn reset(call: Call) -> Status {
        let device = call.device()?;
        driver!(call, cuDevicePrimaryCtxReset @ 7000(device))
    }

    #[export(cudaDeviceGetAttribute)]
    fn get_attribute(call: Call, out: usize, attribute: u32, device: i32) -> Status {
        driver!(
            call.with_driver()?,
            cuDeviceGetAttribute(out, attribute, device)
        )
    }

    #[export(cudaDeviceGetPCIBusId)]
    fn pci_bus_id(call: Call, out: usize, capacity: i32, device: i32) -> Status {
        driver!(
            call.with_driver()?,
            cuDeviceGetPCIBusId(out, capacity, device)
        )
    }

    #[export(cudaDeviceGetByPCIBusId)]
    fn by_pci_bus_id(call: Call, out: usize, id: usize) -> Status {
        driver!(call.with_driver()?, cuDeviceGetByPCIBusId(out, id))
    }

    #[export(cudaDeviceCanAccessPeer)]
    fn can_access_peer(call: Call, out: usize, device: i32, peer: i32) -> Status {
        driver!(
            call.with_driver()?,
            cuDeviceCanAccessPeer(out, device, peer)
        )
    }

    #[export(cudaDeviceEnablePeerAccess)]
    fn enable_peer(call: Call, peer: i32, flags: u32) -> Status {
        let peer = call.with_context()?.primary(peer)?;
        driver!(call, cuCtxEnablePeerAccess(peer, flags))
    }

    #[export(cudaDeviceDisablePeerAccess)]
    fn disable_peer(call: Call, peer: i32) -> Status {
        let peer = call.with_context()?.primary(peer)?;
        driver!(call, cuCtxDisablePeerAccess(peer))
    }
);
