//! The symmetric heap: one `ncclMemAlloc` block, divided by a [`Space`].
//!
//! A buffer's offset depends only on the heap's size and on the calls so far, so ranks that make the same
//! calls agree on it without a message. The heap never grows. A free waits for no GPU work, and a reused
//! range is not zeroed.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::nccl;
use super::space::{self, Space};
use crate::base::error::{Result, invalid};
use crate::base::sync::{Map, Mutex, Rank, new_map};
use crate::driver::loader::log_failed_release;
use crate::driver::pointer::buffer_id;

/// NCCL requires a window's offset to be a multiple of this.
const DEFAULT_ALIGNMENT: usize = 4096;

/// Each heap's base and identity.
static BLOCKS: Mutex<Vec<(usize, Option<u64>)>> = Mutex::new(Rank::Leaf, Vec::new());
static ANY_MADE: AtomicBool = AtomicBool::new(false);

/// Fails if a heap starts at `address`: `ncclMemFree` of its first buffer would free the whole heap.
#[inline]
pub fn refuse_whole_free(address: usize) -> Result<()> {
    match ANY_MADE.load(Relaxed) && starts_at(address) {
        true => Err(invalid!(
            "{address:#x} belongs to a heap: use gpumem_heap_free or gpumem_heap_destroy"
        )),
        false => Ok(()),
    }
}

#[inline(never)]
fn starts_at(address: usize) -> bool {
    BLOCKS.lock().iter().any(|&(base, _)| base == address)
        && buffer_id(address).is_ok_and(|identity| BLOCKS.lock().contains(&(address, identity)))
}

#[derive(Debug)]
pub struct Heap {
    base: usize,
    size: usize,
    /// The driver's buffer id, which tells the block from a later one at its address.
    identity: Option<u64>,
    buffers: Mutex<Buffers>,
}

#[derive(Debug)]
struct Buffers {
    space: Space,
    size_at: Map<usize, usize>,
}

impl Heap {
    /// Makes a heap on the current device. The block's own rounding is unused, since ranks may differ in it.
    pub fn new(size: usize) -> Result<Heap> {
        let size = round_up(size, DEFAULT_ALIGNMENT);
        let space = Space::new(size as u64)?;
        let base = nccl::allocate(size)?;
        let identity = buffer_id(base).inspect_err(|_| log_failed_release(nccl::free(base)))?;
        ANY_MADE.store(true, Relaxed);
        BLOCKS.lock().push((base, identity));
        Ok(Heap {
            base,
            identity,
            size,
            buffers: Mutex::new(
                Rank::Leaf,
                Buffers {
                    space,
                    size_at: new_map(),
                },
            ),
        })
    }

    /// Frees the heap's block, with every buffer in it. After a failure the heap is intact.
    pub fn release(&self) -> Result<()> {
        // Where NCCL uses plain memory, a device reset may have freed the block already.
        let exists = buffer_id(self.base)? == self.identity;
        // The record goes before the free, since another thread may be given the same block straight after.
        let own = (self.base, self.identity);
        BLOCKS.lock().retain(|&block| block != own);
        match exists {
            true => nccl::free(self.base).inspect_err(|_| BLOCKS.lock().push(own)),
            false => Ok(()),
        }
    }

    pub fn range(&self) -> Range<usize> {
        self.base..self.base + self.size
    }

    /// The number of buffers, and the sum of their rounded sizes.
    pub fn usage(&self) -> (usize, usize) {
        let buffers = self.buffers.lock();
        (buffers.size_at.len(), buffers.space.used() as usize)
    }

    /// Gives a new buffer's address. Alignment 0 means the default, and size 0 gives address 0.
    pub fn allocate(&self, size: usize, alignment: usize) -> Result<usize> {
        let alignment = match alignment {
            0 => DEFAULT_ALIGNMENT,
            asked => asked,
        };
        space::check_alignment(alignment as u64)?;
        if size == 0 {
            return Ok(0);
        }
        // Without this rounding, nearly every buffer would leave a hole too small for an aligned one.
        let size = round_up(size, alignment.min(DEFAULT_ALIGNMENT));
        let mut buffers = self.buffers.lock();
        let offset = buffers.space.allocate(size as u64, alignment as u64)? as usize;
        buffers.size_at.insert(offset, size);
        Ok(self.base + offset)
    }

    pub fn free(&self, address: usize) -> Result<()> {
        let offset = self.offset_of(address)?;
        let mut buffers = self.buffers.lock();
        let size = buffers.size_at.remove(&offset).ok_or_else(|| {
            invalid!("no buffer starts at {address:#x}: it is inside one, or already free")
        })?;
        buffers.space.free(offset as u64, size as u64)
    }

    pub fn offset_of(&self, address: usize) -> Result<usize> {
        let range = self.range();
        if !range.contains(&address) {
            return Err(invalid!("{address:#x} is outside the heap at {range:#x?}"));
        }
        Ok(address - self.base)
    }
}

/// A size too large to round stays as it is, for the space to refuse.
fn round_up(size: usize, power_of_two: usize) -> usize {
    let mask = power_of_two - 1;
    size.checked_add(mask).map_or(size, |sum| sum & !mask)
}
