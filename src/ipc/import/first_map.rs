//! Mapping memory that is not in the cache.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::cache::{Amount, CACHE};
use super::closing;
use super::exporter::{Client, Exporter};
use super::ledger::{Holder, Terms};
use super::memory::ImportedMemory;
use super::mirror::Import;
use crate::base::config::settings;
use crate::base::error::{Error, Result};
use crate::base::process::PrivateFd;
use crate::driver::device::format_uuid;
use crate::driver::stream::{RelaxedCapture, Stream};
use crate::driver::sys::CUDA_ERROR_ALREADY_MAPPED;
use crate::driver::{Device, devices};
use crate::ipc::protocol::description::{Description, Transport};
use crate::ipc::protocol::handle::IpcHandle;
use crate::ipc::protocol::messages::{Notice, Operation, malformed_reply};
use crate::ipc::service::{self, Connection};
use crate::order::{captures, contexts, launches};

/// Another thread gets this long to end its use of a freed buffer that is in the way.
const OVERLAP_PATIENCE: Duration = Duration::from_secs(2);

/// How much of a run must still be there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Whole,
    Remnant,
}

/// Imports the memory that `handle` names for `device`, and subscribes to its exporter if need be.
pub fn open(
    handle: &IpcHandle,
    device: Device,
    terms: Terms,
    part: Part,
) -> Result<ImportedMemory> {
    let exporter = subscribe(handle, device)?;
    let mut client = Client::new(handle, Some(&exporter));
    let description = match part {
        Part::Whole => describe(&exporter, &mut client, handle)?,
        Part::Remnant => client.ask(Operation::DescribeRemnant, 0)?.0,
    };
    let owner = devices::with_uuid(&handle.device)?;
    let accessors = || -> Result<Vec<Device>> {
        let mut all = owner.map_or(Ok(&[][..]), devices::accessors)?.to_vec();
        all.extend((!all.contains(&device)).then_some(device));
        Ok(all)
    };
    let _relaxed = RelaxedCapture::enter()?;
    let opened = match description.transport().ok_or_else(malformed_reply)? {
        Transport::Malloc(driver_handle) => {
            count_missed_captures(device)?;
            let is_mpis = matches!(terms.holder, Some(Holder::Mpi(_)));
            if is_mpis {
                // Stock closes the freed buffer now too, and the background thread would be slower at it.
                CACHE.lock().catch_up(exporter.id);
                closing::close_malloc_when_idle();
            } else if !launches::can_hold_back() {
                // The background thread cannot close mappings then. An MPI's own closes do, as on stock.
                closing::close_backlog();
            }
            let context = (terms.context).map_or_else(|| contexts::primary(device), Ok)?;
            open_malloc(is_mpis, || {
                ImportedMemory::open_malloc(&exporter, handle, &description, driver_handle, context)
            })
        }
        Transport::Pool => ImportedMemory::open_pool(&exporter, &mut client, device, &accessors()?),
        Transport::Vmm(within) => {
            CACHE.lock().catch_up(exporter.id);
            if within.is_some() {
                // Segments that the exporter has replaced would be in the way.
                closing::close_ended_others();
            }
            let import = Import {
                exporter: &exporter,
                client: &mut client,
                buffer: description.range(),
                within,
                allows_holes: part == Part::Remnant,
                device,
                accessors: &accessors()?,
                close: closing::close_descriptor_later,
            };
            import.open().map(ImportedMemory::of_view)
        }
    };
    opened.map_err(|error| match part {
        Part::Whole => explain(error, &exporter, handle, owner, device),
        Part::Remnant => error,
    })
}

pub fn size_of(handle: &IpcHandle, device: Device) -> Result<usize> {
    let exporter = subscribe(handle, device)?;
    let mut client = Client::new(handle, Some(&exporter));
    Ok(describe(&exporter, &mut client, handle)?.range().len())
}

/// Reads the description from the table if that vouches for the handle, and otherwise asks the exporter.
fn describe(exporter: &Exporter, client: &mut Client, handle: &IpcHandle) -> Result<Description> {
    let table = &exporter.table;
    let is_vouched_for =
        table.is_exporter_alive() && !table.misses_frees() && table.is_current(handle);
    if is_vouched_for && let Some(description) = table.description(handle) {
        return Ok(description);
    }
    Ok(client.ask(Operation::Describe, 0)?.0)
}

