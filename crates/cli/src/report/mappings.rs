//! The program's live `cuMemMap` mappings, grouped by the memory that they show.
//!
//! A program may map one handle at many addresses, which takes no more memory than mapping it once. The
//! driver keeps a handle's value for as long as the handle is mapped, so live mappings with the same
//! handle and size show the same memory. A mapping whose event has no handle is not recorded here.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::stacks::SiteIndex;
use crate::format::{Event, Source};

/// A handle, and the size that is mapped of it.
type Backing = (u64, usize);

/// The live mappings of one trace.
#[derive(Default)]
pub struct Mappings {
    by_address: FxHashMap<usize, (Backing, SiteIndex)>,
    by_backing: BTreeSet<(Backing, usize)>,
}

impl Mappings {
    pub fn count(&self) -> usize {
        self.by_address.len()
    }

    /// Records `event` if it maps a handle. Returns whether that memory is already mapped elsewhere.
    /// The caller has removed any older mapping at the event's address.
    pub fn add(&mut self, event: &Event, site: SiteIndex) -> bool {
        if event.handle == 0 || event.source != Source::Vmm || !event.operation.is_allocation() {
            return false;
        }
        let backing = (event.handle, event.size);
        let is_alias = self.address_of(backing).is_some();
        self.by_address.insert(event.address, (backing, site));
        self.by_backing.insert((backing, event.address));
        is_alias
    }

    /// Ends the mapping at `address`, if there is one. Gives another address at which its memory stays mapped.
    pub fn remove(&mut self, address: usize) -> Option<usize> {
        let (backing, _) = self.by_address.remove(&address)?;
        self.by_backing.remove(&(backing, address));
        self.address_of(backing)
    }

    /// Gives the site that made the mapping at `address`.
    pub fn site_at(&self, address: usize) -> Option<SiteIndex> {
        self.by_address.get(&address).map(|&(_, site)| site)
    }

    fn address_of(&self, backing: Backing) -> Option<usize> {
        let mut all = self.by_backing.range((backing, 0)..=(backing, usize::MAX));
        all.next().map(|&(_, address)| address)
    }
}
