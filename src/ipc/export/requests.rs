//! The exporter's answers to its importers. They run on the service thread.

use std::sync::{Arc, Once};

use super::exports::{Export, Exports};
use super::source::Source;
use super::state;
use crate::base::error::{Error, Result};
use crate::base::process::{self, PrivateFd};
use crate::driver::sharing::Pool;
use crate::driver::stream::RelaxedCapture;
use crate::ipc::protocol::description::Description;
use crate::ipc::protocol::handle::not_issued;
use crate::ipc::protocol::messages::{Fetched, Operation, Reply, Request};
use crate::ipc::protocol::socket;
use crate::ipc::service::{self, Connection, Service, Then};

pub fn register(service: &Service) {
    service.answer(Operation::Subscribe, subscribe);
    service.answer(Operation::Describe, describe);
    service.answer(Operation::Fetch, fetch);
    service.answer(Operation::DescribeRemnant, describe_remnant);
    service.answer(Operation::FetchRemnant, fetch_remnant);
}

/// The lock keeps a free from overtaking the answer.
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
    // An importer says nothing on this connection, so anything to read is its end.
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

fn fetch(request: &Request, client: &Arc<PrivateFd>) -> Result<Then> {
    let (fetched, fd) = with_exports(|exports| {
        let export = exports.check(&request.handle)?;
        let address = export.range.start.saturating_add(request.offset as usize);
        match export.range.contains(&address) {
            true => memory_at(exports, export, address),
            false => Err(not_issued()),
        }
    })?;
    Ok(reply(client, &fetched, fd))
}

fn remnant(exports: &Exports, request: &Request) -> Result<Description> {
    exports.given.run(&request.handle).ok_or(Error::StaleHandle)
}

fn describe_remnant(request: &Request, client: &Arc<PrivateFd>) -> Result<Then> {
    let description = with_exports(|exports| remnant(exports, request))?;
    Ok(reply(client, &description, None))
}

fn fetch_remnant(request: &Request, client: &Arc<PrivateFd>) -> Result<Then> {
    let (fetched, fd) = with_exports(|exports| {
        let run = remnant(exports, request)?.range();
        let address = run.start.saturating_add(request.offset as usize);
        if !run.contains(&address) {
            return Err(not_issued());
        }
        let hole_to = |end: usize| Ok((Fetched::hole(end.min(run.end) - address), None));
        let Some(next) = exports.first_segment_from(address..run.end) else {
            return hole_to(run.end);
        };
        let range = &next.segment.range;
        if range.start > address {
            return hole_to(range.start);
        }
        match (range.end <= run.end).then(|| next.segment.export()) {
            None | Some(Err(Error::StaleHandle)) => hole_to(range.end),
            Some(exported) => exported.map(|(driver_handle, fd)| {
                let (id, size) = (next.id, range.len() as u64);
                let fetched = Fetched {
                    id,
                    size,
                    driver_handle,
                };
                (fetched, fd)
            }),
        }
    })?;
    Ok(reply(client, &fetched, fd))
}

fn memory_at(
    exports: &Exports,
    export: &Export,
    address: usize,
) -> Result<(Fetched, Option<PrivateFd>)> {
    let fetched = |id, size: usize, driver_handle| Fetched {
        id,
        size: size as u64,
        driver_handle,
    };
    let found = match &export.source {
        Source::Malloc(_) => None,
        Source::Pool(pool) => {
            let fd = PrivateFd::new(pool.export()?);
            let name = Pool::export_pointer(export.range.start)?;
            let whole = fetched(export.handle.id, export.range.len(), name);
            return Ok((whole, Some(fd)));
        }
        Source::Block(segments) => segments
            .get(segments.partition_point(|segment| segment.range.end <= address))
            .map(|segment| (export.handle.id, segment)),
        Source::Run(_) => { exports.segments_in(&(address..address + 1)).next() }
            .map(|exported| (exported.id, &exported.segment)),
    };
    let (id, segment) = found.ok_or_else(not_issued)?;
    let (fabric_handle, fd) = segment.export()?;
    Ok((fetched(id, segment.range.len(), fabric_handle), fd))
}
