//! Virtual memory management. None of it needs a context.

use super::prelude::*;
use crate::model::memory::Allocation;
use crate::model::ticket::{HANDLE_FABRIC, Purpose, Ticket};

pub const TYPE_PINNED: u32 = 1;
const ON_DEVICE: u32 = 1;
const ON_HOST: u32 = 2;
const ON_HOST_NUMA: u32 = 3;

/// `CUmemLocation`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Location {
    kind: u32,
    id: i32,
}

impl Location {
    pub fn of_device(device: usize) -> Location {
        Location {
            kind: ON_DEVICE,
            id: device as i32,
        }
    }

    pub fn device(self, gpu: &Gpu) -> Status<usize> {
        ensure(self.kind == ON_DEVICE, INVALID_VALUE)?;
        gpu.ordinal(self.id)
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    location: Location,
    flags: u32,
}

/// `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: u32,
    handle_types: u32,
    location: Location,
    windows_metadata: usize,
    compression: u8,
    rdma: u8,
    reserved: [u8; 6],
}

/// Applies a caller's array of `CUmemAccessDesc` to the rights over memory of the device `owner`.
pub fn granted(
    gpu: &Gpu,
    mut rights: Rights,
    owner: usize,
    list: &In<Access>,
    count: usize,
) -> Status<Rights> {
    // SAFETY: the caller gives the array's length.
    for access in unsafe { list.slice(count) }? {
        let device = access.location.device(gpu)?;
        ensure(
            matches!(access.flags, 0 | Rights::READ | Rights::READ_WRITE),
            INVALID_VALUE,
        )?;
        ensure(
            access.flags == 0 || gpu.can_reach(device, owner),
            INVALID_DEVICE,
        )?;
        rights.set(device, access.flags);
    }
    Ok(rights)
}

fn check_supported(gpu: &Gpu) -> Status {
    ensure(gpu.driver.settings.vmm, NOT_SUPPORTED)
}

/// The end of a range of whole pages within one reservation.
fn reserved_end(gpu: &Gpu, start: usize, size: usize) -> Status<usize> {
    let (base, length) = gpu.memory.reservation(start).ok_or(INVALID_VALUE)?;
    ensure(
        size != 0 && (start | size).is_multiple_of(PAGE) && size <= base + length - start,
        INVALID_VALUE,
    )?;
    Ok(start + size)
}

/// The addresses of the mappings in a range, which must not cut through any. The range may go on
/// into an adjacent reservation.
fn whole_mappings(gpu: &Gpu, start: usize, size: usize) -> Status<Vec<usize>> {
    ensure(size != 0, INVALID_VALUE)?;
    let (mut checked, end) = (start, start.checked_add(size).ok_or(INVALID_VALUE)?);
    while checked < end {
        let (base, length) = gpu.memory.reservation(checked).ok_or(INVALID_VALUE)?;
        checked = reserved_end(gpu, checked, end.min(base + length) - checked)?;
    }
    let cuts = |border| {
        gpu.memory
            .find(border)
            .is_some_and(|(base, _)| base != border)
    };
    ensure(!cuts(start) && !cuts(end), INVALID_VALUE)?;
    Ok(gpu
        .memory
        .regions
        .range(start..end)
        .map(|(&base, _)| base)
        .collect())
}

fn mapping_at(gpu: &Gpu, address: usize) -> Status<&Region> {
    let region = gpu.memory.find(address).map(|(_, region)| region);
    region
        .filter(|region| region.kind == Kind::Mapped)
        .ok_or(INVALID_VALUE)
}

fn allocation(gpu: &Gpu, handle: Handle) -> Status<&Allocation> {
    gpu.memory.allocations.0.get(&handle).ok_or(INVALID_VALUE)
}

