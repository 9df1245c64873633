//! Local sockets: their names, who may use them, and messages that carry a descriptor.
//! Every socket is non-blocking, and every wait has a deadline.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use bytemuck::Pod;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::net::{self, *};

use crate::process::PrivateFd;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 1024;

fn new_socket() -> Result<PrivateFd> {
    socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).map(PrivateFd::new)
}

fn abstract_address(exporter: u64) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("gpumem-{exporter:016x}").as_bytes())
}

fn listen_at(address: &SocketAddrUnix) -> Result<PrivateFd> {
    let socket = new_socket()?;
    bind(&socket, address)?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

/// Reachable within this network namespace, and gone with the process.
pub fn listen(exporter: u64) -> Result<PrivateFd> {
    listen_at(&abstract_address(exporter)?)
}

pub fn accept(listener: BorrowedFd) -> Result<PrivateFd> {
    accept_with(listener, FLAGS).map(PrivateFd::new)
}

pub fn is_same_user(socket: BorrowedFd) -> bool {
    let mut peer = libc::ucred {
        pid: 0,
        uid: u32::MAX,
        gid: u32::MAX,
    };
    let mut size = size_of_val(&peer) as libc::socklen_t;
    let (level, name) = (libc::SOL_SOCKET, libc::SO_PEERCRED);
    // Through libc, because rustix's type cannot hold the 0 that a process outside our PID
    // namespace is given.
    // SAFETY: the buffer has the stated size.
    let failed = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            level,
            name,
            (&raw mut peer).cast(),
            &mut size,
        )
    };
    failed == 0 && peer.uid == rustix::process::geteuid().as_raw()
}

fn connect_to(address: &SocketAddrUnix, deadline: Instant) -> Result<PrivateFd> {
    let socket = new_socket()?;
    loop {
        match net::connect(&socket, address) {
            Err(Errno::AGAIN) if Instant::now() >= deadline => return Err(Errno::TIMEDOUT),
            Err(Errno::AGAIN | Errno::INTR) => std::thread::sleep(Duration::from_millis(1)),
            outcome => return outcome.map(|()| socket),
        }
    }
}

pub fn connect(exporter: u64, directory: Option<&Path>, deadline: Instant) -> Result<PrivateFd> {
    match (
        connect_to(&abstract_address(exporter)?, deadline),
        directory,
    ) {
        (Err(Errno::CONNREFUSED), Some(path)) => {
            let directory = Directory::open(path)?;
            directory.connect_or_remove(&directory.name_of(exporter), deadline)
        }
        (outcome, _) => outcome,
    }
}

/// A directory of sockets, for ranks in separate network namespaces.
pub struct Directory {
    fd: OwnedFd,
    /// Has this boot's id: on a shared file system, other nodes' sockets would look dead.
    prefix: String,
}

impl Directory {
    pub fn open(path: &Path) -> Result<Directory> {
        let fd = fs::open(path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let boot: String = boot
            .chars()
            .filter(char::is_ascii_hexdigit)
            .take(12)
            .collect();
        Ok(Directory {
            fd,
            prefix: format!("gpumem-{boot}-"),
        })
    }

    fn name_of(&self, exporter: u64) -> String {
        format!("{}{exporter:016x}", self.prefix)
    }

    /// Through the descriptor, since a socket's path may have only 107 bytes.
    fn address(&self, name: &str) -> Result<SocketAddrUnix> {
        SocketAddrUnix::new(format!("/proc/self/fd/{}/{name}", self.fd.as_raw_fd()))
    }

    pub fn listen(&self, exporter: u64) -> Result<PrivateFd> {
        self.sweep();
        // Under another name until it listens, or another process's sweep could take it for dead.
        let name = self.name_of(exporter);
        let draft = format!(".{name}");
        let listener = listen_at(&self.address(&draft)?).and_then(|listener| {
            fs::chmodat(&self.fd, &draft, Mode::RUSR | Mode::WUSR, AtFlags::empty())?;
            fs::renameat(&self.fd, &draft, &self.fd, &name).map(|()| listener)
        });
        listener.inspect_err(|_| self.unlink(&draft))
    }

    pub fn remove(&self, exporter: u64) {
        self.unlink(&self.name_of(exporter));
    }

    fn unlink(&self, name: &str) {
        let _ = fs::unlinkat(&self.fd, name, AtFlags::empty());
    }

    fn connect_or_remove(&self, name: &str, deadline: Instant) -> Result<PrivateFd> {
        let socket = connect_to(&self.address(name)?, deadline);
        let is_socket =
            |stat: fs::Stat| fs::FileType::from_raw_mode(stat.st_mode) == fs::FileType::Socket;
        if matches!(socket, Err(Errno::CONNREFUSED))
            && fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(is_socket)
        {
            self.unlink(name);
        }
        socket
    }

    /// Removes the sockets of processes that were killed.
    fn sweep(&self) {
        for entry in fs::Dir::read_from(&self.fd).into_iter().flatten().flatten() {
            let name = entry.file_name().to_string_lossy();
            if name.starts_with(&self.prefix) {
                let _ = self.connect_or_remove(&name, Instant::now());
            }
        }
    }
}

pub fn send<T: Pod>(socket: BorrowedFd, message: &T, fd: Option<BorrowedFd>) -> Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() {
        control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    let data = [IoSlice::new(bytemuck::bytes_of(message))];
    sendmsg(socket, &data, &mut control, SendFlags::NOSIGNAL).map(drop)
}

/// `CONNRESET` if the other end has closed, `BADMSG` for a message of another size, and `MFILE` if
/// there was no room for its descriptor.
pub fn receive<T: Pod>(socket: BorrowedFd) -> Result<(T, Option<PrivateFd>)> {
    let mut message = T::zeroed();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut data = [IoSliceMut::new(bytemuck::bytes_of_mut(&mut message))];
    let received = recvmsg(socket, &mut data, &mut control, RecvFlags::CMSG_CLOEXEC)?;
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

pub fn receive_by<T: Pod>(socket: &PrivateFd, deadline: Instant) -> Result<(T, Option<PrivateFd>)> {
    loop {
        let left = deadline
            .checked_duration_since(Instant::now())
            .ok_or(Errno::TIMEDOUT)?;
        match poll(
            &mut [PollFd::new(socket, PollFlags::IN)],
            left.try_into().ok().as_ref(),
        ) {
            Ok(0) | Err(Errno::INTR) => {}
            Ok(_) => return receive(socket.as_fd()),
            Err(errno) => return Err(errno),
        }
    }
}
