//! The two reservations, and the places of allocations in them.

use std::ops::Range;
use std::sync::Arc;

use super::layout::{GLOBALS_SIZE, Layout, Pool, STATE_STRIDE};
use crate::alloc::space::Space as Offsets;
use crate::base::error::{Error, Result};
use crate::base::sync::{Mutex, Rank};
use crate::driver::loader::log_failed_release;
use crate::driver::vmm::Reservation;

#[derive(Debug)]
pub struct Space {
    pub layout: &'static Layout,
    reserve: Reservation,
    globals: Reservation,
    /// The free offsets of each pool, indexed by [`Pool`].
    pools: Vec<Mutex<Offsets>>,
}

impl Space {
    pub fn reserve(layout: &'static Layout) -> Result<Arc<Space>> {
        let mut pools = Vec::new();
        for pool in layout.pools {
            pools.push(Mutex::new(Rank::Leaf, Offsets::new(pool.capacity as u64)?));
        }
        Ok(Arc::new(Space {
            layout,
            reserve: Reservation::new(layout.reserve_size, layout.reserve_size)?,
            globals: Reservation::new(GLOBALS_SIZE, GLOBALS_SIZE)?,
            pools,
        }))
    }

    pub fn reserve_base(&self) -> usize {
        self.reserve.range().start
    }

    pub fn globals_base(&self) -> usize {
        self.globals.range().start
    }

    pub fn state_address(&self, rank: usize) -> usize {
        self.globals_base() + rank * STATE_STRIDE
    }

    /// Takes the lowest free block for `size` bytes. As in Triton, a block's size is a power of two, and its
    /// offset is a multiple of that.
    pub fn take(self: &Arc<Self>, pool: Pool, size: usize) -> Result<Slot> {
        let layout = self.layout.pool(pool)?;
        let length = size.checked_next_power_of_two().unwrap_or(1 << 63) as u64;
        let taken = self.pools[pool as usize].lock().allocate(length, length);
        let start = taken.map_err(|_| {
            Error::OutOfMemory(format!(
                "GSan's pool of {} GiB has no room for {size} bytes, which take a power of two",
                layout.capacity >> 30
            ))
        })?;
        let offset = start as usize;
        let [real, shadow] = layout.place(self.reserve_base(), offset..offset + size);
        Ok(Slot {
            real,
            shadow,
            pool,
            block: Some(start..start + length),
            space: self.clone(),
        })
    }
}

/// The addresses of one allocation, which go back to their pool when this is dropped.
#[derive(Debug)]
pub struct Slot {
    pub real: Range<usize>,
    pub shadow: Range<usize>,
    pub pool: Pool,
    block: Option<Range<u64>>,
    space: Arc<Space>,
}

impl Slot {
    /// Keeps the addresses out of use for good, because something is still mapped there.
    pub fn leak(&mut self) {
        self.block = None;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(Range { start, end }) = self.block {
            let mut offsets = self.space.pools[self.pool as usize].lock();
            log_failed_release(offsets.free(start, end - start));
        }
    }
}
