//! One mapping in a reservation of gpumem's.

use std::ops::Range;

use crate::driver::Device;
use crate::driver::loader::log_failed_release;
use crate::driver::pointer::Location;
use crate::driver::vmm::{self, Mapping, Physical};
use crate::error::Result;
use crate::registry::{self, Buffer, Kind};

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
