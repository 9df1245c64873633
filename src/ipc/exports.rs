//! The buffers that this process has exported, and the end of their tickets.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering::*};
use std::time::Instant;

use super::board::SLOTS;
use super::service::{self, Service};
use super::source::Source;
use super::ticket::{self, MAGIC, PROTOCOL, Ticket};
use super::wire::{self, Notice, Reply, Request};
use crate::driver::stream::RelaxedCapture;
use crate::error::{Error, Result, invalid};
use crate::process::PrivateFd;
use crate::registry::{self, Entry, Kind, overlap};
use crate::sync::Mutex;
use crate::{devices, intercept};

/// For each reservation. A run that is sent after each change would otherwise leave one every time.
const MAX_SUPERSEDED: usize = 64;

struct Export {
    range: Range<usize>,
    /// For the program's own VMM memory: a map beside the buffer in here changes its bounds.
    reservation: Option<Range<usize>>,
    /// The driver's, to notice a missed free. `None` for memory that only gpumem can free.
    identity: Option<u64>,
    /// Its stamp is 0 while the memory waits in a cache.
    ticket: Ticket,
    source: Source,
    importers: Vec<u64>,
    /// Counts up in the order in which runs are superseded.
    number: u64,
}

struct Table {
    by_base: BTreeMap<usize, Export>,
    /// VMM runs whose handles have ended. The program may not have freed what a holder is using, so
    /// a held mapping loses only the segments that are unmapped.
    superseded: Vec<Export>,
    /// The base of each slot's buffer.
    slots: slab::Slab<usize>,
    /// Keyed, so that one stamp does not give the next away.
    stamps: Option<(RandomState, u64)>,
    last_shared_release: Option<Instant>,
}

static TABLE: Mutex<Table> = Mutex::new(Table {
    by_base: BTreeMap::new(),
    superseded: Vec::new(),
    slots: slab::Slab::new(),
    stamps: None,
    last_shared_release: None,
});
static COUNT: AtomicUsize = AtomicUsize::new(0);

impl Export {
    fn is_live(&self) -> bool {
        self.ticket.stamp != 0
    }

