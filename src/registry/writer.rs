//! The registry's writer: the tree, and what only writers need to know of each record.

use std::collections::VecDeque;
use std::ops::Range;

use slab::Slab;

use super::entry::{Buffer, Entry, Kind, OwnerId, Ownership};
use super::pools::RecordId;
use super::tree::{Tree, TreeWriter};
use crate::base::sync::{CachePadded, Rank, SpinMutex};
use crate::driver::Context;

/// The records of this many freed buffers keep their slots, hidden. The driver tends to give the
/// same range again, and rebuilding its slots would be most of the cost of following a small buffer.
const KEPT_HIDDEN: usize = 16;
/// gpumem's own buffer ids start here. The driver counts up from 1, so the two never meet.
const FIRST_OWN_ID: u64 = 1 << 62;

pub static TREE: Tree = Tree::new();
pub static WRITER: CachePadded<SpinMutex<RegistryWriter>> =
    CachePadded::new(SpinMutex::new(Rank::Registry, RegistryWriter::new()));

pub struct RegistryWriter {
    pub tree: TreeWriter,
    /// Each record's details, by [`RecordId::key`].
    details: Slab<Details>,
    /// A ring of the last hidden records. One that it names may have been shown again, or removed.
    hidden: [RecordId; KEPT_HIDDEN],
    next_hidden: usize,
    pub pageable: Vec<usize>,
    pub last_claim: u32,
    last_own_id: u64,
    /// The driver's ids of the last freed buffers: a whole free can come between a description and a claim.
    pub just_freed: VecDeque<u64>,
}

#[derive(Clone, Copy, Default)]
pub struct Details {
    /// A context's handle, or 0.
    context: usize,
    pub driver_id: u64,
    own_id: u64,
    /// An [`Ownership`] in two parts, which take less room.
    pub owner: Option<OwnerId>,
    slot: u32,
    pub is_exposed: bool,
    /// The number of the claim on the buffer, or 0 if no free has begun.
    pub claim: u32,
    is_hidden: bool,
}

impl RegistryWriter {
    pub const fn new() -> RegistryWriter {
        RegistryWriter {
            tree: TreeWriter::new(),
            details: Slab::new(),
            hidden: [RecordId(0); KEPT_HIDDEN],
            next_hidden: 0,
            pageable: Vec::new(),
            last_claim: 0,
            last_own_id: 0,
            just_freed: VecDeque::new(),
        }
    }

    #[inline(always)]
    pub fn details(&mut self, id: RecordId) -> &mut Details {
        &mut self.details[id.key()]
    }

    /// As [`Self::details`], for a record that may have been removed.
    #[inline(always)]
    pub fn details_if_any(&self, id: RecordId) -> Option<&Details> {
        self.details.get(id.key())
    }

    /// Records `buffer` in place of whatever overlaps it. Gives `None` if it cannot be recorded.
    #[inline(always)]
    pub fn insert(&mut self, buffer: &Buffer) -> Option<RecordId> {
        let id = match TREE.exactly(&self.tree, &buffer.entry.range) {
            Some(id) if buffer.entry.fits() => {
                TREE.retag(&mut self.tree, id, &buffer.entry);
                TREE.touch(&mut self.tree);
                id
            }
            _ => self.replace(buffer.entry.clone())?,
        };
        self.last_own_id += 1;
        *self.details(id) = Details {
            context: buffer.context.map_or(0, |context| context.0),
            driver_id: buffer.driver_id,
            own_id: buffer
                .ownership
                .map_or(0, |_| FIRST_OWN_ID + self.last_own_id),
            owner: buffer.ownership.map(|it| it.owner),
            slot: buffer.ownership.map_or(0, |it| it.slot),
            is_exposed: false,
            claim: 0,
            is_hidden: false,
        };
        Some(id)
    }

    #[inline(never)]
    fn replace(&mut self, entry: Entry) -> Option<RecordId> {
        self.forget(&entry.range);
        let vacant = self.details.vacant_entry();
        let id = TREE.insert(&mut self.tree, RecordId::of_key(vacant.key()), &entry)?;
        vacant.insert(Details::default());
        Some(id)
    }

    pub fn remove(&mut self, id: RecordId) {
        TREE.remove(&mut self.tree, id);
        self.details.remove(id.key());
    }

    /// As [`Self::remove`], for a range that may well come back.
    #[inline(always)]
    pub fn hide(&mut self, id: RecordId) {
        self.next_hidden = (self.next_hidden + 1) % KEPT_HIDDEN;
        let oldest = std::mem::replace(&mut self.hidden[self.next_hidden], id);
        if self.details_if_any(oldest).is_some_and(|it| it.is_hidden) {
            self.remove(oldest);
        }
        TREE.hide(&mut self.tree, id);
        *self.details(id) = Details {
            is_hidden: true,
            ..Details::default()
        };
    }

    pub fn forget(&mut self, range: &Range<usize>) {
        let mut rest = range.clone();
        while let Some(id) = TREE.first_in(&self.tree, &rest) {
            rest.start = TREE.range(id).end;
            self.remove(id);
        }
    }

    pub fn forget_pageable(&mut self) {
        while let Some(address) = self.pageable.pop() {
            match TREE.find(&self.tree, address) {
                Some((id, entry)) if entry.kind == Kind::Pageable => self.remove(id),
                _ => {}
            }
        }
    }

    #[inline(always)]
    pub fn find(&self, address: usize) -> Option<(RecordId, Buffer)> {
        let (id, entry) = TREE.find(&self.tree, address)?;
        Some((id, self.complete(id, entry)))
    }

    #[inline(always)]
    fn complete(&self, id: RecordId, entry: Entry) -> Buffer {
        let details = &self.details[id.key()];
        Buffer {
            entry,
            context: Context::from_handle(details.context),
            driver_id: details.driver_id,
            own_id: details.own_id,
            ownership: (details.owner).map(|owner| Ownership {
                owner,
                slot: details.slot,
            }),
            is_exposed: details.is_exposed,
        }
    }

    pub fn buffers(&self) -> impl Iterator<Item = (RecordId, Buffer)> {
        let ids = self.details.iter().map(|(key, _)| RecordId::of_key(key));
        ids.filter_map(|id| Some((id, self.complete(id, TREE.entry(id)?))))
    }

    /// The number of records, without the hidden ones.
    pub fn len(&self) -> usize {
        self.details.iter().filter(|(_, it)| !it.is_hidden).count()
    }
}
