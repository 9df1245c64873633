//! The one thread that reads gpumem's sockets. The thread waits neither for a client nor for the GPU.
//!
//! The service knows no operation itself: the modules above it register a [`Handler`] for each.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use super::protocol::directory::Directory;
use super::protocol::handle::not_issued;
use super::protocol::messages::{Operation, Reply, Request};
use super::protocol::{self, socket};
use crate::base::config::settings;
use crate::base::error::{Error, Result};
use crate::base::process::{self, PrivateFd};
use crate::base::sync::{Mutex, Rank};

/// Beyond this many connections that have made no valid request, the oldest is closed.
const MAX_UNVERIFIED: usize = 128;
/// The thread keeps this many descriptors in reserve, since a first map takes two connections.
const SPARE_DESCRIPTORS: usize = 2;
/// This message on the waker asks the thread for a new socket.
const WANTS_SOCKET: u8 = 1;
const OUT_OF_DESCRIPTORS_PAUSE: Duration = Duration::from_millis(10);

/// A handler sends its own reply. If it fails, the service sends the refusal.
pub type Handler = fn(&Request, &Arc<PrivateFd>) -> Result<Then>;

/// What becomes of a connection after a request.
pub enum Then {
    Drop,
    AwaitRequest,
    Watch(Watcher),
}

/// A watcher runs whenever its socket has something to read, or has been lost.
pub type Watcher = Box<dyn FnMut(&PrivateFd) -> Connection + Send>;

#[derive(PartialEq, Eq)]
pub enum Connection {
    Open,
    Closed,
}

enum Role {
    Listener,
    Unverified { until: Instant },
    Verified { until: Instant },
    Watched(Watcher),
}

struct Endpoint {
    socket: Arc<PrivateFd>,
    role: Role,
}

pub struct Service {
    /// This random id names the process to its peers.
    pub id: u64,
    pub directory: Option<Directory>,
    /// A message here makes the thread take up the new endpoints.
    waker: PrivateFd,
    new_endpoints: Mutex<Vec<Endpoint>>,
    handlers: [OnceLock<Handler>; 6],
}

static SERVICE: OnceLock<Service> = OnceLock::new();

#[inline]
pub fn running() -> Option<&'static Service> {
    SERVICE.get()
}

/// Gives the service, and starts its thread and its listener at the first call.
pub fn start() -> Result<&'static Service> {
    static STARTING: Mutex<()> = Mutex::new(Rank::IpcStart, ());
    let _alone = STARTING.lock();
    if let Some(service) = running() {
        return Ok(service);
    }
    let id = protocol::random()?;
    let failed = Error::system("cannot open the IPC socket");
    let listener = socket::address_of(id).and_then(|address| socket::listen(&address));
    let mut endpoints = vec![Endpoint::new(listener.map_err(&failed)?, Role::Listener)];
    let (waker, woken) = socket::pair().map_err(&failed)?;
    endpoints.push(Endpoint::new(woken, Role::Watched(Box::new(wake_up))));
    let directory = listen_in_directory(id).map(|(directory, listener)| {
        endpoints.push(Endpoint::new(listener, Role::Listener));
        directory
    });
    let spares = (0..SPARE_DESCRIPTORS).flat_map(|_| socket::new()).collect();
    process::spawn("gpumem-ipc", || run(SERVICE.wait(), endpoints, spares))
        .inspect_err(|_| directory.iter().for_each(|directory| directory.remove(id)))?;
    process::at_exit(remove_socket_file);
    Ok(SERVICE.get_or_init(|| Service {
        id,
        directory,
        waker,
        new_endpoints: Mutex::new(Rank::Leaf, Vec::new()),
        handlers: Default::default(),
    }))
}

fn wake_up(woken: &PrivateFd) -> Connection {
    drain(woken, |message: u8| {
        if message == WANTS_SOCKET {
            let _ = socket::send(woken, &message, socket::new().ok().as_ref());
        }
    })
}

fn listen_in_directory(id: u64) -> Option<(Directory, PrivateFd)> {
    let path = settings().socket_dir.as_ref()?;
    let listen = |directory: Directory| directory.listen(id).map(|socket| (directory, socket));
    let warn = |errno: &Errno| {
        log::warn!(
            "GPUMEM_SOCKET_DIR={path:?} cannot hold a socket ({errno}); sharing only within this network namespace"
        );
    };
    Directory::open(path)
        .and_then(listen)
        .inspect_err(warn)
        .ok()
}

extern "C" fn remove_socket_file() {
    if let Some(service) = running().filter(|_| !process::is_forked_child())
        && let Some(directory) = &service.directory
    {
        directory.remove(service.id);
    }
}

impl Service {
    /// Registers `handler` for `operation`, unless that has one already.
    pub fn answer(&self, operation: Operation, handler: Handler) {
        self.handlers[operation as usize - 1].get_or_init(|| handler);
    }

    pub fn add_listener(&self, listener: PrivateFd) -> Result<()> {
        self.add(Endpoint::new(listener, Role::Listener))
    }

    pub fn watch(&self, socket: PrivateFd, watcher: Watcher) -> Result<()> {
        self.add(Endpoint::new(socket, Role::Watched(watcher)))
    }

    /// Gives a socket of the network namespace in which peers have found this process. The calling thread may
    /// have left that namespace since.
    pub fn new_socket(&self, deadline: Instant) -> Option<PrivateFd> {
        socket::send(&self.waker, &WANTS_SOCKET, None).ok()?;
        socket::receive_by::<u8>(&self.waker, deadline).ok()?.1
    }

