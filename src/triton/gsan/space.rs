//! The two reservations, and the places of allocations in them.

use std::ops::Range;
use std::sync::Arc;

use super::buddy::Buddy;
use super::layout::{GLOBALS_SIZE, Layout, Pool, STATE_STRIDE};
use crate::base::error::{Error, Result};
use crate::base::sync::{Mutex, Rank};
use crate::driver::vmm::Reservation;

#[derive(Debug)]
pub struct Space {
    pub layout: &'static Layout,
    reserve: Reservation,
    globals: Reservation,
    /// The tree of each pool, indexed by [`Pool`].
    trees: Vec<Mutex<Buddy>>,
}

impl Space {
    pub fn reserve(layout: &'static Layout) -> Result<Arc<Space>> {
        let capacities = layout.pools.iter().map(|pool| pool.capacity);
        Ok(Arc::new(Space {
            layout,
            reserve: Reservation::new(layout.reserve_size, layout.reserve_size)?,
            globals: Reservation::new(GLOBALS_SIZE, GLOBALS_SIZE)?,
            trees: capacities
                .map(Buddy::new)
                .map(|tree| Mutex::new(Rank::Leaf, tree))
                .collect(),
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

    pub fn take(self: &Arc<Self>, pool: Pool, size: usize) -> Result<Slot> {
        let layout = self.layout.pool(pool)?;
        let mut tree = self.trees[pool as usize].lock();
        let offset = tree.take(size).ok_or_else(|| {
            Error::OutOfMemory(format!(
                "GSan's pool of {} GiB has no room for {size} bytes; its largest free block has {}",
                layout.capacity >> 30,
                tree.largest_free()
            ))
        })?;
        let [real, shadow] = layout.place(self.reserve_base(), offset..offset + size);
        Ok(Slot {
            real,
            shadow,
            pool,
            offset: Some(offset),
            space: self.clone(),
        })
    }
}

/// The addresses of one allocation, which go back to the tree when this is dropped.
#[derive(Debug)]
pub struct Slot {
    pub real: Range<usize>,
    pub shadow: Range<usize>,
    pub pool: Pool,
    offset: Option<usize>,
    space: Arc<Space>,
}

impl Slot {
    /// Keeps the addresses out of use for good, because something is still mapped there.
    pub fn leak(&mut self) {
        self.offset = None;
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(offset) = self.offset {
            self.space.trees[self.pool as usize]
                .lock()
                .give_back(offset);
        }
    }
}
