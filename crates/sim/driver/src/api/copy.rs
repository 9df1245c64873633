//! Copies and memsets. As in CUDA, the memory decides whether a call waits as much as its name does.

use super::prelude::*;
use crate::model::work::TaskId;
use crate::ops::Engine;

/// `CUDA_MEMCPY2D`.
#[repr(C)]
struct Rectangle {
    from: Side,
    to: Side,
    width: usize,
    height: usize,
}

#[repr(C)]
struct Side {
    x: usize,
    y: usize,
    memory_type: u32,
    host: usize,
    device: usize,
    array: usize,
    pitch: usize,
}

impl Side {
    fn row(&self, row: usize, width: usize) -> Status<usize> {
        ensure(width <= self.pitch, INVALID_VALUE)?;
        let base = match self.memory_type {
            1 => self.host,
            2 | 4 => self.device,
            _ => return Err(INVALID_VALUE),
        };
        let offset = self
            .y
            .saturating_add(row)
            .saturating_mul(self.pitch)
            .saturating_add(self.x);
        base.checked_add(offset).ok_or(INVALID_VALUE)
    }
}

/// Whether a synchronous copy or memset of this memory returns only once it has ended.
fn must_wait(gpu: &mut Gpu, address: usize) -> bool {
    const CTX_SYNC_MEMOPS: u32 = 0x80;
    let found = gpu.memory.find(address);
    found.is_none_or(|(_, region)| region.block.is_none() || region.sync_memops)
        || gpu
            .context(0)
            .is_ok_and(|(_, context)| context.flags & CTX_SYNC_MEMOPS != 0)
}

fn check_device(gpu: &Gpu, address: usize, size: usize) -> Status {
    ensure(size == 0 || !gpu.is_pageable(address), INVALID_VALUE)
}

/// Checks a range, unless the stream is capturing: a graph's own memory does not exist yet.
fn check(
    gpu: &mut Gpu,
    stream: Handle,
    engine: Engine,
    start: usize,
    size: usize,
    needed: u32,
) -> Status {
    let context = gpu.stream(stream)?.1.context;
    match gpu.capture_of(stream)? {
        Some(_) => Ok(()),
        None => gpu.check_range(context, engine, start, size, needed),
    }
}

fn finish(gpu: &mut Gpu, stream: Handle, task: TaskId) -> Status {
    let context = gpu.stream(stream)?.1.context;
    gpu.wait_for(&[task]);
    gpu.fault(context)
}

fn queue_copy(
    gpu: &mut Gpu,
    to: usize,
    from: usize,
    size: usize,
    stream: Handle,
) -> Status<TaskId> {
    check(gpu, stream, Engine::Copy, to, size, Rights::READ_WRITE)?;
    check(gpu, stream, Engine::Copy, from, size, Rights::READ)?;
    gpu.submit(stream, Op::Copy { to, from, size })
}

fn queue_fill(
    gpu: &mut Gpu,
    start: usize,
    pattern: &[u8],
    count: usize,
    stream: Handle,
) -> Status<TaskId> {
    let size = count.checked_mul(pattern.len()).ok_or(INVALID_VALUE)?;
    ensure(start.is_multiple_of(pattern.len()), INVALID_VALUE)?;
    check(gpu, stream, Engine::Kernel, start, size, Rights::READ_WRITE)?;
    gpu.submit(
        stream,
        Op::Fill {
            start,
            size,
            pattern: pattern.into(),
        },
    )
}

fn fill(gpu: &mut Gpu, start: usize, pattern: &[u8], count: usize) -> Status {
    let task = queue_fill(gpu, start, pattern, count, 0)?;
    if must_wait(gpu, start) {
        finish(gpu, 0, task)
    } else {
        Ok(())
    }
}

fn each_row(
    rectangle: In<Rectangle>,
    mut copy: impl FnMut(usize, usize, usize) -> Status,
) -> Status {
    let Rectangle {
        from,
        to,
        width,
        height,
    } = rectangle.get()?;
    (0..height).try_for_each(|row| copy(to.row(row, width)?, from.row(row, width)?, width))
}