    /// Asks the driver whether this is still the memory that was exported.
    fn is_unchanged(&self) -> Result<bool> {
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
    fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = &Export> {
        let below_end = self
            .by_base
            .range(..range.end)
            .rev()
            .map(|(_, export)| export);
        below_end.take_while(|export| overlap(&export.range, range))
    }

    fn new_stamp(&mut self) -> u64 {
        let (keys, counter) = self.stamps.get_or_insert_default();
        *counter += 1;
        keys.hash_one(*counter).max(1)
    }

    /// The ticket of an exported buffer; a new one if a cache has recycled it.
    fn reissue(&mut self, service: &Service, range: &Range<usize>) -> Option<Ticket> {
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

    fn release(&mut self, service: &Service, range: &Range<usize>) {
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

    fn release_superseded(&mut self, service: &Service, range: &Range<usize>) {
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

    fn publish_count(&self) {
        COUNT.store(self.slots.len(), Release);
    }

    fn check(&mut self, ticket: &Ticket) -> Result<&mut Export> {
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

pub fn live_count() -> usize {
    TABLE
        .lock()
        .by_base
        .values()
        .filter(|export| export.is_live())
        .count()
}

/// The ticket of a live buffer: the same one until the buffer is freed.
pub fn export(buffer: &Entry) -> Result<Ticket> {
    if let Some(service) = service::running()
        && let Some(ticket) = TABLE.lock().reissue(service, &buffer.range)
    {
        return Ok(ticket);
    }
    let base = buffer.range.start;
    let source = Source::of(buffer)?;
    let described =
        registry::describe(base)?.ok_or_else(|| invalid!("{base:#x} has been freed"))?;
    let device = devices::get(buffer.location.device)?.uuid;
    let token = super::random()?;
    let service = service::start()?;

    let mut table = TABLE.lock();
    if let Some(ticket) = table.reissue(service, &buffer.range) {
        return Ok(ticket);
    }
    table.release(service, &buffer.range);
    if table.slots.len() >= SLOTS {
        return Err(Error::Limit(format!(
            "{SLOTS} buffers are exported already"
        )));
    }
    let ticket = Ticket {
        magic: MAGIC,
        protocol: PROTOCOL,
        pid: std::process::id(),
        exporter: service.id,
        backing: service.board.next_backing(table.slots.insert(base) as u32),
        stamp: table.new_stamp(),
        token,
        device,
    };
    let export = Export {
        range: buffer.range.clone(),
        reservation: (buffer.kind == Kind::Vmm).then_some(described.attributes.range),
        identity: (buffer.kind != Kind::Arena).then_some(described.buffer.identity),
        ticket,
        source,
        importers: Vec::new(),
        number: 0,
    };
    table.by_base.insert(base, export);
    table.publish_count();
    service.board.publish(ticket.backing, ticket.stamp);
    Ok(ticket)
}

/// Tells importers that they can no longer rely on the board alone.
pub fn note_unwatched() {
    if let Some(service) = service::running().filter(|service| !service.board.is_unwatched()) {
        service.board.mark_unwatched();
    }
}

pub fn is_ours(ticket: &Ticket) -> bool {
    service::running().is_some_and(|service| service.id == ticket.exporter)
}

/// The buffer that one of our own tickets names, if it is current.
pub fn buffer_of(ticket: &Ticket) -> Result<Range<usize>> {
    TABLE
        .lock()
        .check(ticket)
        .map(|export| export.range.clone())
}

/// Answers a peer. The lock keeps a free from overtaking it.
pub(super) fn answer(request: &Request) -> Result<(Reply, Option<PrivateFd>)> {
    let _relaxed = RelaxedCapture::enter()?;
    let mut table = TABLE.lock();
    let export = table.check(&request.ticket)?;
    if request.operation != wire::REDEEM {
        return Ok((Reply::new(wire::GRANTED, &[]), None));
    }
    if !export.importers.contains(&request.importer) {
        export.importers.push(request.importer);
    }
    export.source.share(&export.range, request.segment)
}

/// Keeps the lists of importers from growing as processes come and go.
pub(super) fn forget_importer(importer: u64) {
    for export in TABLE.lock().by_base.values_mut() {
        export.importers.retain(|&other| other != importer);
    }
}

fn live_ranges(range: &Range<usize>, wanted: impl Fn(&Export) -> bool) -> Vec<Range<usize>> {
    if !any() {
        return Vec::new();
    }
    let table = TABLE.lock();
    let found = table
        .overlapping(range)
        .filter(|export| export.is_live() && wanted(export));
    found.map(|export| export.range.clone()).collect()
}

#[inline]
pub fn is_exported(range: &Range<usize>) -> bool {
    any() && has_live_export(range)
}

#[inline(never)]
fn has_live_export(range: &Range<usize>) -> bool {
    TABLE.lock().overlapping(range).any(Export::is_live)
}

/// The exported runs that a map or unmap of `range` changes.
pub fn runs_touching(range: &Range<usize>) -> Vec<Range<usize>> {
    let widened = range.start.saturating_sub(1)..range.end.saturating_add(1);
    live_ranges(&widened, |export| {
        export
            .reservation
            .as_ref()
            .is_some_and(|reservation| overlap(reservation, range))
    })
}

/// Releases the exports in `range` whose memory the driver no longer has, and gives the live ones.
pub fn take_missed(range: &Range<usize>) -> Result<Vec<Range<usize>>> {
    let Some(service) = service::running().filter(|_| any()) else {
        return Ok(Vec::new());
    };
    let mut table = TABLE.lock();
    let mut missed = Vec::new();
    for export in table.overlapping(range) {
        if !export.is_unchanged()? {
            missed.push((export.range.clone(), export.is_live()));
        }
    }
    missed
        .iter()
        .for_each(|(range, _)| table.release(service, range));
    table.release_superseded(service, range);
    missed
        .iter()
        .for_each(|(range, _)| table.release_superseded(service, range));
    Ok(missed
        .into_iter()
        .filter_map(|(range, was_live)| was_live.then_some(range))
        .collect())
}

/// Ends the ticket of the buffer at `base`, and leaves peers their mappings for its next owner.
/// False if a peer is using it: that peer must not see the next owner's data, nor change it.
#[inline]
pub fn retire(base: usize) -> bool {
    let Some(service) = service::running().filter(|_| any()) else {
        return true;
    };
    TABLE.lock().by_base.get_mut(&base).is_none_or(|export| {
        export.ticket.stamp = 0;
        service.board.retire(export.ticket.backing)
    })
}

/// Ends the exports in `range`, and tells their importers to let go.
#[inline]
pub fn release(range: &Range<usize>) {
    if let Some(service) = service::running().filter(|_| any()) {
        TABLE.lock().release(service, range);
    }
}

/// Call after VMM segments in `range` have been unmapped.
pub fn release_superseded(range: &Range<usize>) {
    if let Some(service) = service::running().filter(|_| any()) {
        TABLE.lock().release_superseded(service, range);
    }
}

/// When a peer was last told to let go: for a moment after that, it may still hold the memory.
pub fn last_shared_release() -> Option<Instant> {
    TABLE.lock().last_shared_release
}