    fn add(&self, endpoint: Endpoint) -> Result<()> {
        let mut new_endpoints = self.new_endpoints.lock();
        match socket::send(&self.waker, &0u8, None) {
            Ok(()) | Err(Errno::AGAIN) => new_endpoints.push(endpoint),
            Err(_) => return Err(descriptors_closed()),
        }
        Ok(())
    }

    fn serve(&self, socket: &Arc<PrivateFd>) -> Option<Role> {
        let request: Request = match socket::receive(socket) {
            Ok((request, _)) => request,
            Err(Errno::AGAIN) => return Some(Role::Unverified { until: timeout() }),
            Err(_) => return None,
        };
        let handler = request
            .operation()
            .and_then(|operation| self.handlers[operation as usize - 1].get());
        match handler.map_or_else(|| Err(not_issued()), |handler| handler(&request, socket)) {
            Ok(Then::Drop) => None,
            Ok(Then::AwaitRequest) => Some(Role::Verified { until: timeout() }),
            Ok(Then::Watch(watcher)) => Some(Role::Watched(watcher)),
            Err(error) => {
                let _ = socket::send(socket, &Reply::refused(&error), None);
                None
            }
        }
    }
}

pub fn descriptors_closed() -> Error {
    Error::Unsupported("the program has closed gpumem's descriptors, which sharing needs".into())
}

/// Passes every waiting message to `read`, and says whether the connection is still open.
pub fn drain<T: bytemuck::Pod>(socket: &PrivateFd, mut read: impl FnMut(T)) -> Connection {
    loop {
        match socket::receive(socket) {
            Ok((message, _)) => read(message),
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => return Connection::Open,
            Err(_) => return Connection::Closed,
        }
    }
}

fn timeout() -> Instant {
    Instant::now() + settings().ipc_timeout
}

impl Endpoint {
    fn new(socket: PrivateFd, role: Role) -> Endpoint {
        let socket = Arc::new(socket);
        Endpoint { socket, role }
    }

    fn deadline(&self) -> Option<Instant> {
        match self.role {
            Role::Unverified { until } | Role::Verified { until } => Some(until),
            Role::Listener | Role::Watched(_) => None,
        }
    }
}

/// Serves the endpoints for ever. When descriptors run out, a spare is closed so that a client is answered.
fn run(service: &Service, mut endpoints: Vec<Endpoint>, mut spares: Vec<PrivateFd>) {
    loop {
        while spares.len() < SPARE_DESCRIPTORS
            && let Ok(spare) = socket::new()
        {
            spares.push(spare);
        }
        endpoints.append(&mut service.new_endpoints.lock());
        let mut is_ready = wait(&endpoints).into_iter();
        let (now, mut accepted) = (Instant::now(), Vec::new());
        endpoints.retain_mut(|endpoint| {
            if is_ready.next() != Some(true) {
                return endpoint.deadline().is_none_or(|until| now < until);
            }
            match &mut endpoint.role {
                Role::Listener => {
                    accepted.extend(accept(&endpoint.socket, &mut spares));
                    endpoint.socket.get().is_ok()
                }
                Role::Watched(watcher) => watcher(&endpoint.socket) == Connection::Open,
                role => (service.serve(&endpoint.socket))
                    .map(|next| *role = next)
                    .is_some(),
            }
        });
        for socket in accepted.into_iter().map(Arc::new) {
            // The request has usually arrived by the time this thread has woken.
            let Some(role) = service.serve(&socket) else {
                continue;
            };
            let is_unverified = |other: &Endpoint| matches!(other.role, Role::Unverified { .. });
            let unverified = endpoints.iter().filter(|other| is_unverified(other));
            if unverified.count() >= MAX_UNVERIFIED
                && let Some(oldest) = endpoints.iter().position(is_unverified)
            {
                endpoints.remove(oldest);
            }
            endpoints.push(Endpoint { socket, role });
        }
    }
}

/// Says for each endpoint whether it has something to read, or has been closed.
fn wait(endpoints: &[Endpoint]) -> Vec<bool> {
    let sockets = endpoints.iter().map(|endpoint| endpoint.socket.to_poll());
    let mut fds: Vec<_> = sockets
        .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
        .collect();
    let deadline = endpoints.iter().filter_map(Endpoint::deadline).min();
    let timeout = deadline.and_then(|until| (until - Instant::now()).try_into().ok());
    if poll(&mut fds, timeout.as_ref()).is_err() {
        std::thread::sleep(OUT_OF_DESCRIPTORS_PAUSE);
    }
    fds.iter().map(|fd| !fd.revents().is_empty()).collect()
}

fn accept(listener: &PrivateFd, spares: &mut Vec<PrivateFd>) -> Option<PrivateFd> {
    let mut accepted = socket::accept(listener);
    if matches!(accepted, Err(Errno::MFILE | Errno::NFILE)) {
        spares.pop();
        accepted = socket::accept(listener);
    }
    match accepted {
        Ok(socket) if socket::pid_of_same_user(&socket).is_ok() => return Some(socket),
        Ok(_) => log::info!("refused an IPC connection from another user"),
        Err(Errno::AGAIN | Errno::CONNABORTED | Errno::BADF) => {}
        Err(_) => std::thread::sleep(OUT_OF_DESCRIPTORS_PAUSE),
    }
    None
}
