//! The registry's writer: the tree, and what only writers need to know of each record.

use std::collections::VecDeque;
use std::ops::Range;

use super::pools::RecordId;
use super::tree::{Tree, Writer};
use super::{Buffer, Entry, Kind};
use crate::driver::Context;
use crate::sync::{Apart, ShortMutex};

/// The records of this many freed buffers keep their slots, hidden. The driver tends to give the
/// same range again, and rebuilding its slots would be most of the cost of following a small buffer.
const KEPT_HIDDEN: usize = 16;

pub static TREE: Tree = Tree::new();
pub static BOOKS: Apart<ShortMutex<Books>> = Apart(ShortMutex::new(Books::new()));

pub struct Books {
    pub writer: Writer,
    /// By record id.
    details: Vec<Details>,
    /// A ring. A record that it names may have been shown again, or removed.
    hidden: [RecordId; KEPT_HIDDEN],
    next_hidden: usize,
    pub pageable: Vec<usize>,
    pub last_claim: u32,
    /// Identities: a whole free can come between the driver's description and another thread's claim.
    pub just_freed: VecDeque<u64>,
}

#[derive(Clone, Copy, Default)]
pub struct Details {
    context: Option<Context>,
    pub identity: u64,
    /// 0 unless the buffer's free is under way.
    pub claim: u32,
    presence: Presence,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Presence {
    #[default]
    Absent,
    Shown,
    Hidden,
}

impl Books {
    pub const fn new() -> Books {
        Books {
            writer: Writer::new(),
            details: Vec::new(),
            hidden: [RecordId(0); KEPT_HIDDEN],
            next_hidden: 0,
            pageable: Vec::new(),
            last_claim: 0,
            just_freed: VecDeque::new(),
        }
    }

    #[inline(always)]
    pub fn details(&mut self, id: RecordId) -> &mut Details {
        &mut self.details[id.0 as usize]
    }

    #[inline(always)]
    pub fn insert(&mut self, buffer: &Buffer) -> Option<RecordId> {
        let id = match TREE.exactly(&self.writer, &buffer.entry.range) {
            Some(id) if buffer.entry.fits() => {
                TREE.retag(&mut self.writer, id, &buffer.entry);
                TREE.touch(&mut self.writer);
                id
            }
            _ => self.replace(buffer.entry.clone())?,
        };
        *self.details(id) = Details {
            context: buffer.context,
            identity: buffer.identity,
            claim: 0,
            presence: Presence::Shown,
        };
        Some(id)
    }

    #[inline(never)]
    fn replace(&mut self, entry: Entry) -> Option<RecordId> {
        self.forget(&entry.range);
        let id = TREE.insert(&mut self.writer, &entry)?;
        if self.details.len() <= id.0 as usize {
            self.details.resize(id.0 as usize + 1, Details::default());
        }
        Some(id)
    }

    pub fn remove(&mut self, id: RecordId) {
        TREE.remove(&mut self.writer, id);
        *self.details(id) = Details::default();
    }

    /// As [`Self::remove`], for a range that may well come back.
    #[inline(always)]
    pub fn hide(&mut self, id: RecordId) {
        self.next_hidden = (self.next_hidden + 1) % KEPT_HIDDEN;
        let oldest = std::mem::replace(&mut self.hidden[self.next_hidden], id);
        if self.details(oldest).presence == Presence::Hidden {
            self.remove(oldest);
        }
        TREE.hide(&mut self.writer, id);
        *self.details(id) = Details {
            presence: Presence::Hidden,
            ..Details::default()
        };
    }

    pub fn forget(&mut self, range: &Range<usize>) {
        let mut rest = range.clone();
        while let Some(id) = TREE.first_in(&self.writer, &rest) {
            rest.start = TREE.range(id).end;
            self.remove(id);
        }
    }

    pub fn forget_pageable(&mut self) {
        while let Some(address) = self.pageable.pop() {
            match TREE.find(&self.writer, address) {
                Some((id, entry)) if entry.kind == Kind::Pageable => self.remove(id),
                _ => {}
            }
        }
    }

    #[inline(always)]
    pub fn find(&self, address: usize) -> Option<(RecordId, Buffer)> {
        let (id, entry) = TREE.find(&self.writer, address)?;
        Some((id, self.complete(id, entry)))
    }

    #[inline(always)]
    fn complete(&self, id: RecordId, entry: Entry) -> Buffer {
        let details = &self.details[id.0 as usize];
        Buffer {
            entry,
            context: details.context,
            identity: details.identity,
        }
    }

    pub fn buffers(&self) -> impl Iterator<Item = (RecordId, Buffer)> {
        let ids = (0..self.details.len() as u32).map(RecordId);
        ids.filter(|id| self.details[id.0 as usize].presence == Presence::Shown)
            .filter_map(|id| Some((id, self.complete(id, TREE.entry(id)?))))
    }

    /// Leaves out the hidden records.
    pub fn len(&self) -> usize {
        let is_hidden = |&(place, id): &(usize, &RecordId)| {
            let details = self.details.get(id.0 as usize);
            details.is_some_and(|details| details.presence == Presence::Hidden)
                && !self.hidden[..place].contains(id)
        };
        self.writer.records() - self.hidden.iter().enumerate().filter(is_hidden).count()
    }
}