entry_points!(
    #[export(cuMemGetAllocationGranularity = 10020)]
    fn granularity(
        gpu: &mut Gpu,
        out: Out<usize>,
        properties: In<Properties>,
        option: u32,
    ) -> Status {
        check_supported(gpu)?;
        ensure(
            option <= 1 && properties.get()?.kind == TYPE_PINNED,
            INVALID_VALUE,
        )?;
        out.set(PAGE)
    }

    #[export(cuMemCreate = 10020)]
    fn create(
        gpu: &mut Gpu,
        out: Out<Handle>,
        size: usize,
        properties: In<Properties>,
        flags: u64,
    ) -> Status {
        check_supported(gpu)?;
        let Properties {
            kind,
            handle_types,
            location,
            rdma,
            ..
        } = properties.get()?;
        ensure(
            kind == TYPE_PINNED && flags == 0 && size != 0 && size.is_multiple_of(PAGE),
            INVALID_VALUE,
        )?;
        let on_host = matches!(location.kind, ON_HOST | ON_HOST_NUMA);
        let device = if on_host { 0 } else { location.device(gpu)? };
        gpu.check_handle_types(handle_types)?;
        out.check()?;
        let (block, rdma) = (gpu.new_block(device, size)?, rdma != 0);
        let allocation = Allocation {
            block,
            device,
            handle_types,
            rdma,
            on_host,
            references: 1,
            mappings: 0,
        };
        out.set(gpu.memory.allocations.add(allocation))
    }

    #[export(cuMemRelease = 10020)]
    fn release(gpu: &mut Gpu, handle: Handle) -> Status {
        ensure(allocation(gpu, handle)?.references > 0, INVALID_VALUE)?;
        gpu.memory
            .update_allocation(handle, |it| it.references -= 1);
        Ok(())
    }

    #[export(cuMemRetainAllocationHandle = 11000)]
    fn retain(gpu: &mut Gpu, out: Out<Handle>, address: usize) -> Status {
        let handle = mapping_at(gpu, address)?.owner;
        out.set(handle)?;
        gpu.memory
            .update_allocation(handle, |it| it.references += 1);
        Ok(())
    }

    #[export(cuMemGetAllocationPropertiesFromHandle = 10020)]
    fn get_properties(gpu: &mut Gpu, out: Out<Properties>, handle: Handle) -> Status {
        let allocation = allocation(gpu, handle)?;
        let kind = if allocation.on_host {
            ON_HOST_NUMA
        } else {
            ON_DEVICE
        };
        out.set(Properties {
            kind: TYPE_PINNED,
            handle_types: allocation.handle_types,
            location: Location {
                kind,
                id: allocation.device as i32,
            },
            windows_metadata: 0,
            compression: 0,
            rdma: allocation.rdma.into(),
            reserved: [0; 6],
        })
    }

    #[export(cuMemAddressReserve = 10020)]
    fn reserve(
        gpu: &mut Gpu,
        out: Out<usize>,
        size: usize,
        alignment: usize,
        hint: usize,
        flags: u64,
    ) -> Status {
        check_supported(gpu)?;
        ensure(
            size != 0 && size.is_multiple_of(PAGE) && alignment.count_ones() <= 1 && flags == 0,
            INVALID_VALUE,
        )?;
        out.set_with(|| {
            let start = gpu.memory.space.take(size, alignment, hint)?;
            gpu.memory.reservations.insert(start, size);
            Ok(start)
        })
    }

    #[export(cuMemAddressFree = 10020)]
    fn free_addresses(gpu: &mut Gpu, start: usize, size: usize) -> Status {
        ensure(
            gpu.memory.reservations.get(&start) == Some(&size),
            INVALID_VALUE,
        )?;
        ensure(!gpu.memory.overlaps(start, start + size), INVALID_VALUE)?;
        gpu.memory.reservations.remove(&start);
        gpu.memory.space.give(start, size);
        Ok(())
    }

    #[export(cuMemMap = 10020)]
    fn map(
        gpu: &mut Gpu,
        start: usize,
        size: usize,
        offset: usize,
        handle: Handle,
        flags: u64,
    ) -> Status {
        let (end, allocation) = (reserved_end(gpu, start, size)?, allocation(gpu, handle)?);
        ensure(
            flags == 0 && size <= allocation.block.size() && !gpu.memory.overlaps(start, end),
            INVALID_VALUE,
        )?;
        ensure(
            offset == 0 && size == allocation.block.size(),
            NOT_SUPPORTED,
        )?;
        let mut region = Region::new(Kind::Mapped, size, allocation.device, handle);
        (region.block, region.rights) = (Some(allocation.block.clone()), Rights::default());
        gpu.memory.insert(start, region);
        gpu.memory.update_allocation(handle, |it| it.mappings += 1);
        Ok(())
    }

    // An unmap does not wait for work that uses the memory.
    #[export(cuMemUnmap = 10020)]
    fn unmap(gpu: &mut Gpu, start: usize, size: usize) -> Status {
        whole_mappings(gpu, start, size)?
            .into_iter()
            .for_each(|base| gpu.memory.remove(base));
        Ok(())
    }

    #[export(cuMemSetAccess = 10020)]
    fn set_access(
        gpu: &mut Gpu,
        start: usize,
        size: usize,
        list: In<Access>,
        count: usize,
    ) -> Status {
        let (mut changes, mut covered) = (Vec::new(), 0);
        for base in whole_mappings(gpu, start, size)? {
            let region = mapping_at(gpu, base)?;
            covered += region.size;
            changes.push((
                base,
                granted(gpu, region.rights, region.device, &list, count)?,
            ));
        }
        ensure(covered == size, INVALID_VALUE)?;
        for (base, rights) in changes {
            gpu.memory.starting_at(base, &[Kind::Mapped])?.rights = rights;
        }
        Ok(())
    }

    #[export(cuMemGetAccess = 10020)]
    fn get_access(gpu: &mut Gpu, out: Out<u64>, location: In<Location>, address: usize) -> Status {
        out.set(
            mapping_at(gpu, address)?
                .rights
                .get(location.get()?.device(gpu)?)
                .into(),
        )
    }

    #[export(cuMemExportToShareableHandle = 10020)]
    fn export(
        gpu: &mut Gpu,
        out: Out<Ticket>,
        handle: Handle,
        handle_type: u32,
        flags: u64,
    ) -> Status {
        ensure(flags == 0, INVALID_VALUE)?;
        let &Allocation {
            ref block,
            handle_types,
            rdma,
            ..
        } = allocation(gpu, handle)?;
        let ticket = Ticket {
            block: block.name(),
            handle_types,
            rdma: rdma.into(),
            ..Ticket::default()
        };
        ticket.sealed(Purpose::Allocation).export(&out, handle_type)
    }

    // What is imported cannot be exported again.
    #[export(cuMemImportFromShareableHandle = 10020)]
    fn import(gpu: &mut Gpu, out: Out<Handle>, shared: usize, handle_type: u32) -> Status {
        check_supported(gpu)?;
        gpu.check_handle_types(handle_type & HANDLE_FABRIC)?;
        out.check()?;
        let ticket = Ticket::import(shared, handle_type, Purpose::Allocation)?;
        let ((block, device), rdma) = (gpu.import_block(&ticket)?, ticket.rdma != 0);
        let allocation = Allocation {
            block,
            device,
            handle_types: 0,
            rdma,
            on_host: false,
            references: 1,
            mappings: 0,
        };
        out.set(gpu.memory.allocations.add(allocation))
    }
);
