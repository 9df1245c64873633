//! Stream-ordered allocation.

use super::memory::FREEABLE;
use super::prelude::*;
use super::vmm::{Access, Location, TYPE_PINNED, granted};
use crate::model::memory::LARGEST_SMALL;
use crate::model::pool::Pool;
use crate::model::ticket::{Purpose, Ticket};
use crate::node::Block;
use crate::random::random;
use std::sync::Arc;

// `CUmemPool_attribute`.
const FIRST_POLICY: u32 = 1;
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_NOW: u32 = 5;
const RESERVED_HIGH: u32 = 6;
const USED_NOW: u32 = 7;
const USED_HIGH: u32 = 8;

/// The start of `CUmemPoolProps`.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
    windows_attributes: usize,
    max_size: usize,
}

fn new_pool(device: usize) -> Pool {
    Pool {
        device,
        handle_types: 0,
        identity: random(),
        imported: false,
        exported: false,
        rights: Rights::only(device),
        max_size: 0,
        used: 0,
        held: 0,
        most_used: 0,
        most_reserved: 0,
        reuse_policies: [1; 3],
        release_threshold: 0,
        unused: Vec::new(),
        freeing: Vec::new(),
    }
}

fn pool(gpu: &mut Gpu, handle: Handle) -> Status<&mut Pool> {
    gpu.memory.pools.get(handle).map_err(|_| INVALID_VALUE)
}

fn default_pool(gpu: &mut Gpu, device: usize) -> Handle {
    let existing = gpu.devices[device].default_pool;
    let handle = existing.unwrap_or_else(|| gpu.memory.pools.add(new_pool(device)));
    *gpu.devices[device].default_pool.insert(handle)
}

fn current_pool(gpu: &mut Gpu, device: usize) -> Handle {
    gpu.devices[device]
        .current_pool
        .unwrap_or_else(|| default_pool(gpu, device))
}

/// Captures an allocation. Its address is fixed now, and its memory comes with each launch.
fn allocate_in_graph(gpu: &mut Gpu, stream: Handle, size: usize, device: usize) -> Status<usize> {
    let address = gpu.memory.space.take(size, PAGE, 0)?;
    let captured = gpu.submit(
        stream,
        Op::GraphAllocate {
            address,
            size,
            device,
        },
    );
    captured
        .map(|_| address)
        .inspect_err(|_| gpu.memory.space.give(address, size))
}

/// Takes the memory of an allocation whose free is still queued, where `stream` comes after that free.
/// On a full device any size will do, and the stream is made to wait.
fn take_freeing(
    gpu: &mut Gpu,
    handle: Handle,
    size: usize,
    stream: Handle,
    is_full: bool,
) -> Status<Option<Arc<Block>>> {
    let mut freeing = std::mem::take(&mut pool(gpu, handle)?.freeing);
    freeing.retain(|&(_, task)| !gpu.work.all_done(&[task]));
    let may_wait = is_full && pool(gpu, handle)?.reuse_policies[2] != 0;
    let (_, queue) = gpu.stream(stream)?;
    let earlier = gpu.predecessors(queue)?;
    let fit = |(index, &(address, task)): (usize, &(usize, _))| {
        let room = gpu.memory.regions.get(&address)?.block.as_ref()?.size();
        let fits = size > LARGEST_SMALL && size <= room && (is_full || room - size < PAGE);
        (fits && (may_wait || gpu.work.comes_before(task, &earlier))).then_some((room, index))
    };
    let best = freeing.iter().enumerate().filter_map(fit).min();
    let taken = best.map(|(_, index)| freeing.swap_remove(index));
    pool(gpu, handle)?.freeing = freeing;
    let Some((address, task)) = taken else {
        return Ok(None);
    };
    gpu.enqueue(stream, &[task], Op::Nothing)?;
    let region = gpu.memory.regions.get_mut(&address).ok_or(INVALID_VALUE)?;
    region.is_passed_on = true;
    let (block, size) = (region.block.clone(), region.size);
    pool(gpu, handle)?.held -= size;
    Ok(block)
}

