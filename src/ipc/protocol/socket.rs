//! Local sockets, who may use them, and messages that carry a descriptor.
//! Every socket is non-blocking, and every wait has a deadline.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::time::{Duration, Instant};

use bytemuck::Pod;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, Result};
use rustix::net::{self, *};

use crate::base::process::{self, PrivateFd};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 1024;
/// A receiver spins this long. Most replies come sooner, and waking from a sleep would add a twentieth.
const SPIN: Duration = Duration::from_micros(1500);

pub fn new() -> Result<PrivateFd> {
    socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).map(PrivateFd::new)
}

pub fn pair() -> Result<(PrivateFd, PrivateFd)> {
    let (one, other) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
    Ok((PrivateFd::new(one), PrivateFd::new(other)))
}

/// Gives a process's abstract address, which is reachable within its network namespace and ends with it.
pub fn address_of(process: u64) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("gpumem-{process:016x}").as_bytes())
}

pub fn listen(address: &SocketAddrUnix) -> Result<PrivateFd> {
    let socket = new()?;
    bind(socket.get()?, address)?;
    net::listen(socket.get()?, BACKLOG)?;
    Ok(socket)
}

pub fn accept(listener: &PrivateFd) -> Result<PrivateFd> {
    accept_with(listener.get()?, FLAGS).map(PrivateFd::new)
}

/// Gives the pid at the other end, which is 0 outside our PID namespace, or `ACCESS` if that process
/// belongs to another user.
pub fn pid_of_same_user(socket: &PrivateFd) -> Result<u32> {
    match process::peer_of(socket.get()?) {
        Some(peer) if peer.uid == rustix::process::geteuid().as_raw() => Ok(peer.pid as u32),
        _ => Err(Errno::ACCESS),
    }
}

/// Connects to `address`, and fails with `ACCESS` if another user's process listens there.
pub fn connect(address: &SocketAddrUnix, deadline: Instant) -> Result<PrivateFd> {
    connect_with(new()?, address, deadline)
}

pub fn connect_with(
    socket: PrivateFd,
    address: &SocketAddrUnix,
    deadline: Instant,
) -> Result<PrivateFd> {
    loop {
        match net::connect(socket.get()?, address) {
            Err(Errno::AGAIN) if Instant::now() >= deadline => return Err(Errno::TIMEDOUT),
            Err(Errno::AGAIN | Errno::INTR) => std::thread::sleep(Duration::from_millis(1)),
            outcome => return outcome.and_then(|()| pid_of_same_user(&socket).map(|_| socket)),
        }
    }
}

pub fn send<T: Pod>(socket: &PrivateFd, message: &T, fd: Option<&PrivateFd>) -> Result<()> {
    let fd = fd.map(PrivateFd::get).transpose()?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() {
        control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    let data = [IoSlice::new(bytemuck::bytes_of(message))];
    sendmsg(socket.get()?, &data, &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// Takes one message without waiting. Fails with `AGAIN` if there is none, `CONNRESET` if the other end has
/// closed, `BADMSG` for a message of another size, and `MFILE` if there was no room for its descriptor.
pub fn receive<T: Pod>(socket: &PrivateFd) -> Result<(T, Option<PrivateFd>)> {
    match read_message(socket) {
        // Linux looks for a message first and for a close second, so it misses a last message that comes in between.
        Err(Errno::CONNRESET) => read_message(socket).or(Err(Errno::CONNRESET)),
        outcome => outcome,
    }
}

fn read_message<T: Pod>(socket: &PrivateFd) -> Result<(T, Option<PrivateFd>)> {
    let mut message = T::zeroed();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut data = [IoSliceMut::new(bytemuck::bytes_of_mut(&mut message))];
    let flags = RecvFlags::CMSG_CLOEXEC;
    let received = recvmsg(socket.get()?, &mut data, &mut control, flags)?;
    let fd = control.drain().find_map(|item| match item {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next().map(PrivateFd::new),
        _ => None,
    });
    match received.bytes {
        0 => Err(Errno::CONNRESET),
        _ if received.flags.contains(ReturnFlags::CTRUNC) => Err(Errno::MFILE),
        bytes if bytes != size_of::<T>() || received.flags.contains(ReturnFlags::TRUNC) => {
            Err(Errno::BADMSG)
        }
        _ => Ok((message, fd)),
    }
}

/// As [`receive`], but waits until `deadline`, and then fails with `TIMEDOUT`.
pub fn receive_by<T: Pod>(socket: &PrivateFd, deadline: Instant) -> Result<(T, Option<PrivateFd>)> {
    let sleep_from = Instant::now() + SPIN;
    loop {
        match receive(socket) {
            Err(Errno::AGAIN | Errno::INTR) => {}
            outcome => return outcome,
        }
        let now = Instant::now();
        let left = deadline
            .checked_duration_since(now)
            .ok_or(Errno::TIMEDOUT)?;
        if now < sleep_from {
            continue;
        }
        let mut fds = [PollFd::from_borrowed_fd(socket.get()?, PollFlags::IN)];
        match poll(&mut fds, left.try_into().ok().as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(errno),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_is_received_though_its_sender_closes_at_once() {
        let (to_sender, sockets) = std::sync::mpsc::channel();
        let reply = |socket: PrivateFd| send(&socket, &7u8, None).unwrap();
        std::thread::spawn(move || sockets.into_iter().for_each(reply));
        // The close falls between the kernel's two checks about once in ten thousand rounds.
        let until = Instant::now() + Duration::from_secs(2);
        while Instant::now() < until {
            let (ours, theirs) = pair().unwrap();
            to_sender.send(theirs).unwrap();
            let received = receive_by::<u8>(&ours, until + Duration::from_secs(60));
            assert_eq!(received.map(|(byte, _)| byte), Ok(7));
        }
    }
}
