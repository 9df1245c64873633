//! CUDA arrays. One only takes memory, and its handle is that memory's address.

use super::memory::{free_when_idle, new_region};
use super::prelude::*;

/// `CUDA_ARRAY_DESCRIPTOR`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Flat {
    extent: [usize; 2],
    format: u32,
    channels: u32,
}

/// `CUDA_ARRAY3D_DESCRIPTOR`.
#[repr(C)]
#[derive(Clone, Copy)]
struct Volume {
    extent: [usize; 3],
    format: u32,
    channels: u32,
    flags: u32,
}

fn create(gpu: &mut Gpu, out: Out<Handle>, extent: &[usize], format: u32, channels: u32) -> Status {
    let channel: usize = match format {
        0x01 | 0x08 => 1,
        0x02 | 0x09 | 0x10 => 2,
        0x03 | 0x0a | 0x20 => 4,
        _ => return Err(NOT_SUPPORTED),
    };
    ensure(
        extent[0] != 0 && matches!(channels, 1 | 2 | 4),
        INVALID_VALUE,
    )?;
    let lengths = extent.iter().map(|&length| length.max(1));
    let size = lengths.fold(channel * channels as usize, usize::saturating_mul);
    let region = new_region(gpu, Kind::Global, size)?;
    out.set_with(|| gpu.allocate(region))
}

entry_points!(
    #[export(cuArrayCreate_v2 = 3020)]
    fn create_flat(gpu: &mut Gpu, out: Out<Handle>, shape: In<Flat>) -> Status {
        let shape = shape.get()?;
        create(gpu, out, &shape.extent, shape.format, shape.channels)
    }

    #[export(cuArray3DCreate_v2 = 3020)]
    fn create_volume(gpu: &mut Gpu, out: Out<Handle>, shape: In<Volume>) -> Status {
        let shape = shape.get()?;
        create(gpu, out, &shape.extent, shape.format, shape.channels)
    }

    #[export(cuArrayDestroy = 2000)]
    fn destroy(gpu: &mut Gpu, array: Handle) -> Status {
        free_when_idle(gpu, array, &[Kind::Global])
    }
);
