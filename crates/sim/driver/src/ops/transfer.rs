//! Reads and writes memory as a device would.

use crate::model::region::{Kind, Region, Rights};
use crate::model::{Gpu, Handle};
use gpumem_sim_common::settings::PAGE;
use gpumem_sim_common::status::*;

/// Who touches the memory. A copy engine can go through the device that owns it; a kernel cannot.
#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    Copy,
    Kernel,
}

impl Gpu {
    /// Whether the address is ordinary host memory, which the driver takes on trust.
    pub fn is_pageable(&self, address: usize) -> bool {
        address != 0 && self.memory.find(address).is_none() && !self.memory.space.owns(address)
    }

    pub fn permits(&self, context: Handle, engine: Engine, region: &Region, needed: u32) -> bool {
        let Some(context) = self.contexts.0.get(&context) else {
            return false;
        };
        // A green context reaches what its primary context reaches.
        let primary = context.primary.and_then(|it| self.contexts.0.get(&it));
        let context = primary.unwrap_or(context);
        let pool = self.memory.pools.0.get(&region.owner);
        let rights = pool.map_or(region.rights, |pool| pool.rights);
        let allows = |device| rights.get(device) & needed == needed;
        region.block.is_none()
            || allows(context.device)
            || engine == Engine::Copy && allows(region.device)
            || context.peers.contains(&region.owner)
    }

    /// Checks that the context may use all of the range. Only VMM mappings run on into each other.
    pub fn check_range(
        &self,
        context: Handle,
        engine: Engine,
        start: usize,
        size: usize,
        needed: u32,
    ) -> Status {
        let end = start.checked_add(size).ok_or(INVALID_VALUE)?;
        if size == 0 || engine == Engine::Copy && self.is_pageable(start) {
            return Ok(());
        }
        let mut address = start;
        while address < end {
            let (base, region) = self.memory.find(address).ok_or(INVALID_VALUE)?;
            ensure(self.permits(context, engine, region, needed), INVALID_VALUE)?;
            address = base + region.size;
            ensure(address >= end || region.kind == Kind::Mapped, INVALID_VALUE)?;
        }
        Ok(())
    }

    /// Where the byte at a checked address really is, and how many follow it there.
    fn locate(&self, address: usize) -> (usize, usize) {
        match self.memory.find(address) {
            Some((
                base,
                Region {
                    block: Some(block), ..
                },
            )) => block.bytes_at(address - base + base % PAGE),
            _ => (address, usize::MAX),
        }
    }

    pub fn copy(&self, context: Handle, to: usize, from: usize, size: usize) -> Status {
        self.check_range(context, Engine::Copy, to, size, Rights::READ_WRITE)?;
        self.check_range(context, Engine::Copy, from, size, Rights::READ)?;
        let mut done = 0;
        while done < size {
            let (target, room) = self.locate(to + done);
            let (source, available) = self.locate(from + done);
            let length = (size - done).min(room).min(available);
            // SAFETY: each side is memory that the driver holds, or that the caller vouched for.
            unsafe { (target as *mut u8).copy_from(source as *const u8, length) };
            done += length;
        }
        Ok(())
    }

    /// Repeats `pattern` over the range, whose start and size are multiples of its length.
    pub fn fill(&self, context: Handle, start: usize, size: usize, pattern: &[u8]) -> Status {
        self.check_range(context, Engine::Kernel, start, size, Rights::READ_WRITE)?;
        let zeroing = pattern.iter().all(|&byte| byte == 0);
        let mut done = 0;
        while done < size {
            let (target, room) = self.locate(start + done);
            let length = (size - done).min(room);
            match self.memory.find(start + done) {
                Some((
                    base,
                    Region {
                        block: Some(block), ..
                    },
                )) if zeroing && length == PAGE => block.zero_page_at(start + done - base),
                // SAFETY: the range was checked, so the driver holds this memory.
                _ => unsafe { repeat(target as *mut u8, length, pattern) },
            }
            done += length;
        }
        Ok(())
    }

    pub fn read_word(&self, context: Handle, address: usize) -> Status<u32> {
        self.check_range(context, Engine::Kernel, address, 4, Rights::READ)?;
        // SAFETY: the driver holds this memory, and the entry point checked the alignment.
        Ok(unsafe { (self.locate(address).0 as *const u32).read_volatile() })
    }
}

/// # Safety
/// `target` must be valid for `length` bytes, which is no less than the pattern.
unsafe fn repeat(target: *mut u8, length: usize, pattern: &[u8]) {
    // SAFETY: every write ends within `length`.
    unsafe {
        target.copy_from(pattern.as_ptr(), pattern.len());
        let mut done = pattern.len();
        while done < length {
            let step = done.min(length - done);
            target.add(done).copy_from_nonoverlapping(target, step);
            done += step;
        }
    }
}
