//! The exporter's thread, which redeems tickets. It never waits for a client.

use std::os::fd::AsFd;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::board::Board;
use super::exports;
use super::socket::{self, Directory};
use super::wire::{self, Notice, Reply, Request};
use crate::config::settings;
use crate::error::{Error, Result};
use crate::intercept;
use crate::process::{self, PrivateFd};
use crate::sync::{Map, Mutex, new_map};

/// Connections that have not shown a ticket yet. Beyond this the oldest is dropped.
const MAX_STRANGERS: usize = 128;
/// A first map takes two connections.
const SPARES: usize = 2;
const OUT_OF_DESCRIPTORS_PAUSE: Duration = Duration::from_millis(10);

pub struct Service {
    pub id: u64,
    pub board: Board,
    board_fd: PrivateFd,
    listeners: Vec<PrivateFd>,
    directory: Option<Directory>,
    /// The connection of each importer that watches the board.
    doorbells: Mutex<Map<u64, Arc<PrivateFd>>>,
}

static SERVICE: OnceLock<Service> = OnceLock::new();

#[inline]
pub fn running() -> Option<&'static Service> {
    SERVICE.get()
}

pub fn start() -> Result<&'static Service> {
    static HAS_THREAD: Mutex<bool> = Mutex::new(false);
    let mut has_thread = HAS_THREAD.lock();
    let service = crate::sync::get_or_try_init(&SERVICE, Service::open)?;
    if !*has_thread {
        process::spawn("gpumem-export", || Server::new(service).run())?;
        process::at_exit(remove_socket_file);
        *has_thread = true;
    }
    Ok(service)
}

extern "C" fn remove_socket_file() {
    if let Some(service) = running().filter(|_| !process::is_forked_child())
        && let Some(directory) = &service.directory
    {
        directory.remove(service.id);
    }
}

impl Service {
    fn open() -> Result<Service> {
        let id = super::random()?;
        let (board, board_fd) = Board::create()?;
        if !intercept::verify() {
            board.mark_unwatched();
        }
        let failed = Error::system("cannot open the IPC socket");
        let mut listeners = vec![socket::listen(id).map_err(failed)?];
        let directory = settings().socket_dir.as_ref().and_then(|path| {
            let listen = |directory: Directory| {
                listeners.push(directory.listen(id)?);
                Ok(directory)
            };
            let warn = |errno: &Errno| {
                log::warn!("GPUMEM_SOCKET_DIR={path:?} cannot hold a socket ({errno}); sharing only within this network namespace");
            };
            Directory::open(path).and_then(listen).inspect_err(warn).ok()
        });
        Ok(Service {
            id,
            board,
            board_fd,
            listeners,
            directory,
            doorbells: Mutex::new(new_map()),
        })
    }

    /// Tells importers to read the board. One whose socket is full has been told already.
    pub fn ring(&self, importers: &[u64], notice: &Notice) {
        let doorbells = self.doorbells.lock();
        for doorbell in importers
            .iter()
            .filter_map(|importer| doorbells.get(importer))
        {
            let _ = socket::send(doorbell.as_fd(), notice, None);
        }
    }
}

enum Role {
    Stranger { until: Instant },
    Redeeming { until: Instant },
    Watching { importer: u64 },
}

struct Client {
    socket: Arc<PrivateFd>,
    role: Role,
}

impl Client {
    fn deadline(&self) -> Option<Instant> {
        match self.role {
            Role::Stranger { until } | Role::Redeeming { until } => Some(until),
            Role::Watching { .. } => None,
        }
    }
}

struct Server {
    service: &'static Service,
    clients: Vec<Client>,
    /// Closed to make room when descriptors run out, so that a client still gets its answer.
    spares: Vec<PrivateFd>,
}

impl Server {
    fn new(service: &'static Service) -> Server {
        service.board.live_with_this_thread();
        Server {
            service,
            clients: Vec::new(),
            spares: Vec::new(),
        }
    }

