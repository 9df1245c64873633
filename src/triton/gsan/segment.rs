//! One mapping in a reservation of gpumem's.

use std::ops::Range;

use crate::base::error::Result;
use crate::driver::Device;
use crate::driver::loader::log_failed_release;
use crate::driver::pointer::Location;
use crate::driver::vmm::{self, Mapping, Physical};
use crate::lifecycle::owner::Registration;
use crate::registry::{self, Buffer, Kind, State};

/// Memory that one device can read and write, and that the registry knows.
#[derive(Debug)]
pub struct Segment {
    buffer: Buffer,
    mapping: Option<Mapping>,
    pub physical: Physical,
}

impl Segment {
    /// Maps `physical` at `range`. `kind` is [`Kind::Foreign`] for a peer's memory, and else [`Kind::Gsan`].
    pub fn map(
        range: Range<usize>,
        physical: Physical,
        device: Device,
        kind: Kind,
        owner: &Registration,
    ) -> Result<Segment> {
        let mapping = Mapping::new(range.clone(), &physical)?;
        vmm::grant_access(range.clone(), &[device])?;
        if kind == Kind::Foreign {
            registry::imported::mark(range.clone());
        }
        let buffer = Buffer::new(range, Location::on(device), kind).owned(owner.ownership(0));
        let segment = Segment {
            buffer,
            mapping: Some(mapping),
            physical,
        };
        segment.record(State::Live)?;
        Ok(segment)
    }

    pub fn record(&self, state: State) -> Result<()> {
        let mut buffer = self.buffer.clone();
        buffer.entry.state = state;
        Ok(registry::insert(&buffer)?)
    }

    pub fn range(&self) -> Range<usize> {
        self.buffer.range()
    }

    pub fn device(&self) -> Device {
        self.buffer.entry.location.device
    }

    pub fn is_imported(&self) -> bool {
        self.buffer.entry.kind == Kind::Foreign
    }

    /// Unmaps the segment as dropping it would, but reports a failure.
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
