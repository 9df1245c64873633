//! Advice on managed memory. Here advice holds for a whole allocation, and changes nothing but the answers.

use super::pointer::NO_DEVICE_ORDINAL;
use super::prelude::*;

// `CUmem_range_attribute`. The advice that sets each of the first three has twice its number less one.
const READ_MOSTLY: u32 = 1;
const ACCESSED_BY: u32 = 3;
const LAST_PREFETCH_LOCATION: u32 = 4;
const LOCATION_DEVICE: u32 = 1;
const CPU_ORDINAL: i32 = -1;

fn managed_region(gpu: &mut Gpu, start: usize, size: usize) -> Status<&mut Region> {
    let (base, region) = gpu.memory.find_live(start).ok_or(INVALID_VALUE)?;
    ensure(
        (1..=base + region.size - start).contains(&size),
        INVALID_VALUE,
    )?;
    gpu.memory.starting_at(base, &[Kind::Managed])
}

entry_points!(
    #[export(cuMemAdvise = 8000)]
    fn advise(gpu: &mut Gpu, start: usize, size: usize, advice: u32, device: i32) -> Status {
        ensure((1..=2 * ACCESSED_BY).contains(&advice), INVALID_VALUE)?;
        let kept = &mut managed_region(gpu, start, size)?.advice;
        kept[(advice as usize - 1) / 2] = (advice % 2 == 1).then_some(device);
        Ok(())
    }

    // The location is a type and an id, which are passed as one word.
    #[export(cuMemAdvise_v2 = 12020)]
    fn advise_at(gpu: &mut Gpu, start: usize, size: usize, advice: u32, location: u64) -> Status {
        let device = (location as u32 == LOCATION_DEVICE).then_some((location >> 32) as i32);
        advise(gpu, start, size, advice, device.unwrap_or(CPU_ORDINAL))
    }

    #[export(cuStreamAttachMemAsync = 6000, cuStreamAttachMemAsync_ptsz = 7000)]
    fn attach(gpu: &mut Gpu, stream: Handle, start: usize, size: usize, flags: u32) -> Status {
        gpu.stream(stream)?;
        let whole = gpu.memory.starting_at(start, &[Kind::Managed])?.size;
        ensure(
            matches!(flags, 1 | 2 | 4) && [0, whole].contains(&size),
            INVALID_VALUE,
        )
    }

    #[export(cuMemRangeGetAttribute = 8000)]
    fn range_attribute(
        gpu: &mut Gpu,
        out: Out<i32>,
        out_size: usize,
        attribute: u32,
        start: usize,
        size: usize,
    ) -> Status {
        let kept = managed_region(gpu, start, size)?.advice;
        ensure(out_size == 4, INVALID_VALUE)?;
        match attribute {
            READ_MOSTLY => out.set(kept[0].is_some().into()),
            2..=ACCESSED_BY => out.set(kept[attribute as usize - 1].unwrap_or(NO_DEVICE_ORDINAL)),
            LAST_PREFETCH_LOCATION => out.set(NO_DEVICE_ORDINAL),
            _ => Err(INVALID_VALUE),
        }
    }
);
