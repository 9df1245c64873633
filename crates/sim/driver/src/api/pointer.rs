//! What the driver says about an address.

use super::host::host_page;
use super::prelude::*;
use crate::ops::Engine;

const MEMORY_HOST: u32 = 1;
const MEMORY_DEVICE: u32 = 2;
pub const NO_DEVICE_ORDINAL: i32 = -2;

// `CUpointer_attribute`.
const CONTEXT: u32 = 1;
const MEMORY_TYPE: u32 = 2;
const DEVICE_POINTER: u32 = 3;
const HOST_POINTER: u32 = 4;
const SYNC_MEMOPS: u32 = 6;
const BUFFER_ID: u32 = 7;
const IS_MANAGED: u32 = 8;
const DEVICE_ORDINAL: u32 = 9;
const IS_LEGACY_IPC_CAPABLE: u32 = 10;
const RANGE_START: u32 = 11;
const RANGE_SIZE: u32 = 12;
const MAPPED: u32 = 13;
const ALLOWED_HANDLE_TYPES: u32 = 14;
const IS_RDMA_CAPABLE: u32 = 15;
const ACCESS_FLAGS: u32 = 16;
const POOL: u32 = 17;
const MAPPING_SIZE: u32 = 18;
const MAPPING_BASE: u32 = 19;
const BLOCK_ID: u32 = 20;

/// Every attribute of one address. The defaults are those of memory that the driver does not know.
#[derive(Default)]
struct Facts {
    known: bool,
    context: Handle,
    memory_type: u32,
    device_pointer: usize,
    host_pointer: usize,
    sync_memops: bool,
    buffer_id: u64,
    managed: bool,
    device: Option<usize>,
    legacy_ipc: bool,
    range: (usize, usize),
    handle_types: u32,
    rdma: bool,
    access: u32,
    pool: Handle,
    mapping: (usize, usize),
    block_id: u64,
}

impl Facts {
    fn of(gpu: &mut Gpu, address: usize) -> Self {
        let current = gpu.named_or_current(0).unwrap_or(0);
        let memory = &gpu.memory;
        let reservation = memory.reservation(address);
        let Some((base, region)) = memory.find_live(address) else {
            return Self {
                host_pointer: address,
                range: reservation.unwrap_or_default(),
                ..Self::default()
            };
        };
        let (pool, allocation) = (
            memory.pools.0.get(&region.owner),
            memory.allocations.0.get(&region.owner),
        );
        let may = |needed| gpu.permits(current, Engine::Kernel, region, needed);
        let access = [Rights::READ_WRITE, Rights::READ]
            .into_iter()
            .find(|&it| may(it))
            .unwrap_or(0);
        let on_host = region.is_host() || allocation.is_some_and(|it| it.on_host);
        let page = if region.block.is_some() {
            PAGE
        } else {
            host_page()
        };
        let first_page = base / page * page;
        let pool_types = pool.filter(|it| !it.imported).map(|it| it.handle_types);
        Self {
            known: true,
            context: if gpu.contexts.0.contains_key(&region.owner) {
                region.owner
            } else {
                0
            },
            memory_type: if on_host { MEMORY_HOST } else { MEMORY_DEVICE },
            device_pointer: if access != 0 { address } else { 0 },
            host_pointer: if region.block.is_none() { address } else { 0 },
            sync_memops: region.sync_memops,
            buffer_id: region.buffer_id,
            managed: region.kind == Kind::Managed,
            device: Some(region.device),
            legacy_ipc: region.kind == Kind::Plain,
            range: reservation.unwrap_or((base, region.size)),
            handle_types: pool_types
                .or(allocation.map(|it| it.handle_types))
                .unwrap_or(0),
            rdma: allocation.map_or(region.kind == Kind::Plain, |it| it.rdma),
            access,
            pool: pool.map_or(0, |_| region.owner),
            mapping: (
                first_page,
                (base + region.size).next_multiple_of(page) - first_page,
            ),
            block_id: region
                .block
                .as_ref()
                .map_or(region.buffer_id, |block| block.serial()),
        }
    }

