//! An exporter, as an importer sees it.

use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::time::Instant;

use rustix::io::Errno;

use super::board::Board;
use super::socket;
use super::ticket::Ticket;
use super::wire::{self, Notice, Reply, Request};
use crate::config::settings;
use crate::error::{Error, Result};
use crate::process::PrivateFd;
use crate::sync::get_or_try_init;

/// Kept for as long as the exporter lives: one descriptor, however many buffers it shares.
pub struct Peer {
    pub id: u64,
    pub board: Board,
    /// Readable after a release, and closed by the exporter's death.
    pub doorbell: PrivateFd,
}

impl Peer {
    pub fn watch(ticket: &Ticket) -> Result<Peer> {
        let connection = Connection::open(ticket)?;
        let (_, fd) = connection.ask(wire::WATCH, 0)?;
        Ok(Peer {
            id: ticket.exporter,
            board: Board::open(fd.ok_or_else(wire::malformed_reply)?.as_fd())?,
            doorbell: connection.socket,
        })
    }

    /// Empties the doorbell. False if the exporter is gone.
    pub fn answer_doorbell(&self, notices: &mut Vec<Notice>) -> bool {
        loop {
            match socket::receive(self.doorbell.as_fd()) {
                Ok((notice, _)) => notices.push(notice),
                Err(Errno::INTR) => {}
                Err(errno) => return errno == Errno::AGAIN,
            }
        }
    }
}

pub fn gone(ticket: &Ticket) -> Error {
    Error::Peer(format!("the exporter (pid {}) has exited", ticket.pid))
}

/// Requests about one ticket. A connection is not reused, so a late reply cannot be mistaken.
pub struct Connection<'a> {
    socket: PrivateFd,
    ticket: &'a Ticket,
}

impl Connection<'_> {
    pub fn open(ticket: &Ticket) -> Result<Connection<'_>> {
        let directory = settings().socket_dir.as_deref();
        let socket = socket::connect(ticket.exporter, directory, deadline());
        let socket = socket.map_err(|errno| explain(ticket, errno))?;
        if !socket::is_same_user(socket.as_fd()) {
            return Err(explain(ticket, Errno::ACCESS));
        }
        Ok(Connection { socket, ticket })
    }

    pub fn ask(&self, operation: u32, segment: u32) -> Result<(Reply, Option<PrivateFd>)> {
        static IMPORTER: OnceLock<u64> = OnceLock::new();
        let request = Request {
            operation,
            segment,
            importer: *get_or_try_init(&IMPORTER, super::random)?,
            ticket: *self.ticket,
        };
        let (reply, fd) = socket::send(self.socket.as_fd(), &request, None)
            .and_then(|()| socket::receive_by::<Reply>(&self.socket, deadline()))
            .map_err(|errno| explain(self.ticket, errno))?;
        Ok((reply.into_result()?, fd))
    }
}

fn deadline() -> Instant {
    Instant::now() + settings().ipc_timeout
}

fn explain(ticket: &Ticket, errno: Errno) -> Error {
    let what = match errno {
        Errno::CONNREFUSED | Errno::NOENT => "has exited, or is on another node, or is in another \
            network namespace and GPUMEM_SOCKET_DIR does not name a directory that both share"
            .into(),
        Errno::CONNRESET | Errno::PIPE => "has exited, or closed the connection".into(),
        Errno::ACCESS => "belongs to another user".into(),
        Errno::TIMEDOUT => format!(
            "did not answer within GPUMEM_IPC_TIMEOUT ({:?})",
            settings().ipc_timeout
        ),
        Errno::BADMSG => return wire::malformed_reply(),
        _ => return Error::system("cannot talk to the exporter")(errno),
    };
    Error::Peer(format!("the exporter (pid {}) {what}", ticket.pid))
}
