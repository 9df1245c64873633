//! The bookkeeping of exports: their tickets, their slots on the board, and who must be told.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::time::Instant;

use super::service::Service;
use super::source::Source;
use super::ticket::{self, Ticket};
use super::wire::Notice;
use crate::error::{Error, Result};
use crate::intercept;
use crate::registry::{self, overlap};
use crate::sync::Mutex;

/// For each reservation. A run that is sent after each change would otherwise leave one every time.
const MAX_SUPERSEDED: usize = 64;

pub struct Export {
    pub range: Range<usize>,
    /// For the program's own VMM memory: a map beside the buffer in here changes its bounds.
    pub reservation: Option<Range<usize>>,
    /// The driver's, to notice a missed free. `None` for memory that only gpumem can free.
    pub identity: Option<u64>,
    /// Its stamp is 0 while the memory waits in a cache.
    pub ticket: Ticket,
    pub source: Source,
    pub importers: Vec<u64>,
    /// Counts up in the order in which runs are superseded.
    pub number: u64,
}

pub struct Table {
    pub by_base: BTreeMap<usize, Export>,
    /// VMM runs whose handles have ended. The program may not have freed what a holder is using, so
    /// a held mapping loses only the segments that are unmapped.
    superseded: Vec<Export>,
    /// The base of each slot's buffer.
    pub slots: slab::Slab<usize>,
    /// Keyed, so that one stamp does not give the next away.
    stamps: Option<(RandomState, u64)>,
    pub last_shared_release: Option<Instant>,
}

pub static TABLE: Mutex<Table> = Mutex::new(Table {
    by_base: BTreeMap::new(),
    superseded: Vec::new(),
    slots: slab::Slab::new(),
    stamps: None,
    last_shared_release: None,
});
static COUNT: AtomicUsize = AtomicUsize::new(0);

impl Export {
    pub fn is_live(&self) -> bool {
        self.ticket.stamp != 0
    }

    /// Asks the driver whether this is still the memory that was exported.
    pub fn is_unchanged(&self) -> Result<bool> {
        let Some(identity) = self.identity else {
            return Ok(true);
        };
        Ok(
            registry::describe(self.range.start)?
                .is_some_and(|now| now.buffer.identity == identity),
        )
    }
}

impl Table {
    pub fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = &Export> {
        let below_end = self
            .by_base
            .range(..range.end)
            .rev()
            .map(|(_, export)| export);
        below_end.take_while(|export| overlap(&export.range, range))
    }

    pub fn new_stamp(&mut self) -> u64 {
        let (keys, counter) = self.stamps.get_or_insert_default();
        *counter += 1;
        keys.hash_one(*counter).max(1)
    }

    /// The ticket of an exported buffer; a new one if a cache has recycled it.
    pub fn reissue(&mut self, service: &Service, range: &Range<usize>) -> Option<Ticket> {
        let export = self
            .by_base
            .get(&range.start)
            .filter(|export| export.range == *range)?;
        if export.is_live() {
            return Some(export.ticket);
        }
        let stamp = self.new_stamp();
        let ticket = &mut self.by_base.get_mut(&range.start)?.ticket;
        ticket.stamp = stamp;
        service.board.publish(ticket.backing, stamp);
        Some(*ticket)
    }

    pub fn release(&mut self, service: &Service, range: &Range<usize>) {
        let bases: Vec<usize> = self
            .overlapping(range)
            .map(|export| export.range.start)
            .collect();
        for base in bases {
            match self.by_base.remove(&base) {
                Some(export) if export.reservation.is_some() && !export.importers.is_empty() => {
                    service.board.retire(export.ticket.backing);
                    service.board.log(export.ticket.backing);
                    self.tell_importers(service, &export, 0..0);
                    self.supersede(service, export);
                }
                Some(export) => self.end_backing(service, &export),
                None => {}
            }
        }
        self.publish_count();
    }

    fn supersede(&mut self, service: &Service, mut export: Export) {
        export.number = self.superseded.last().map_or(0, |newest| newest.number + 1);
        let is_sibling = |other: &Export| other.reservation == export.reservation;
        if self
            .superseded
            .iter()
            .filter(|other| is_sibling(other))
            .count()
            >= MAX_SUPERSEDED
            && let Some(oldest) = self.superseded.iter().position(is_sibling)
        {
            let oldest = self.superseded.remove(oldest);
            self.end_backing(service, &oldest);
        }
        self.superseded.push(export);
    }

    pub fn release_superseded(&mut self, service: &Service, range: &Range<usize>) {
        let touched = self
            .superseded
            .extract_if(.., |export| overlap(&export.range, range));
        for mut export in touched.collect::<Vec<_>>() {
            let holes = export.source.take_unmapped(range);
            if export.source.has_segments() {
                let base = export.range.start;
                holes.into_iter().for_each(|hole| {
                    self.tell_importers(service, &export, hole.start - base..hole.end - base)
                });
                let age = self
                    .superseded
                    .partition_point(|other| other.number < export.number);
                self.superseded.insert(age, export);
            } else {
                self.end_backing(service, &export);
            }
        }
        self.publish_count();
    }

    fn end_backing(&mut self, service: &Service, export: &Export) {
        self.slots.remove(export.ticket.backing.slot as usize);
        service.board.release(export.ticket.backing);
        self.tell_importers(service, export, 0..0);
    }

    /// `hole` has offsets in the export.
    fn tell_importers(&mut self, service: &Service, export: &Export, hole: Range<usize>) {
        if !export.importers.is_empty() {
            let notice = Notice {
                backing: export.ticket.backing,
                offset: hole.start as u64,
                size: hole.len() as u64,
            };
            service.ring(&export.importers, &notice);
            self.last_shared_release = Some(Instant::now());
        }
    }

    pub fn publish_count(&self) {
        COUNT.store(self.slots.len(), Release);
    }

    pub fn check(&mut self, ticket: &Ticket) -> Result<&mut Export> {
        let base = self.slots.get(ticket.backing.slot as usize);
        let export = base.and_then(|base| self.by_base.get_mut(base));
        let export = export.filter(|export| export.ticket.backing == ticket.backing);
        let export = export.ok_or(Error::StaleHandle)?;
        if !export.ticket.names_same_memory(ticket) {
            return Err(ticket::altered());
        }
        let is_current = export.is_live() && export.ticket.stamp == ticket.stamp;
        if !is_current || !(intercept::verify() || export.is_unchanged()?) {
            return Err(Error::StaleHandle);
        }
        Ok(export)
    }
}

#[inline]
pub fn any() -> bool {
    COUNT.load(Acquire) > 0
}
