//! Plain and managed device memory.

use super::prelude::*;
use crate::model::memory::ALIGNMENT;

/// The kinds that `cuMemFree` accepts. `cuMemFreeAsync` accepts the same, but for managed memory.
pub const FREEABLE: &[Kind] = &[
    Kind::Plain,
    Kind::Managed,
    Kind::Pooled,
    Kind::Graph,
    Kind::PoolImport,
];

/// Makes a blocking allocation's checks, and gives a region of the current context, or of its primary one.
pub fn new_region(gpu: &mut Gpu, kind: Kind, size: usize) -> Status<Region> {
    gpu.wait_for_frees(0)?;
    let (context, device) = gpu.current()?;
    gpu.forbid_in_strict_capture()?;
    ensure(size != 0, INVALID_VALUE)?;
    Ok(Region::new(kind, size, device, gpu.owner_for(context)))
}

/// Removes a region once all work of its context has ended. Pools and graphs have no context.
pub fn free_when_idle(gpu: &mut Gpu, address: usize, kinds: &[Kind]) -> Status {
    let region = gpu.memory.starting_at(address, kinds)?;
    let (owner, buffer_id) = (region.owner, region.buffer_id);
    gpu.wait_blocking_launches(owner);
    ensure(
        gpu.memory.starting_at(address, kinds)?.buffer_id == buffer_id,
        INVALID_VALUE,
    )?;
    gpu.memory.remove(address);
    Ok(())
}

entry_points!(
    #[export(cuMemAlloc_v2 = 3020)]
    fn allocate(gpu: &mut Gpu, out: Out<usize>, size: usize) -> Status {
        let region = new_region(gpu, Kind::Plain, size)?;
        out.set_with(|| gpu.allocate(region))
    }

    #[export(cuMemAllocPitch_v2 = 3020)]
    fn allocate_pitched(
        gpu: &mut Gpu,
        out: Out<usize>,
        pitch: Out<usize>,
        width: usize,
        height: usize,
        element: u32,
    ) -> Status {
        ensure(matches!(element, 4 | 8 | 16), INVALID_VALUE)?;
        let row = width
            .checked_next_multiple_of(ALIGNMENT)
            .ok_or(OUT_OF_MEMORY)?;
        pitch.set(row)?;
        allocate(gpu, out, row.saturating_mul(height))
    }

    #[export(cuMemAllocManaged = 6000)]
    fn allocate_managed(gpu: &mut Gpu, out: Out<usize>, size: usize, flags: u32) -> Status {
        ensure(matches!(flags, 1 | 2), INVALID_VALUE)?;
        let region = new_region(gpu, Kind::Managed, size)?;
        out.set_with(|| gpu.memory.allocate_managed(region))
    }

    #[export(cuMemFree_v2 = 3020)]
    fn free(gpu: &mut Gpu, address: usize) -> Status {
        gpu.forbid_in_strict_capture()?;
        if address == 0 {
            Ok(())
        } else {
            free_when_idle(gpu, address, FREEABLE)
        }
    }

    // The first version takes a 32-bit address, and no context here is old enough to have one.
    #[export(cuMemFree = 2000)]
    fn free_v1(_: &mut Gpu, _address: u32) -> Status {
        Err(INVALID_CONTEXT)
    }

    #[export(cuMemGetInfo_v2 = 3020)]
    fn info(gpu: &mut Gpu, free: Out<usize>, total: Out<usize>) -> Status {
        let (_, device) = gpu.current()?;
        free.set_optional(gpu.driver.node.free_bytes(gpu.devices[device].physical));
        total.set_optional(gpu.driver.settings.memory);
        Ok(())
    }
);