    fn run(&mut self) {
        loop {
            while self.spares.len() < SPARES
                && let Ok(copy) = rustix::io::fcntl_dupfd_cloexec(&self.service.board_fd, 0)
            {
                self.spares.push(PrivateFd::new(copy));
            }
            let ready = self.wait();
            let (listeners, clients) = ready.split_at(self.service.listeners.len());
            let (service, now, mut is_ready) = (self.service, Instant::now(), clients.iter());
            self.clients.retain_mut(|client| match is_ready.next() {
                Some(true) => serve(service, client),
                _ => client.deadline().is_none_or(|until| now < until),
            });
            for (listener, _) in service
                .listeners
                .iter()
                .zip(listeners)
                .filter(|(_, ready)| **ready)
            {
                self.accept(listener);
            }
        }
    }

    /// For each listener and then each client, whether it has something to read.
    fn wait(&self) -> Vec<bool> {
        let clients = self.clients.iter().map(|client| &*client.socket);
        let sockets = self.service.listeners.iter().chain(clients);
        let mut fds: Vec<_> = sockets.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let deadline = self.clients.iter().filter_map(Client::deadline).min();
        let timeout = deadline.and_then(|until| (until - Instant::now()).try_into().ok());
        let polled = poll(&mut fds, timeout.as_ref());
        // A program that closed our descriptors must not leave this thread spinning.
        if polled.is_err() || fds.iter().any(|fd| fd.revents().contains(PollFlags::NVAL)) {
            std::thread::sleep(OUT_OF_DESCRIPTORS_PAUSE);
        }
        fds.iter().map(|fd| !fd.revents().is_empty()).collect()
    }

    fn accept(&mut self, listener: &PrivateFd) {
        let mut accepted = socket::accept(listener.as_fd());
        if matches!(accepted, Err(Errno::MFILE | Errno::NFILE)) {
            self.spares.pop();
            accepted = socket::accept(listener.as_fd());
        }
        match accepted {
            Ok(socket) if socket::is_same_user(socket.as_fd()) => {
                let is_stranger = |client: &Client| matches!(client.role, Role::Stranger { .. });
                if self
                    .clients
                    .iter()
                    .filter(|client| is_stranger(client))
                    .count()
                    >= MAX_STRANGERS
                    && let Some(oldest) = self.clients.iter().position(is_stranger)
                {
                    self.clients.remove(oldest);
                }
                self.clients.push(Client {
                    socket: Arc::new(socket),
                    role: Role::Stranger { until: patience() },
                });
            }
            Ok(_) => log::info!("refused an IPC connection from another user"),
            Err(Errno::AGAIN | Errno::CONNABORTED) => {}
            Err(_) => std::thread::sleep(OUT_OF_DESCRIPTORS_PAUSE),
        }
    }
}

fn patience() -> Instant {
    Instant::now() + settings().ipc_timeout
}

/// False when the connection is finished.
fn serve(service: &Service, client: &mut Client) -> bool {
    if let Role::Watching { importer } = client.role {
        // A watcher says nothing, so this is its end. It may have a second connection by now.
        let mut doorbells = service.doorbells.lock();
        if doorbells
            .get(&importer)
            .is_some_and(|ours| Arc::ptr_eq(ours, &client.socket))
        {
            doorbells.remove(&importer);
            drop(doorbells);
            exports::forget_importer(importer);
        }
        return false;
    }
    let request: Request = match socket::receive(client.socket.as_fd()) {
        Ok((request, _)) => request,
        Err(errno) => return errno == Errno::AGAIN,
    };
    let exiting = || Err(Error::Peer("it is exiting".into()));
    let answer = process::unless_exiting(|| exports::answer(&request)).unwrap_or_else(exiting);
    let connection = client.socket.as_fd();
    match answer {
        Ok((reply, _)) if request.operation == wire::WATCH => {
            client.role = Role::Watching {
                importer: request.importer,
            };
            // Under the lock, so that no ring comes before the reply.
            let mut doorbells = service.doorbells.lock();
            doorbells.insert(request.importer, client.socket.clone());
            let _ = socket::send(connection, &reply, Some(service.board_fd.as_fd()));
            true
        }
        Ok((reply, fd)) => {
            client.role = Role::Redeeming { until: patience() };
            socket::send(connection, &reply, fd.as_ref().map(AsFd::as_fd)).is_ok()
        }
        Err(error) => {
            let _ = socket::send(connection, &Reply::refusal(&error), None);
            false
        }
    }
}
