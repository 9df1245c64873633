//! Pinned and registered host memory.

use super::memory::{free_when_idle, new_region};
use super::prelude::*;
use rustix::mm::{MapFlags, MsyncFlags, ProtFlags, mmap_anonymous, msync};

pub fn host_page() -> usize {
    // SAFETY: the call takes no pointers.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

fn host_region(gpu: &Gpu, address: usize) -> Status<&Region> {
    let region = gpu.memory.find(address).map(|(_, region)| region);
    region
        .filter(|region| region.is_host())
        .ok_or(INVALID_VALUE)
}

fn is_mapped(start: usize, end: usize) -> bool {
    let first = start / host_page() * host_page();
    // SAFETY: an asynchronous `msync` only checks that the pages are mapped.
    unsafe { msync(first as *mut _, end - first, MsyncFlags::ASYNC) }.is_ok()
}

entry_points!(
    #[export(cuMemHostAlloc = 2020)]
    fn allocate(gpu: &mut Gpu, out: Out<usize>, size: usize, host_flags: u32) -> Status {
        ensure(host_flags < 8, INVALID_VALUE)?;
        if size == 0 {
            return out.set(0);
        }
        let region = Region {
            host_flags,
            ..new_region(gpu, Kind::Pinned, size)?
        };
        out.set_with(|| {
            let access = ProtFlags::READ | ProtFlags::WRITE;
            // SAFETY: the kernel chooses the addresses. They are shared, as a forked child finds on a GPU.
            let start =
                unsafe { mmap_anonymous(std::ptr::null_mut(), size, access, MapFlags::SHARED) };
            Ok(gpu
                .memory
                .insert(start.map_err(|_| OUT_OF_MEMORY)?.addr(), region))
        })
    }

    #[export(cuMemAllocHost_v2 = 3020)]
    fn allocate_default(gpu: &mut Gpu, out: Out<usize>, size: usize) -> Status {
        allocate(gpu, out, size, 0)
    }

    #[export(cuMemFreeHost = 2000)]
    fn free(gpu: &mut Gpu, address: usize) -> Status {
        gpu.forbid_in_strict_capture()?;
        if address == 0 {
            Ok(())
        } else {
            free_when_idle(gpu, address, &[Kind::Pinned])
        }
    }

    #[export(cuMemHostRegister = 4000, cuMemHostRegister_v2 = 6050)]
    fn register(gpu: &mut Gpu, start: usize, size: usize, host_flags: u32) -> Status {
        let region = Region {
            host_flags,
            ..new_region(gpu, Kind::Registered, size)?
        };
        let end = start.checked_add(size).ok_or(INVALID_VALUE)?;
        let is_pinned = host_region(gpu, start).is_ok_and(|it| it.kind == Kind::Pinned);
        ensure(
            host_flags < 16 && !is_pinned && !gpu.memory.space.owns(start),
            INVALID_VALUE,
        )?;
        ensure(
            !gpu.memory.overlaps(start, end),
            HOST_MEMORY_ALREADY_REGISTERED,
        )?;
        ensure(is_mapped(start, end), INVALID_VALUE)?;
        gpu.memory.insert(start, region);
        Ok(())
    }

    #[export(cuMemHostUnregister = 4000)]
    fn unregister(gpu: &mut Gpu, address: usize) -> Status {
        gpu.forbid_in_strict_capture()?;
        ensure(!gpu.is_pageable(address), HOST_MEMORY_NOT_REGISTERED)?;
        free_when_idle(gpu, address, &[Kind::Registered])
    }

    #[export(cuMemHostGetDevicePointer_v2 = 3020)]
    fn device_pointer(gpu: &mut Gpu, out: Out<usize>, address: usize, flags: u32) -> Status {
        gpu.current()?;
        ensure(flags == 0, INVALID_VALUE)?;
        host_region(gpu, address)?;
        out.set(address)
    }

    #[export(cuMemHostGetFlags = 2030)]
    fn get_flags(gpu: &mut Gpu, out: Out<u32>, address: usize) -> Status {
        // With unified addressing, all such memory is mapped for the device.
        out.set(host_region(gpu, address)?.host_flags | 2)
    }
);
