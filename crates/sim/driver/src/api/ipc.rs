//! CUDA's own IPC, for plain memory, and dma-bufs.

use super::memory::free_when_idle;
use super::prelude::*;
use crate::model::ticket::{HANDLE_DESCRIPTOR, Purpose, Ticket};

// `CUmemRangeHandleType`.
const DMA_BUF: u32 = 1;
const HOST_PAGE: usize = 4096;

/// Where the pages behind a region end. VMM mappings that touch count as one, up to `limit`.
fn end_of_pages(gpu: &Gpu, base: usize, region: &Region, limit: usize) -> usize {
    let mut end = (base + region.size).next_multiple_of(PAGE);
    while region.kind == Kind::Mapped
        && end < limit
        && let Some(next) = gpu.memory.regions.get(&end)
        && next.kind == Kind::Mapped
    {
        end += next.size;
    }
    end
}

entry_points!(
    #[export(cuIpcGetMemHandle = 4010)]
    fn get(gpu: &mut Gpu, out: Out<Ticket>, address: usize) -> Status {
        gpu.current()?;
        let (base, region) = gpu.memory.find(address).ok_or(INVALID_VALUE)?;
        ensure(region.kind == Kind::Plain, INVALID_VALUE)?;
        let mut ticket = Ticket::for_region(base, region, gpu.driver.process)?;
        // A handle names a place in a block, so a small buffer's successor there has the same one.
        ticket.buffer_id = 0;
        out.set(ticket.sealed(Purpose::Ipc))
    }

    // Nothing can import the descriptor.
    #[export(cuMemGetHandleForAddressRange = 11070)]
    fn get_dma_buf(
        gpu: &mut Gpu,
        out: Out<Ticket>,
        address: usize,
        size: usize,
        kind: u32,
        flags: u64,
    ) -> Status {
        gpu.current()?;
        let is_aligned = (address | size).is_multiple_of(HOST_PAGE);
        ensure(
            kind == DMA_BUF && flags <= 1 && size > 0 && is_aligned,
            INVALID_VALUE,
        )?;
        let (base, region) = gpu.memory.find(address).ok_or(INVALID_VALUE)?;
        ensure(
            matches!(region.kind, Kind::Plain | Kind::Mapped),
            INVALID_VALUE,
        )?;
        let end = address.checked_add(size).ok_or(INVALID_VALUE)?;
        ensure(end <= end_of_pages(gpu, base, region, end), INVALID_VALUE)?;
        let ticket = Ticket {
            handle_types: HANDLE_DESCRIPTOR,
            ..Ticket::for_region(base, region, gpu.driver.process)?
        };
        ticket.export(&out, HANDLE_DESCRIPTOR)
    }

    #[export(cuIpcOpenMemHandle = 4010, cuIpcOpenMemHandle_v2 = 11000)]
    fn open(gpu: &mut Gpu, out: Out<usize>, ticket: Ticket, flags: u32) -> Status {
        let (context, device) = gpu.current()?;
        ensure(flags <= 1, INVALID_VALUE)?;
        ensure(
            ticket.checked(Purpose::Ipc)?.origin != gpu.driver.process,
            INVALID_CONTEXT,
        )?;
        let owner = gpu.owner_for(context);
        out.set_with(|| gpu.import_region(&ticket, Kind::Opened, owner, device))
    }

    #[export(cuIpcCloseMemHandle = 4010)]
    fn close(gpu: &mut Gpu, address: usize) -> Status {
        gpu.current()?;
        gpu.memory.starting_at(address, &[Kind::Opened])?;
        let key = *gpu.memory.opened_at.get(&address).ok_or(INVALID_VALUE)?;
        if let Some(opened) = gpu.memory.opened.get_mut(&key).filter(|it| it.count > 1) {
            opened.count -= 1;
            return Ok(());
        }
        // An open during the wait gets a mapping of its own.
        gpu.memory.opened.remove(&key);
        gpu.memory.opened_at.remove(&address);
        free_when_idle(gpu, address, &[Kind::Opened])
    }
);
