//! Tensor maps, which describe a tiled copy.

use super::prelude::*;

entry_points!(
    // The map holds the arguments, so two maps are equal when their requests are.
    #[export(cuTensorMapEncodeTiled = 12000)]
    fn encode_tiled(
        gpu: &mut Gpu,
        out: Out<[u64; 16]>,
        data_type: u32,
        rank: u32,
        address: usize,
        extents: In<u64>,
        strides: In<u64>,
        tile: In<u32>,
        steps: In<u32>,
        interleave: u32,
        swizzle: u32,
        promotion: u32,
        fill: u32,
    ) -> Status {
        gpu.current()?;
        let rank = rank as usize;
        let is_aligned = (out.as_ptr() as usize).is_multiple_of(64) && address.is_multiple_of(16);
        ensure(
            is_aligned && (1..=5).contains(&rank) && swizzle <= 3,
            INVALID_VALUE,
        )?;
        let element_sizes = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4];
        let element = *element_sizes.get(data_type as usize).ok_or(INVALID_VALUE)?;
        // SAFETY: there is one of each for each dimension, but no stride for the innermost.
        let (extents, tile, steps, strides) = unsafe {
            let strides = if rank == 1 {
                &[]
            } else {
                strides.slice(rank - 1)?
            };
            (
                extents.slice(rank)?,
                tile.slice(rank)?,
                steps.slice(rank)?,
                strides,
            )
        };
        let row_bytes = u64::from(tile[0]) * element;
        let is_valid = extents.iter().all(|it| (1..=1 << 32).contains(it))
            && strides
                .iter()
                .all(|&it| it.is_multiple_of(16) && it < 1 << 40)
            && tile.iter().all(|it| (1..=256).contains(it))
            && steps.iter().all(|it| (1..=8).contains(it))
            && row_bytes.is_multiple_of(16)
            && (swizzle == 0 || row_bytes <= 16 << swizzle);
        ensure(is_valid, INVALID_VALUE)?;

        let choices = [data_type, rank as u32, interleave, swizzle, promotion, fill];
        let choices = choices.iter().fold(0, |all, &it| all << 8 | u64::from(it));
        let tiles = (0..rank).map(|axis| u64::from(tile[axis]) << 32 | u64::from(steps[axis]));
        let mut words = vec![address as u64, choices];
        words.extend(extents.iter().chain(strides).copied().chain(tiles));
        out.set(std::array::from_fn(|index| {
            words.get(index).copied().unwrap_or(0)
        }))
    }
);
