//! The exporter's answers to its importers' requests, all of which run on the service thread.

use std::ops::Range;
use std::sync::{Arc, Once};

use super::exports::Exports;
use super::source::{Segment, Source};
use super::state;
use crate::base::error::{Error, Result};
use crate::base::process::{self, PrivateFd};
use crate::driver::sharing::Pool;
use crate::driver::stream::RelaxedCapture;
use crate::ipc::protocol::handle::{ExportId, not_issued};
use crate::ipc::protocol::messages::{Fetched, Operation, Reply, Request};
use crate::ipc::protocol::socket;
use crate::ipc::service::{self, Connection, Service, Then};

pub fn register(service: &Service) {
    service.answer(Operation::Subscribe, subscribe);
    service.answer(Operation::Describe, describe);
    service.answer(Operation::Fetch, fetch);
    service.answer(Operation::DescribeRemnant, describe_remnant);
}

/// Runs `answer` under the exports' lock, so that no free overtakes it. Fails once the process is exiting.
fn with_exports<T>(answer: impl FnOnce(&mut Exports) -> Result<T>) -> Result<T> {
    let locked = || {
        let _relaxed = RelaxedCapture::enter()?;
        state::change(answer).unwrap_or_else(|| Err(not_issued()))
    };
    process::unless_exiting(locked).unwrap_or_else(|| Err(Error::Peer("it is exiting".into())))
}

fn subscribe(request: &Request, client: &Arc<PrivateFd>) -> Result<Then> {
    static HAS_IMPORTER: Once = Once::new();
    let state = state::get().ok_or_else(not_issued)?;
    let closed = |_| service::descriptors_closed();
    state.table_fd.get().map_err(closed)?;
    let pid = socket::pid_of_same_user(client).map_err(closed)?;
    HAS_IMPORTER.call_once(|| state.table.live_with_this_thread());
    // The reply is sent under the lock, so that no notice comes before it.
    let number = with_exports(|exports| {
        if exports.given.run(&request.handle).is_none() {
            exports.check(&request.handle)?;
        }
        let number = exports.slots.add_importer(client.clone(), pid)?;
        let reply = Reply::granted(&(number as u64));
        let _ = socket::send(client, &reply, Some(&state.table_fd));
        Ok(number)
    })?;
    // An importer sends nothing on this connection, so a readable socket means that it has gone.
    Ok(Then::Watch(Box::new(move |_| {
        state::change(|exports| exports.slots.remove_importer(number));
        Connection::Closed
    })))
}

fn reply(client: &PrivateFd, answer: &impl bytemuck::Pod, fd: Option<PrivateFd>) -> Then {
    match socket::send(client, &Reply::granted(answer), fd.as_ref()) {
        Ok(()) => Then::AwaitRequest,
        Err(_) => Then::Drop,
    }
}

fn describe(request: &Request, client: &Arc<PrivateFd>) -> Result<Then> {
    let description = with_exports(|exports| Ok(exports.check(&request.handle)?.description()))?;
    Ok(reply(client, &description, None))
}

fn describe_remnant(request: &Request, client: &Arc<PrivateFd>) -> Result<Then> {
    let run = with_exports(|exports| exports.given.run(&request.handle).ok_or(Error::StaleHandle))?;
    Ok(reply(client, &run, None))
}

fn fetch(request: &Request, client: &Arc<PrivateFd>) -> Result<Then> {
    let address_in = |buffer: &Range<usize>| {
        let address = buffer.start.saturating_add(request.offset as usize);
        buffer
            .contains(&address)
            .then_some(address)
            .ok_or_else(not_issued)
    };
    let (fetched, fd) = with_exports(|exports| {
        if let Some(run) = exports.given.run(&request.handle).map(|run| run.range()) {
            return segment_or_hole(exports, address_in(&run)?..run.end);
        }
        let export = exports.check(&request.handle)?;
        let (id, address) = (export.handle.id, address_in(&export.range)?);
        match &export.source {
            Source::Pool(pool) => {
                let fd = PrivateFd::new(pool.export()?);
                let name = Pool::export_pointer(export.range.start)?;
                Ok((Fetched::new(id, export.range.len(), name), Some(fd)))
            }
            Source::Block(segments) => {
                let found = segments.iter().find(|it| it.range.contains(&address));
                segment(id, found.ok_or_else(not_issued)?)
            }
            Source::Malloc(_) | Source::Run(_) => Err(not_issued()),
        }
    })?;
    Ok(reply(client, &fetched, fd))
}

fn segment(id: ExportId, segment: &Segment) -> Result<(Fetched, Option<PrivateFd>)> {
    let (fabric_handle, fd) = segment.export()?;
    Ok((Fetched::new(id, segment.range.len(), fabric_handle), fd))
}

/// Gives what a run has at the start of `rest`, which reaches to the run's end.
fn segment_or_hole(exports: &Exports, rest: Range<usize>) -> Result<(Fetched, Option<PrivateFd>)> {
    let hole_to = |end: usize| {
        let size = end.min(rest.end) - rest.start;
        Ok((Fetched::new(Fetched::HOLE, size, [0; 64]), None))
    };
    let Some(next) = exports.first_segment_from(rest.clone()) else {
        return hole_to(rest.end);
    };
    let range = &next.segment.range;
    if range.start > rest.start {
        return hole_to(range.start);
    }
    match (range.end <= rest.end).then(|| segment(next.id, &next.segment)) {
        None | Some(Err(Error::StaleHandle)) => hole_to(range.end),
        Some(found) => found,
    }
}