    fn write(&self, attribute: u32, out: &Out<u64>) -> Status {
        // SAFETY: each attribute below is written with the size that CUDA gives it.
        let narrow = unsafe { out.cast::<u32>() };
        match attribute {
            CONTEXT => out.set(self.context as u64),
            MEMORY_TYPE => narrow.set(self.memory_type),
            DEVICE_POINTER => out.set(self.device_pointer as u64),
            HOST_POINTER => out.set(self.host_pointer as u64),
            SYNC_MEMOPS => narrow.set(self.sync_memops.into()),
            BUFFER_ID => out.set(self.buffer_id),
            IS_MANAGED => narrow.set(self.managed.into()),
            DEVICE_ORDINAL => {
                narrow.set(self.device.map_or(NO_DEVICE_ORDINAL, |it| it as i32) as u32)
            }
            IS_LEGACY_IPC_CAPABLE => narrow.set(self.legacy_ipc.into()),
            RANGE_START => out.set(self.range.0 as u64),
            RANGE_SIZE => out.set(self.range.1 as u64),
            MAPPED => narrow.set(self.known.into()),
            ALLOWED_HANDLE_TYPES => out.set(self.handle_types.into()),
            IS_RDMA_CAPABLE => narrow.set(self.rdma.into()),
            ACCESS_FLAGS => narrow.set(self.access),
            POOL => out.set(self.pool as u64),
            MAPPING_SIZE => out.set(self.mapping.1 as u64),
            MAPPING_BASE => out.set(self.mapping.0 as u64),
            BLOCK_ID => out.set(self.block_id),
            _ => Err(INVALID_VALUE),
        }
    }
}

entry_points!(
    // Unlike the call for several attributes, this fails where there is no answer.
    #[export(cuPointerGetAttribute = 4000)]
    fn get_one(gpu: &mut Gpu, out: Out<u64>, attribute: u32, address: usize) -> Status {
        let facts = Facts::of(gpu, address);
        let answered = match attribute {
            RANGE_START | RANGE_SIZE => facts.range.1 != 0,
            DEVICE_POINTER => facts.device_pointer != 0,
            HOST_POINTER => facts.known && facts.host_pointer != 0,
            _ => facts.known,
        };
        ensure(answered, INVALID_VALUE)?;
        facts.write(attribute, &out)
    }

    #[export(cuPointerGetAttributes = 7000)]
    fn get_several(
        gpu: &mut Gpu,
        count: u32,
        attributes: In<u32>,
        outs: In<Out<u64>>,
        address: usize,
    ) -> Status {
        let facts = Facts::of(gpu, address);
        // SAFETY: the caller gives the length of both arrays.
        let (attributes, outs) = unsafe {
            (
                attributes.slice(count as usize)?,
                outs.slice(count as usize)?,
            )
        };
        attributes
            .iter()
            .zip(outs)
            .try_for_each(|(&attribute, out)| facts.write(attribute, out))
    }

    #[export(cuPointerSetAttribute = 6000)]
    fn set(gpu: &mut Gpu, value: In<u32>, attribute: u32, address: usize) -> Status {
        ensure(attribute == SYNC_MEMOPS, INVALID_VALUE)?;
        let (base, &Region { kind, .. }) = gpu.memory.find_live(address).ok_or(INVALID_VALUE)?;
        ensure(kind != Kind::Mapped, NOT_SUPPORTED)?;
        gpu.memory.starting_at(base, &[kind])?.sync_memops = value.get()? != 0;
        Ok(())
    }

    #[export(cuMemGetAddressRange_v2 = 3020)]
    fn address_range(gpu: &mut Gpu, base: Out<usize>, size: Out<usize>, address: usize) -> Status {
        let (context, _) = gpu.current()?;
        let (start, region) = gpu.memory.find_live(address).ok_or(NOT_FOUND)?;
        ensure(
            gpu.permits(context, Engine::Copy, region, Rights::READ),
            NOT_FOUND,
        )?;
        let on_host = gpu
            .memory
            .allocations
            .0
            .get(&region.owner)
            .is_some_and(|it| it.on_host);
        base.set_optional(if on_host { 0 } else { start });
        size.set_optional(region.size);
        Ok(())
    }
);
