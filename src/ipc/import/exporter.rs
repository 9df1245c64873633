//! An exporter as an importer sees it, and the requests that the importer makes of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::*};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use rustix::io::Errno;

use crate::base::config::settings;
use crate::base::error::{Error, Result};
use crate::base::process::PrivateFd;
use crate::base::sync::{Map, Mutex, Rank, new_map};
use crate::ipc::protocol::directory::Directory;
use crate::ipc::protocol::handle::{ExportId, IpcHandle};
use crate::ipc::protocol::messages::{self, Operation, Reply, Request};
use crate::ipc::protocol::socket;
use crate::ipc::protocol::table::SharedExportTable;
use crate::ipc::service;

pub struct Exporter {
    pub id: u64,
    pub table: SharedExportTable,
    /// This process's bit in the table's slots.
    number: usize,
    /// False once the connection is lost, after which the exporter may give our bit to another importer.
    is_subscribed: AtomicBool,
    /// How many of this exporter's handles an MPI has open. It changes under the mapping cache's lock.
    pub opens: AtomicU64,
    /// This process's number of imports of each slot, for all of which its one bit in the slot stands.
    imports: Mutex<Map<u32, usize>>,
}

/// While this record lives, the exporter knows that we map the memory, and tells us of its release.
pub struct ImportRecord {
    exporter: Arc<Exporter>,
    id: ExportId,
}

impl Exporter {
    pub fn new(id: u64, table: SharedExportTable, number: usize) -> Exporter {
        Exporter {
            id,
            table,
            number,
            is_subscribed: AtomicBool::new(true),
            opens: AtomicU64::new(0),
            imports: Mutex::new(Rank::Leaf, new_map()),
        }
    }

    /// Subscribes to the exporter of `handle`, and gives it with the socket on which its notices come.
    pub fn subscribe(handle: &IpcHandle) -> Result<(Exporter, PrivateFd)> {
        let mut client = Client::new(handle, None);
        let (number, fd) = client.ask::<u64>(Operation::Subscribe, 0)?;
        let (fd, socket) = fd
            .zip(client.socket)
            .ok_or_else(messages::malformed_reply)?;
        let table = SharedExportTable::open(fd.get().map_err(|_| messages::malformed_reply())?)?;
        let exporter = Exporter::new(handle.exporter, table, number as usize);
        Ok((exporter, socket))
    }

    pub fn is_subscribed(&self) -> bool {
        self.is_subscribed.load(Relaxed)
    }

    pub fn end_subscription(&self) {
        self.is_subscribed.store(false, Relaxed);
    }

    /// Marks this process as an importer of `id`. Call this before the last check of the handle.
    pub fn record_import(self: &Arc<Self>, id: ExportId) -> ImportRecord {
        let mut imports = self.imports.lock();
        *imports.entry(id.slot).or_default() += 1;
        if self.is_subscribed() {
            self.table.add_importer(id.slot, self.number);
        }
        let exporter = self.clone();
        ImportRecord { exporter, id }
    }
}

impl ImportRecord {
    /// Whether the exporter has released the memory, or has died and no MPI has its handles open.
    pub fn is_released(&self) -> bool {
        let Exporter { table, opens, .. } = &*self.exporter;
        table.is_released(self.id) || (!table.is_exporter_alive() && opens.load(Relaxed) == 0)
    }
}

impl Drop for ImportRecord {
    fn drop(&mut self) {
        let (exporter, slot) = (&self.exporter, self.id.slot);
        let mut imports = exporter.imports.lock();
        let count = imports.entry(slot).or_insert(1);
        *count -= 1;
        if *count == 0 {
            imports.remove(&slot);
            if exporter.is_subscribed() {
                exporter.table.remove_importer(slot, exporter.number);
            }
        }
    }
}

pub fn exited(handle: &IpcHandle) -> Error {
    Error::Peer(format!("the exporter (pid {}) has exited", handle.pid))
}

/// A client makes the requests of one map, on a connection of its own. So a late reply cannot be taken for
/// another map's, and threads that wait for a stopped exporter all time out together.
pub struct Client<'a> {
    handle: &'a IpcHandle,
    exporter: Option<&'a Exporter>,
    socket: Option<PrivateFd>,
}

impl<'a> Client<'a> {
    pub fn new(handle: &'a IpcHandle, exporter: Option<&'a Exporter>) -> Client<'a> {
        Client {
            handle,
            exporter,
            socket: None,
        }
    }

    /// Sends one request, and gives the answer and any descriptor. Fails after `GPUMEM_IPC_TIMEOUT`.
    pub fn ask<T: Pod>(
        &mut self,
        operation: Operation,
        offset: usize,
    ) -> Result<(T, Option<PrivateFd>)> {
        let request = Request::new(operation, self.handle, offset);
        let deadline = Instant::now() + settings().ipc_timeout;
        let mut resets = 0;
        loop {
            match self.exchange(&request, deadline) {
                Ok((reply, fd)) => return Ok((reply.answer()?, fd)),
                // A live exporter closes a connection that was silent for too long, or one of too many.
                Err(Errno::CONNRESET | Errno::PIPE) if resets < 8 => {
                    std::thread::sleep(Duration::from_micros(100 << resets));
                    resets += 1;
                }
                Err(errno) => return Err(self.explain(errno)),
            }
        }
    }

    fn exchange(
        &mut self,
        request: &Request,
        deadline: Instant,
    ) -> rustix::io::Result<(Reply, Option<PrivateFd>)> {
        let socket = match self.socket.take() {
            Some(socket) => socket,
            None => connect(self.handle.exporter, deadline)?,
        };
        socket::send(&socket, request, None)?;
        let reply = socket::receive_by(&socket, deadline)?;
        self.socket = Some(socket);
        Ok(reply)
    }

    fn explain(&self, errno: Errno) -> Error {
        let is_alive = self.exporter.map(|known| known.table.is_exporter_alive());
        let what = match errno {
            _ if is_alive == Some(false) => return exited(self.handle),
            Errno::CONNREFUSED | Errno::NOENT if is_alive.is_some() => {
                "is running but cannot be reached: it has closed gpumem's descriptors".into()
            }
            Errno::CONNREFUSED | Errno::NOENT => {
                "cannot be reached: it has exited, or is on another \
                node, or is in another network namespace and GPUMEM_SOCKET_DIR does not name a \
                directory that both share"
                    .into()
            }
            Errno::CONNRESET | Errno::PIPE => "keeps closing the connection".into(),
            Errno::ACCESS => "belongs to another user".into(),
            Errno::TIMEDOUT => format!(
                "did not answer within GPUMEM_IPC_TIMEOUT ({:?})",
                settings().ipc_timeout
            ),
            Errno::BADMSG => return messages::malformed_reply(),
            _ => return Error::system("cannot talk to the exporter")(errno),
        };
        Error::Peer(format!("the exporter (pid {}) {what}", self.handle.pid))
    }
}

fn connect(exporter: u64, deadline: Instant) -> rustix::io::Result<PrivateFd> {
    let address = socket::address_of(exporter)?;
    let mut direct = socket::connect(&address, deadline);
    if matches!(direct, Err(Errno::CONNREFUSED))
        && let Some(socket) = service::running().and_then(|service| service.new_socket(deadline))
    {
        direct = socket::connect_with(socket, &address, deadline);
    }
    match (direct, &settings().socket_dir) {
        (Err(Errno::CONNREFUSED), Some(path)) => Directory::open(path)?.connect(exporter, deadline),
        (outcome, _) => outcome,
    }
}
