//! The same user's gpumem processes on one device, which ask each other for memory, and on the
//! node, which ask whose a handle of the driver's is.
//!
//! Abstract sockets cannot be listed cheaply, so each process listens on the first free one of a
//! numbered series for the device, and an asker tries them all.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use rustc_hash::FxBuildHasher;
use rustix::io::Errno;
use rustix::net::SocketAddrUnix;

use super::protocol::directory::Directory;
use super::protocol::handle::{IpcHandle, not_issued};
use super::protocol::messages::{Operation, Reply, Request};
use super::protocol::socket;
use super::service::{self, Then};
use super::{export, import};
use crate::base::config::settings;
use crate::base::error::{Error, Result};
use crate::base::process::PrivateFd;
use crate::base::sync::{Mutex, Rank};
use crate::base::worker::{Idle, Next, Worker};
use crate::driver::sys::CUuuid;
use crate::driver::{Device, devices};

/// This many processes on one device can be reached without a socket directory.
const MAX_NEIGHBOURS: usize = 256;
/// A neighbour that takes longer than this is taken to be stopped.
const PATIENCE: Duration = Duration::from_millis(100);

/// No device has this UUID, so its series is the node's.
const NODE: CUuuid = [0; 16];

/// A device that this process has joined.
#[derive(Clone, Copy)]
struct Membership {
    device: Device,
    uuid: CUuuid,
    /// This is the process's place in the device's series of sockets.
    number: Option<usize>,
    release: fn(Device),
}

struct State {
    memberships: Vec<Membership>,
    askers: Vec<(Membership, Arc<PrivateFd>)>,
}

static HAS_JOINED: [AtomicBool; 256] = [const { AtomicBool::new(false) }; 256];
static STATE: Mutex<State> = Mutex::new(
    Rank::Leaf,
    State {
        memberships: Vec::new(),
        askers: Vec::new(),
    },
);
/// A release can be held up inside the driver, and the service thread must go on answering.
static WORKER: Worker = Worker::new("gpumem-release", answer_askers, Idle::Parks);

/// Lets neighbours on `device` ask this process for memory. `release` then runs on a background
/// thread, and must not wait for GPU work. The caller may hold no lock of the IPC layer or below.
#[inline]
pub fn join(device: Device, release: fn(Device)) {
    if let Some(has_joined) = HAS_JOINED.get(device.0 as usize)
        && !has_joined.load(Relaxed)
        && !has_joined.swap(true, Relaxed)
        && let Err(error) = devices::get(device).and_then(|info| listen(device, info.uuid, release))
    {
        log::info!("other processes cannot ask for the memory cached on {device}: {error}");
    }
}

/// Gives the addresses on which the device's processes listen.
fn series(uuid: &CUuuid) -> impl Iterator<Item = (usize, SocketAddrUnix)> {
    // Simulated nodes share one kernel, and their devices have the same UUIDs.
    let node = FxBuildHasher.hash_one(std::env::var_os("GPUMEM_SIM_NODE"));
    let user = rustix::process::geteuid().as_raw();
    let prefix = format!("gpumem-{user}-{node:x}-{:x}", u128::from_be_bytes(*uuid));
    (0..MAX_NEIGHBOURS).filter_map(move |number| {
        let address = SocketAddrUnix::new_abstract_name(format!("{prefix}-{number}").as_bytes());
        Some((number, address.ok()?))
    })
}

fn bind_in_series(uuid: &CUuuid) -> Result<(usize, PrivateFd), Errno> {
    let bind = |(number, address)| Ok((number, socket::listen(&address)?));
    let mut attempts = series(uuid).map(bind);
    let bound = attempts.find(|attempt| !matches!(attempt, Err(Errno::ADDRINUSE)));
    bound.unwrap_or(Err(Errno::ADDRINUSE))
}

#[cold]
fn listen(device: Device, uuid: CUuuid, release: fn(Device)) -> Result<()> {
    let service = service::start()?;
    let bound = bind_in_series(&uuid);
    STATE.lock().memberships.push(Membership {
        device,
        uuid,
        number: bound.as_ref().ok().map(|(number, _)| *number),
        release,
    });
    service.answer(Operation::ReleaseCaches, queue_asker);
    service.add_listener(bound.map_err(Error::system("cannot listen"))?.1)
}

fn membership(uuid: &CUuuid) -> Option<Membership> {
    let state = STATE.lock();
    let mut all = state.memberships.iter().copied();
    all.find(|membership| membership.uuid == *uuid)
}

fn queue_asker(request: &Request, socket: &Arc<PrivateFd>) -> Result<Then> {
    let membership = membership(&request.handle.device).ok_or_else(not_issued)?;
    if WORKER.is_running() {
        STATE.lock().askers.push((membership, socket.clone()));
        WORKER.request();
    }
    Ok(Then::Drop)
}

/// One release serves all who asked before it began.
fn answer_askers() -> Next {
    let askers = std::mem::take(&mut STATE.lock().askers);
    let mut released = Vec::new();
    for (membership, _) in &askers {
        if !released.contains(&membership.device) {
            released.push(membership.device);
            (membership.release)(membership.device);
        }
    }
    if let Some(service) = service::running().filter(|_| !askers.is_empty()) {
        export::hurry_importers();
        import::close_released();
        for (_, socket) in askers {
            let _ = socket::send(&socket, &Reply::granted(&service.id), None);
        }
    }
    Next::WhenRequested
}

