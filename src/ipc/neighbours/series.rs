//! Finds the processes of one device, or of the node.
//!
//! Abstract sockets cannot be listed cheaply, so each process listens on the first free one of a
//! numbered series, and an asker tries them all.

use std::hash::BuildHasher;
use std::time::Instant;

use rustc_hash::FxBuildHasher;
use rustix::io::Errno;
use rustix::net::SocketAddrUnix;

use crate::base::config::settings;
use crate::base::process::PrivateFd;
use crate::driver::sys::CUuuid;
use crate::ipc::protocol::directory::Directory;
use crate::ipc::protocol::messages::Request;
use crate::ipc::protocol::socket;

/// This many processes on one device can be reached without a socket directory.
const MAX_NEIGHBOURS: usize = 256;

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

/// Listens on the first free socket of the series, and gives its place there and the listener.
pub fn listen(uuid: &CUuuid) -> Result<(usize, PrivateFd), Errno> {
    let bind = |(number, address)| Ok((number, socket::listen(&address)?));
    let mut attempts = series(uuid).map(bind);
    let bound = attempts.find(|attempt| !matches!(attempt, Err(Errno::ADDRINUSE)));
    bound.unwrap_or(Err(Errno::ADDRINUSE))
}

/// Sends `request` to every process but this one, and gives their sockets. `own` is this process's place.
pub fn send_to_all(
    request: &Request,
    uuid: &CUuuid,
    own: Option<usize>,
    own_id: u64,
) -> Vec<PrivateFd> {
    let mut sockets = connect_to_series(uuid, own);
    sockets.extend(connect_in_directory(own_id));
    sockets.retain(|socket| socket::send(socket, request, None).is_ok());
    sockets
}

pub fn connect_to_series(uuid: &CUuuid, own: Option<usize>) -> Vec<PrivateFd> {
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

/// Connects to all other processes in the socket directory. Those that are not on the device will refuse.
fn connect_in_directory(own_id: u64) -> Vec<PrivateFd> {
    let Some(Ok(directory)) = settings().socket_dir.as_deref().map(Directory::open) else {
        return Vec::new();
    };
    let others = directory.processes().into_iter().filter(|&id| id != own_id);
    let connect = |id| directory.connect(id, Instant::now()).ok();
    others.filter_map(connect).collect()
}