entry_points!(
    #[export(cuMemAllocAsync = 11020, cuMemAllocAsync_ptsz = 11020)]
    fn allocate(gpu: &mut Gpu, out: Out<usize>, size: usize, stream: Handle) -> Status {
        let context = gpu.stream(stream)?.1.context;
        let device = gpu.context(context)?.1.device;
        let pool = current_pool(gpu, device);
        allocate_from(gpu, out, size, pool, stream)
    }

    #[export(cuMemAllocFromPoolAsync = 11020, cuMemAllocFromPoolAsync_ptsz = 11020)]
    fn allocate_from(
        gpu: &mut Gpu,
        out: Out<usize>,
        size: usize,
        handle: Handle,
        stream: Handle,
    ) -> Status {
        let &mut Pool {
            device,
            imported,
            used,
            max_size,
            ..
        } = pool(gpu, handle)?;
        ensure(!imported, INVALID_VALUE)?;
        out.set(0)?;
        if size == 0 {
            return Ok(());
        }
        if gpu.capture_of(stream)?.is_some() {
            return out.set(allocate_in_graph(gpu, stream, size, device)?);
        }
        gpu.forbid_in_strict_capture()?;
        ensure(max_size == 0 || size <= max_size - used, OUT_OF_MEMORY)?;
        let reserved = pool(gpu, handle)?.reserved();
        let region = |block| Region {
            block,
            ..Region::new(Kind::Pooled, size, device, handle)
        };
        let block = take_freeing(gpu, handle, size, stream, false)?;
        out.set(match gpu.allocate(region(block)) {
            Err(OUT_OF_MEMORY) => {
                let block = take_freeing(gpu, handle, size, stream, true)?;
                gpu.allocate(region(Some(block.ok_or(OUT_OF_MEMORY)?)))?
            }
            outcome => outcome?,
        })?;
        let pool = pool(gpu, handle)?;
        (pool.used, pool.held) = (pool.used + size, pool.held + size);
        // Giving up as much unused memory stands for its reuse.
        pool.trim_to(reserved);
        pool.most_used = pool.most_used.max(pool.used);
        pool.most_reserved = pool.most_reserved.max(pool.reserved());
        Ok(())
    }

    #[export(cuMemFreeAsync = 11020, cuMemFreeAsync_ptsz = 11020)]
    fn free(gpu: &mut Gpu, address: usize, stream: Handle) -> Status {
        if address == 0 {
            return Ok(());
        }
        if let Some(capture) = gpu.capture_of(stream)? {
            let allocates =
                |op: &Op| matches!(*op, Op::GraphAllocate { address: it, .. } if it == address);
            if !capture.ops.iter().any(allocates) {
                gpu.memory.starting_at(address, &[Kind::Graph])?;
            }
            return gpu.submit(stream, Op::Free(address)).map(drop);
        }
        gpu.forbid_in_strict_capture()?;
        // Whatever can refuse the stream does so here, before the region is marked.
        gpu.enqueue(stream, &[], Op::Nothing)?;
        let (stream, _) = gpu.stream(stream)?;
        let region = gpu.memory.starting_at(address, FREEABLE)?;
        ensure(region.kind != Kind::Managed, NOT_SUPPORTED)?;
        region.freed_on = Some(stream);
        let (kind, owner, size) = (region.kind, region.owner, region.size);
        if let (Kind::Pooled, Ok(pool)) = (kind, pool(gpu, owner)) {
            pool.used -= size;
        }
        let task = gpu.enqueue(stream, &[], Op::Free(address))?;
        if let (Kind::Pooled, Ok(pool)) = (kind, pool(gpu, owner)) {
            pool.freeing
                .extend((size > LARGEST_SMALL).then_some((address, task)));
        }
        Ok(())
    }

    #[export(cuDeviceGetDefaultMemPool = 11020)]
    fn get_default(gpu: &mut Gpu, out: Out<Handle>, device: i32) -> Status {
        out.set(default_pool(gpu, gpu.ordinal(device)?))
    }

    #[export(cuDeviceGetMemPool = 11020)]
    fn get_current(gpu: &mut Gpu, out: Out<Handle>, device: i32) -> Status {
        out.set(current_pool(gpu, gpu.ordinal(device)?))
    }

    #[export(cuDeviceSetMemPool = 11020)]
    fn set_current(gpu: &mut Gpu, device: i32, handle: Handle) -> Status {
        ensure(
            gpu.ordinal(device)? == pool(gpu, handle)?.device,
            INVALID_VALUE,
        )?;
        gpu.device(device)?.current_pool = Some(handle);
        Ok(())
    }

    #[export(cuMemPoolCreate = 11020)]
    fn create(gpu: &mut Gpu, out: Out<Handle>, properties: In<Properties>) -> Status {
        let Properties {
            kind,
            handle_types,
            location,
            max_size,
            ..
        } = properties.get()?;
        ensure(kind == TYPE_PINNED, INVALID_VALUE)?;
        gpu.check_handle_types(handle_types)?;
        let pool = Pool {
            handle_types,
            max_size,
            ..new_pool(location.device(gpu)?)
        };
        out.set_with(|| Ok(gpu.memory.pools.add(pool)))
    }

    // Memory that is still allocated or imported from the pool stays until it is freed.
    #[export(cuMemPoolDestroy = 11020)]
    fn destroy(gpu: &mut Gpu, handle: Handle) -> Status {
        let device = pool(gpu, handle)?.device;
        ensure(
            gpu.devices[device].default_pool != Some(handle),
            INVALID_VALUE,
        )?;
        gpu.devices[device]
            .current_pool
            .take_if(|current| *current == handle);
        let rights = gpu.memory.pools.remove(handle)?.rights;
        let orphans = gpu
            .memory
            .regions
            .values_mut()
            .filter(|region| region.owner == handle);
        orphans.for_each(|region| region.rights = rights);
        Ok(())
    }

    #[export(cuMemPoolTrimTo = 11020)]
    fn trim(gpu: &mut Gpu, handle: Handle, keep: usize) -> Status {
        pool(gpu, handle).map(|pool| pool.trim_to(keep))
    }

    #[export(cuMemPoolSetAttribute = 11020)]
    fn set_attribute(gpu: &mut Gpu, handle: Handle, attribute: u32, value: In<u64>) -> Status {
        let pool = pool(gpu, handle)?;
        match attribute {
            FIRST_POLICY..RELEASE_THRESHOLD => {
                // SAFETY: a policy is an `int`.
                let value = unsafe { value.cast::<u32>() }.get()?;
                pool.reuse_policies[(attribute - FIRST_POLICY) as usize] = value;
            }
            RELEASE_THRESHOLD => {
                pool.release_threshold = value.get()?;
                pool.trim_to(pool.release_threshold as usize);
            }
            RESERVED_HIGH if value.get()? == 0 => pool.most_reserved = pool.reserved(),
            USED_HIGH if value.get()? == 0 => pool.most_used = pool.used,
            _ => return Err(INVALID_VALUE),
        }
        Ok(())
    }

    #[export(cuMemPoolGetAttribute = 11020)]
    fn get_attribute(gpu: &mut Gpu, handle: Handle, attribute: u32, out: Out<u64>) -> Status {
        gpu.forbid_in_strict_capture()?;
        let pool = pool(gpu, handle)?;
        match attribute {
            RELEASE_THRESHOLD => out.set(pool.release_threshold),
            RESERVED_NOW => out.set(pool.reserved() as u64),
            RESERVED_HIGH => out.set(pool.most_reserved as u64),
            USED_NOW => out.set(pool.used as u64),
            USED_HIGH => out.set(pool.most_used as u64),
            FIRST_POLICY..RELEASE_THRESHOLD => {
                let policy = pool.reuse_policies[(attribute - FIRST_POLICY) as usize];
                // SAFETY: a policy is an `int`.
                unsafe { out.cast::<u32>() }.set(policy)
            }
            _ => Err(INVALID_VALUE),
        }
    }

    #[export(cuMemPoolSetAccess = 11020)]
    fn set_access(gpu: &mut Gpu, handle: Handle, list: In<Access>, count: usize) -> Status {
        let &mut Pool { rights, device, .. } = pool(gpu, handle)?;
        let rights = granted(gpu, rights, device, &list, count)?;
        ensure(rights.get(device) == Rights::READ_WRITE, INVALID_DEVICE)?;
        pool(gpu, handle)?.rights = rights;
        Ok(())
    }

    #[export(cuMemPoolGetAccess = 11020)]
    fn get_access(gpu: &mut Gpu, out: Out<u32>, handle: Handle, location: In<Location>) -> Status {
        let device = location.get()?.device(gpu)?;
        out.set(pool(gpu, handle)?.rights.get(device))
    }

    #[export(cuMemPoolExportToShareableHandle = 11020)]
    fn export(
        gpu: &mut Gpu,
        out: Out<Ticket>,
        handle: Handle,
        handle_type: u32,
        flags: u64,
    ) -> Status {
        let &mut Pool {
            device,
            handle_types,
            identity: origin,
            imported,
            ..
        } = pool(gpu, handle)?;
        ensure(flags == 0 && !imported, INVALID_VALUE)?;
        let physical_device = gpu.devices[device].physical as u32;
        let ticket = Ticket {
            origin,
            physical_device,
            handle_types,
            ..Ticket::default()
        };
        ticket.sealed(Purpose::Pool).export(&out, handle_type)?;
        pool(gpu, handle)?.exported = true;
        Ok(())
    }

    // A second import gives the same pool.
    #[export(cuMemPoolImportFromShareableHandle = 11020)]
    fn import(
        gpu: &mut Gpu,
        out: Out<Handle>,
        shared: usize,
        handle_type: u32,
        flags: u64,
    ) -> Status {
        ensure(flags == 0, INVALID_VALUE)?;
        let ticket = Ticket::import(shared, handle_type, Purpose::Pool)?;
        let device = gpu.ordinal_of_physical(ticket.physical_device as usize)?;
        let pools = &mut gpu.memory.pools;
        let earlier = pools
            .0
            .iter()
            .find(|(_, it)| it.imported && it.identity == ticket.origin);
        let earlier = earlier.map(|(&handle, _)| handle);
        let pool = Pool {
            identity: ticket.origin,
            imported: true,
            ..new_pool(device)
        };
        out.set_with(|| Ok(earlier.unwrap_or_else(|| pools.add(pool))))
    }

    #[export(cuMemPoolExportPointer = 11020)]
    fn export_pointer(gpu: &mut Gpu, out: Out<Ticket>, address: usize) -> Status {
        let (base, region) = gpu.memory.find_live(address).ok_or(INVALID_VALUE)?;
        let pool = gpu
            .memory
            .pools
            .0
            .get(&region.owner)
            .filter(|pool| pool.exported);
        let ticket = Ticket::for_region(base, region, pool.ok_or(INVALID_VALUE)?.identity)?;
        out.set(ticket.sealed(Purpose::PoolPointer))
    }

    // A second import gives the same address, and one free ends both.
    #[export(cuMemPoolImportPointer = 11020)]
    fn import_pointer(
        gpu: &mut Gpu,
        out: Out<usize>,
        handle: Handle,
        ticket: In<Ticket>,
    ) -> Status {
        let ticket = ticket.get()?.checked(Purpose::PoolPointer)?;
        let &mut Pool {
            device,
            identity,
            imported,
            ..
        } = pool(gpu, handle)?;
        ensure(imported && identity == ticket.origin, INVALID_VALUE)?;
        out.set_with(|| gpu.import_region(&ticket, Kind::PoolImport, handle, device))
    }
);