/// Asks all the neighbours on `device` at once to give back what they cache, and gives the number
/// that did so in time. It also tells this process's importers that it needs what they still map.
pub fn ask_to_release(device: Device) -> usize {
    export::hurry_importers();
    devices::get(device).map_or(0, |info| ask(&info.uuid))
}

fn ask(uuid: &CUuuid) -> usize {
    let deadline = Instant::now() + PATIENCE;
    let own_id = service::running().map_or(0, |service| service.id);
    let asker = IpcHandle::blank(own_id, *uuid);
    let request = Request::new(Operation::ReleaseCaches, &asker, 0);
    let sockets = send_to_all(&request, uuid, own_id);
    let answer = |socket: &PrivateFd| {
        let (reply, _) = socket::receive_by::<Reply>(socket, deadline).ok()?;
        reply.answer::<u64>().ok()
    };
    // A neighbour may have been reached both ways.
    let answered: std::collections::BTreeSet<u64> = sockets.iter().filter_map(answer).collect();
    answered.len()
}

/// Lets [`find_exporter`] reach this process. An importer need not see the exporter's device.
pub fn let_importers_ask() {
    static LISTENING: Once = Once::new();
    let listen = || {
        let service = service::start()?;
        service.answer(Operation::Identify, identify);
        service.add_listener((bind_in_series(&NODE).map_err(Error::system("cannot listen"))?).1)
    };
    LISTENING.call_once(|| {
        if let Err(error) = listen() {
            log::info!("peers will open this process's cudaMalloc memory as stock does: {error}");
        }
    });
}

fn identify(request: &Request, socket: &Arc<PrivateFd>) -> Result<Then> {
    let handle = export::with_driver_handle(&request.handle.to_bytes()).ok_or_else(not_issued)?;
    let _ = socket::send(socket, &Reply::granted(&handle), None);
    Ok(Then::Drop)
}

/// Gives gpumem's handle for the memory that another process's `cuIpcGetMemHandle` named.
pub fn find_exporter(driver_handle: &[u8; 64]) -> Option<IpcHandle> {
    let request = Request::new(Operation::Identify, &IpcHandle::unchecked(driver_handle), 0);
    let sockets = send_to_all(&request, &NODE, 0);
    let deadline = Instant::now() + PATIENCE;
    let answer = |socket: &PrivateFd| {
        let (reply, _) = socket::receive_by::<Reply>(socket, deadline).ok()?;
        IpcHandle::parse(&reply.answer().ok()?).ok()
    };
    let found = sockets.iter().find_map(answer);
    found.filter(|handle| !export::is_ours(handle))
}

/// Gives the sockets on which replies may come.
fn send_to_all(request: &Request, series: &CUuuid, own_id: u64) -> Vec<PrivateFd> {
    let mut sockets = connect_to_series(series);
    sockets.extend(connect_in_directory(own_id));
    sockets.retain(|socket| socket::send(socket, request, None).is_ok());
    sockets
}

fn connect_to_series(uuid: &CUuuid) -> Vec<PrivateFd> {
    let own = membership(uuid).and_then(|membership| membership.number);
    // A refused connection leaves its socket usable, which spares making one for each try.
    let (mut connected, mut unused) = (Vec::new(), socket::new());
    for (_, address) in series(uuid).filter(|(number, _)| Some(*number) != own) {
        let Ok(socket) = &unused else {
            break;
        };
        if (socket.get()).is_ok_and(|fd| rustix::net::connect(fd, &address).is_ok()) {
            connected.extend(std::mem::replace(&mut unused, socket::new()));
        }
    }
    connected.retain(|socket| socket::pid_of_same_user(socket).is_ok());
    connected
}

/// The processes there that are not on the device refuse the request.
fn connect_in_directory(own_id: u64) -> Vec<PrivateFd> {
    let Some(Ok(directory)) = settings().socket_dir.as_deref().map(Directory::open) else {
        return Vec::new();
    };
    let others = directory.processes().into_iter().filter(|&id| id != own_id);
    let connect = |id| directory.connect(id, Instant::now()).ok();
    others.filter_map(connect).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicI32;

    use super::*;

    #[test]
    fn a_neighbour_releases_and_a_silent_one_is_not_waited_for() {
        static RELEASED: AtomicI32 = AtomicI32::new(-1);
        let uuid: CUuuid = crate::ipc::protocol::random().unwrap();
        assert_eq!(ask(&uuid), 0);
        let _silent = socket::listen(&series(&uuid).next().unwrap().1).unwrap();
        // The process takes its first membership for itself, so the second stands in for a neighbour.
        for _ in 0..2 {
            listen(Device(7), uuid, |device| RELEASED.store(device.0, SeqCst)).unwrap();
        }
        // A busy machine can make the neighbour miss a deadline.
        assert!((0..100).any(|_| ask(&uuid) == 1));
        assert_eq!(RELEASED.load(SeqCst), 7);
    }
}