/// Counts the captures from before the interception, without which an older context has no fence.
fn count_missed_captures(device: Device) -> Result<()> {
    if captures::is_history_unasked() {
        let _entered = contexts::primary(device)?.enter()?;
        let _ = Stream::new().and_then(|stream| captures::count_missed(*stream));
    }
    Ok(())
}

/// Runs `open`. If the driver refuses because a freed buffer that overlaps is still open here, closes the ended
/// mappings and tries again. That waits for the GPU, so it is not done before a refusal. An MPI gets a second
/// refusal as it is, since it then closes its own mappings.
fn open_malloc(is_mpis: bool, open: impl Fn() -> Result<ImportedMemory>) -> Result<ImportedMemory> {
    let mut deadline = None;
    loop {
        let alone = closing::MALLOC_IMPORTS.lock();
        let error = match open() {
            Err(error) if error.driver_code() == Some(CUDA_ERROR_ALREADY_MAPPED) => error,
            outcome => return outcome,
        };
        drop(alone);
        let now = Instant::now();
        match deadline {
            None => deadline = Some(now + settings().ipc_timeout.min(OVERLAP_PATIENCE)),
            Some(_) if is_mpis => return Err(error),
            Some(deadline) if now < deadline => std::thread::sleep(Duration::from_micros(200)),
            Some(_) => {
                return Err(Error::Unsupported(format!(
                    "a buffer that the exporter has freed overlaps this one and is still mapped here; unmap it first ({error})"
                )));
            }
        }
        closing::close_backlog();
    }
}

fn explain(
    error: Error,
    exporter: &Exporter,
    handle: &IpcHandle,
    owner: Option<Device>,
    device: Device,
) -> Error {
    match owner {
        // A free or a death can overtake the import, which the driver then refuses in its own words.
        _ if !exporter.table.is_exporter_alive() => super::exporter::exited(handle),
        _ if !exporter.table.is_current(handle) => Error::StaleHandle,
        _ if error.driver_code().is_none() || error.is_out_of_memory() => error,
        None => Error::Unsupported(format!(
            "the exporter's device {} is not visible to this process (see CUDA_VISIBLE_DEVICES): {error}",
            format_uuid(&handle.device)
        )),
        Some(owner) if owner != device && device.can_access(owner) == Ok(false) => {
            Error::Unsupported(format!(
                "{device} has no peer access to the exporter's {owner}: {error}"
            ))
        }
        Some(_) if handle.pid == std::process::id() => Error::Unsupported(format!(
            "the exporter has this process's id, {}, in another PID namespace, and the driver takes \
             them for one process; give the ranks one PID namespace, or share ncclMemAlloc memory: {error}",
            handle.pid
        )),
        Some(_) => error,
    }
}

/// Gives the exporter of `handle`. Threads that race each subscribe, and the first to finish is kept.
fn subscribe(handle: &IpcHandle, device: Device) -> Result<Arc<Exporter>> {
    if let Some(exporter) = CACHE.lock().exporter(handle.exporter) {
        return Ok(exporter);
    }
    let limit = Amount {
        count: settings().ipc_cache_max,
        bytes: (settings().ipc_cache_bytes).unwrap_or(devices::get(device)?.total_memory / 8),
    };
    let service = service::start()?;
    let (exporter, notices) = Exporter::subscribe(handle)?;
    let exporter = Arc::new(exporter);
    let mut cache = CACHE.lock();
    if let Some(first) = cache.exporter(handle.exporter) {
        return Ok(first);
    }
    let sender = exporter.clone();
    service.watch(
        notices,
        Box::new(move |socket| read_notices(&sender, socket)),
    )?;
    cache.idle_limit = limit;
    cache.add_exporter(exporter.clone());
    Ok(exporter)
}

fn read_notices(exporter: &Exporter, socket: &PrivateFd) -> Connection {
    let mut is_urgent = false;
    let connection = service::drain(socket, |notice: Notice| {
        is_urgent |= notice == Notice::OUT_OF_MEMORY;
    });
    // A closed connection alone does not show a death: catching up asks the table.
    if connection == Connection::Closed {
        exporter.end_subscription();
    }
    CACHE.lock().catch_up(exporter.id);
    match is_urgent {
        true => closing::request_urgently(),
        false => closing::request(),
    }
    connection
}
