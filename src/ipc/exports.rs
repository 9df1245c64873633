//! Exporting this process's buffers, and ending their tickets.

use std::ops::Range;
use std::time::Instant;

use super::board::SLOTS;
pub use super::export_table::any;
use super::export_table::{Export, TABLE};
use super::service;
use super::source::Source;
use super::ticket::{MAGIC, PROTOCOL, Ticket};
use super::wire::{self, Reply, Request};
use crate::devices;
use crate::driver::stream::RelaxedCapture;
use crate::error::{Error, Result, invalid};
use crate::process::PrivateFd;
use crate::registry::{self, Entry, Kind, overlap};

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
