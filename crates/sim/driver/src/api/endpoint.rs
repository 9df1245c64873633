//! Unicast logical endpoints, within one process.

use super::prelude::*;
use crate::model::endpoint::{Binding, Endpoint};

const UNICAST: u32 = 1;

/// The start of `CUlogicalEndpointProp`.
#[repr(C)]
struct Properties {
    kind: u32,
    device: i32,
    size: usize,
}

entry_points!(
    #[export(cuLogicalEndpointIdReserve = 13030)]
    fn reserve_ids(gpu: &mut Gpu, out: Out<u32>, count: u32) -> Status {
        ensure(count != 0, INVALID_VALUE)?;
        let next = &mut gpu.endpoints.next_id;
        out.set(*next)?;
        *next = next.checked_add(count).ok_or(OUT_OF_MEMORY)?;
        Ok(())
    }

    #[export(cuLogicalEndpointCreate = 13030)]
    fn create(gpu: &mut Gpu, id: u32, properties: In<Properties>) -> Status {
        let Properties { kind, device, size } = properties.get()?;
        ensure(kind == UNICAST, NOT_SUPPORTED)?;
        let (device, endpoints) = (gpu.ordinal(device)?, &mut gpu.endpoints);
        let is_free = id < endpoints.next_id && !endpoints.by_id.contains_key(&id);
        ensure(
            is_free && size != 0 && size.is_multiple_of(PAGE),
            INVALID_VALUE,
        )?;
        endpoints.by_id.insert(
            id,
            Endpoint {
                device,
                size,
                bindings: Default::default(),
            },
        );
        Ok(())
    }

    #[export(cuLogicalEndpointDestroy = 13030)]
    fn destroy(gpu: &mut Gpu, id: u32) -> Status {
        gpu.endpoints
            .by_id
            .remove(&id)
            .map(drop)
            .ok_or(INVALID_VALUE)
    }

    #[export(cuLogicalEndpointBindAddr = 13030)]
    fn bind(
        gpu: &mut Gpu,
        id: u32,
        device: i32,
        offset: usize,
        address: usize,
        size: usize,
        flags: u64,
    ) -> Status {
        let device = gpu.ordinal(device)?;
        let (base, region) = gpu.memory.find_live(address).ok_or(INVALID_VALUE)?;
        let is_valid = matches!(region.kind, Kind::Mapped | Kind::Pooled)
            && region.device == device
            && (1..=base + region.size - address).contains(&size)
            && (offset | address | size).is_multiple_of(PAGE)
            && flags == 0;
        let block = region
            .block
            .clone()
            .filter(|_| is_valid)
            .ok_or(INVALID_VALUE)?;
        let endpoint = gpu.endpoints.on_device(id, device)?;
        let end = offset.saturating_add(size);
        let last = endpoint.bindings.range(..end).next_back();
        let is_free = last.is_none_or(|(start, binding)| start + binding.size <= offset);
        ensure(is_free && end <= endpoint.size, INVALID_VALUE)?;
        endpoint.bindings.insert(
            offset,
            Binding {
                size,
                _block: block,
            },
        );
        Ok(())
    }

    #[export(cuLogicalEndpointUnbind = 13030)]
    fn unbind(gpu: &mut Gpu, id: u32, device: i32, offset: usize, size: usize) -> Status {
        let device = gpu.ordinal(device)?;
        let bindings = &mut gpu.endpoints.on_device(id, device)?.bindings;
        let range = offset..offset.saturating_add(size);
        let last = bindings.range(range.clone()).next_back();
        let ends_whole = last.is_some_and(|(start, binding)| start + binding.size == range.end);
        ensure(bindings.contains_key(&offset) && ends_whole, INVALID_VALUE)?;
        bindings.retain(|start, _| !range.contains(start));
        Ok(())
    }
);
