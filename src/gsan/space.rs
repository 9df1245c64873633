//! The two reservations, and what is mapped in them.

use std::ops::Range;
use std::sync::Arc;

use super::buddy::Buddy;
use super::layout::{GLOBALS_SIZE, Layout, Pool, STATE_STRIDE};
use crate::driver::Device;
use crate::driver::loader::log_failed_release;
use crate::driver::pointer::Location;
use crate::driver::vmm::{self, Mapping, Physical, Reservation};
use crate::error::{Error, Result};
use crate::registry::{self, Buffer, Kind};
use crate::sync::Mutex;

#[derive(Debug)]
pub struct Space {
    pub layout: &'static Layout,
    reserve: Reservation,
    globals: Reservation,
    /// Indexed by [`Pool`].
    trees: Vec<Mutex<Buddy>>,
}

impl Space {
    pub fn reserve(layout: &'static Layout) -> Result<Arc<Space>> {
        let capacities = layout.pools.iter().map(|pool| pool.capacity);
        Ok(Arc::new(Space {
            layout,
            reserve: Reservation::new(layout.reserve_size, layout.reserve_size)?,
            globals: Reservation::new(GLOBALS_SIZE, GLOBALS_SIZE)?,
            trees: capacities.map(Buddy::new).map(Mutex::new).collect(),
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
    pub fn abandon(&mut self) {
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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Own,
    Imported,
}

/// Memory that one device can read and write, and that the registry knows.
#[derive(Debug)]
pub struct Segment {
    range: Range<usize>,
    mapping: Option<Mapping>,
    pub physical: Physical,
}

impl Segment {
    pub fn map(
        range: Range<usize>,
        physical: Physical,
        device: Device,
        origin: Origin,
    ) -> Result<Segment> {
        let mapping = Mapping::new(range.clone(), &physical)?;
        vmm::grant_access(range.clone(), &[device])?;
        let kind = match origin {
            Origin::Own => Kind::Arena,
            Origin::Imported => {
                registry::imported::mark(range.clone());
                Kind::Foreign
            }
        };
        registry::insert(&Buffer::new(range.clone(), Location::on(device), kind));
        Ok(Segment {
            range,
            mapping: Some(mapping),
            physical,
        })
    }

    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// As dropping it does, but tells of a failure.
    pub fn unmap(&mut self) -> Result<()> {
        let Some(mapping) = self.mapping.take() else {
            return Ok(());
        };
        let unmapped = registry::departing(self.range(), || mapping.unmap());
        registry::imported::unmark(self.range());
        unmapped
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        log_failed_release(self.unmap());
    }
}