entry_points!(
    #[export(cuMemcpy = 4000, cuMemcpy_ptds = 7000)]
    fn copy(gpu: &mut Gpu, to: usize, from: usize, size: usize) -> Status {
        let task = queue_copy(gpu, to, from, size, 0)?;
        if must_wait(gpu, to) || must_wait(gpu, from) {
            finish(gpu, 0, task)
        } else {
            Ok(())
        }
    }

    #[export(cuMemcpyAsync = 4000, cuMemcpyAsync_ptsz = 7000)]
    fn copy_async(gpu: &mut Gpu, to: usize, from: usize, size: usize, stream: Handle) -> Status {
        let captured = gpu.capture_of(stream)?.is_some();
        if !captured && gpu.is_pageable(from) && !gpu.is_pageable(to) {
            check(gpu, stream, Engine::Copy, to, size, Rights::READ_WRITE)?;
            // SAFETY: the caller vouches for its own memory.
            let bytes = unsafe { std::slice::from_raw_parts(from as *const u8, size) }.to_vec();
            return gpu.submit(stream, Op::Write { to, bytes }).map(drop);
        }
        let task = queue_copy(gpu, to, from, size, stream)?;
        if !captured && gpu.is_pageable(to) {
            finish(gpu, stream, task)
        } else {
            Ok(())
        }
    }

    #[export(cuMemcpyHtoD_v2 = 3020, cuMemcpyHtoD_v2_ptds = 7000)]
    fn to_device(gpu: &mut Gpu, to: usize, from: usize, size: usize) -> Status {
        check_device(gpu, to, size)?;
        copy(gpu, to, from, size)
    }

    #[export(cuMemcpyDtoH_v2 = 3020, cuMemcpyDtoH_v2_ptds = 7000)]
    fn from_device(gpu: &mut Gpu, to: usize, from: usize, size: usize) -> Status {
        check_device(gpu, from, size)?;
        copy(gpu, to, from, size)
    }

    #[export(cuMemcpyDtoD_v2 = 3020, cuMemcpyDtoD_v2_ptds = 7000)]
    fn within_device(gpu: &mut Gpu, to: usize, from: usize, size: usize) -> Status {
        check_device(gpu, to, size)?;
        from_device(gpu, to, from, size)
    }

    #[export(cuMemcpyHtoDAsync_v2 = 3020, cuMemcpyHtoDAsync_v2_ptsz = 7000)]
    fn to_device_async(
        gpu: &mut Gpu,
        to: usize,
        from: usize,
        size: usize,
        stream: Handle,
    ) -> Status {
        check_device(gpu, to, size)?;
        copy_async(gpu, to, from, size, stream)
    }

    #[export(cuMemcpyDtoHAsync_v2 = 3020, cuMemcpyDtoHAsync_v2_ptsz = 7000)]
    fn from_device_async(
        gpu: &mut Gpu,
        to: usize,
        from: usize,
        size: usize,
        stream: Handle,
    ) -> Status {
        check_device(gpu, from, size)?;
        copy_async(gpu, to, from, size, stream)
    }

    #[export(cuMemcpyDtoDAsync_v2 = 3020, cuMemcpyDtoDAsync_v2_ptsz = 7000)]
    fn within_device_async(
        gpu: &mut Gpu,
        to: usize,
        from: usize,
        size: usize,
        stream: Handle,
    ) -> Status {
        check_device(gpu, to, size)?;
        from_device_async(gpu, to, from, size, stream)
    }

    #[export(cuMemcpy2D_v2 = 3020, cuMemcpy2D_v2_ptds = 7000)]
    fn copy_2d(gpu: &mut Gpu, rectangle: In<Rectangle>) -> Status {
        each_row(rectangle, |to, from, size| copy(gpu, to, from, size))
    }

    #[export(cuMemcpy2DAsync_v2 = 3020, cuMemcpy2DAsync_v2_ptsz = 7000)]
    fn copy_2d_async(gpu: &mut Gpu, rectangle: In<Rectangle>, stream: Handle) -> Status {
        each_row(rectangle, |to, from, size| {
            copy_async(gpu, to, from, size, stream)
        })
    }

    #[export(cuMemsetD8_v2 = 3020, cuMemsetD8_v2_ptds = 7000)]
    fn fill_8(gpu: &mut Gpu, start: usize, value: u8, count: usize) -> Status {
        fill(gpu, start, &[value], count)
    }

    #[export(cuMemsetD16_v2 = 3020, cuMemsetD16_v2_ptds = 7000)]
    fn fill_16(gpu: &mut Gpu, start: usize, value: u16, count: usize) -> Status {
        fill(gpu, start, &value.to_ne_bytes(), count)
    }

    #[export(cuMemsetD32_v2 = 3020, cuMemsetD32_v2_ptds = 7000)]
    fn fill_32(gpu: &mut Gpu, start: usize, value: u32, count: usize) -> Status {
        fill(gpu, start, &value.to_ne_bytes(), count)
    }

    #[export(cuMemsetD8Async = 3020, cuMemsetD8Async_ptsz = 7000)]
    fn fill_8_async(
        gpu: &mut Gpu,
        start: usize,
        value: u8,
        count: usize,
        stream: Handle,
    ) -> Status {
        queue_fill(gpu, start, &[value], count, stream).map(drop)
    }

    #[export(cuMemsetD16Async = 3020, cuMemsetD16Async_ptsz = 7000)]
    fn fill_16_async(
        gpu: &mut Gpu,
        start: usize,
        value: u16,
        count: usize,
        stream: Handle,
    ) -> Status {
        queue_fill(gpu, start, &value.to_ne_bytes(), count, stream).map(drop)
    }

    #[export(cuMemsetD32Async = 3020, cuMemsetD32Async_ptsz = 7000)]
    fn fill_32_async(
        gpu: &mut Gpu,
        start: usize,
        value: u32,
        count: usize,
        stream: Handle,
    ) -> Status {
        queue_fill(gpu, start, &value.to_ne_bytes(), count, stream).map(drop)
    }
);
