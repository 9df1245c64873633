//! Device queries. The fixed figures are those of an H100.

use super::prelude::*;
use crate::model::ticket::{HANDLE_DESCRIPTOR, HANDLE_FABRIC};
use gpumem_sim_common::settings::{Fabric, uuid};

fn pci_bus(physical: usize) -> i32 {
    0x10 + physical as i32
}

fn pci_bus_id(physical: usize) -> String {
    format!("0000:{:02X}:00.0", pci_bus(physical))
}

/// Gives the value of a `CUdevice_attribute`. Those that are not listed read as 0.
fn attribute_value(gpu: &Gpu, attribute: u32, physical: usize) -> Status<i32> {
    let settings = &gpu.driver.settings;
    let fabric = settings.fabric != Fabric::Unsupported && gpu.knows_fabric();
    Ok(match attribute {
        1..=3 => 1024,           // threads in a block, and its width and height
        4 => 64,                 // a block's depth
        5 | 11 => i32::MAX,      // a grid's width; pitch
        6 | 7 => 65535,          // a grid's height and depth
        8 => 48 << 10,           // shared memory in a block
        9 | 12 | 82 => 64 << 10, // constant memory; registers
        10 => 32,                // warp size
        13 => 1_980_000,         // clock, in kHz
        14 => 512,               // texture alignment
        16 => 132,               // multiprocessors
        33 => pci_bus(physical),
        36 => 2_619_000, // memory clock, in kHz
        37 => 5120,      // memory bus width
        38 => 50 << 20,  // L2 cache
        39 => 2048,      // threads in a multiprocessor
        75 => 9,         // compute capability, major
        81 => 228 << 10, // shared memory in a multiprocessor
        97 => 227 << 10, // shared memory in a block, by opting in
        // Overlap, mapped host memory, concurrent kernels, unified addressing, managed memory and
        // its concurrent use, host registration, pools, RDMA, clusters, dma-bufs, tensor maps.
        15 | 19 | 31 | 41 | 83 | 89 | 91 | 99 | 115 | 116 | 120 | 124 | 127 => 1,
        // VMM, with descriptors and with RDMA.
        102 | 103 | 110 => settings.vmm.into(),
        119 => (HANDLE_DESCRIPTOR | if fabric { HANDLE_FABRIC } else { 0 }) as i32,
        128.. if !gpu.knows_fabric() => return Err(INVALID_VALUE),
        128 => fabric.into(),
        0 | 148.. => return Err(INVALID_VALUE),
        _ => 0,
    })
}

entry_points!(
    #[export(cuDeviceGetCount = 2000)]
    fn count(gpu: &mut Gpu, out: Out<i32>) -> Status {
        out.set(gpu.devices.len() as i32)
    }

    #[export(cuDeviceGet = 2000)]
    fn get(gpu: &mut Gpu, out: Out<i32>, device: i32) -> Status {
        gpu.ordinal(device)?;
        out.set(device)
    }

    #[export(cuDeviceGetName = 2000)]
    fn name(gpu: &mut Gpu, out: Out<c_char>, capacity: i32, device: i32) -> Status {
        gpu.ordinal(device)?;
        // SAFETY: the caller gives the buffer's size.
        unsafe { out.set_text("gpumem simulated GPU", capacity.max(0) as usize) }
    }

    #[export(cuDeviceGetUuid = 9020, cuDeviceGetUuid_v2 = 11040)]
    fn get_uuid(gpu: &mut Gpu, out: Out<[u8; 16]>, device: i32) -> Status {
        out.set(uuid(gpu.device(device)?.physical))
    }

    #[export(cuDeviceTotalMem_v2 = 3020)]
    fn total_memory(gpu: &mut Gpu, out: Out<usize>, device: i32) -> Status {
        gpu.ordinal(device)?;
        out.set(gpu.driver.settings.memory)
    }

    #[export(cuDeviceGetAttribute = 2000)]
    fn get_attribute(gpu: &mut Gpu, out: Out<i32>, attribute: u32, device: i32) -> Status {
        let physical = gpu.device(device)?.physical;
        out.set(attribute_value(gpu, attribute, physical)?)
    }

    #[export(cuDeviceGetPCIBusId = 4010)]
    fn get_pci_bus_id(gpu: &mut Gpu, out: Out<c_char>, capacity: i32, device: i32) -> Status {
        let id = pci_bus_id(gpu.device(device)?.physical);
        // SAFETY: the caller gives the buffer's size.
        unsafe { out.set_text(&id, capacity.max(0) as usize) }
    }

    #[export(cuDeviceGetByPCIBusId = 4010)]
    fn by_pci_bus_id(gpu: &mut Gpu, out: Out<i32>, id: Text) -> Status {
        let id = id.get().ok_or(INVALID_VALUE)?;
        let found = gpu
            .devices
            .iter()
            .position(|it| pci_bus_id(it.physical).eq_ignore_ascii_case(&id));
        out.set(found.ok_or(INVALID_DEVICE)? as i32)
    }

    #[export(cuDeviceCanAccessPeer = 4000)]
    fn can_access_peer(gpu: &mut Gpu, out: Out<i32>, device: i32, peer: i32) -> Status {
        let reaches = gpu.can_reach(gpu.ordinal(device)?, gpu.ordinal(peer)?);
        out.set((reaches && device != peer).into())
    }
);
