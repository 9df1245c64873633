//! The directory of sockets that `GPUMEM_SOCKET_DIR` names, for ranks in separate network namespaces.

use std::os::fd::AsRawFd;
use std::path::Path;
use std::time::Instant;

use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::net::SocketAddrUnix;

use super::socket;
use crate::base::process::PrivateFd;

pub struct Directory {
    fd: PrivateFd,
    /// The prefix has this boot's id, or other nodes' sockets on a shared file system would look dead.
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
            fd: PrivateFd::new(fd),
            prefix: format!("gpumem-{boot}-"),
        })
    }

    fn name_of(&self, process: u64) -> String {
        format!("{}{process:016x}", self.prefix)
    }

    /// Gives a socket's address by way of the directory's descriptor, since a path may have only 107 bytes.
    fn address(&self, name: &str) -> Result<SocketAddrUnix> {
        let fd = self.fd.get()?.as_raw_fd();
        SocketAddrUnix::new(format!("/proc/self/fd/{fd}/{name}"))
    }

    /// Listens under the id `process`, after removing the sockets of processes that were killed.
    pub fn listen(&self, process: u64) -> Result<PrivateFd> {
        for other in self.processes() {
            let _ = self.connect(other, Instant::now());
        }
        // The socket has another name until it listens, or another process could take it for dead.
        let name = self.name_of(process);
        let draft = format!(".{name}");
        let listener = socket::listen(&self.address(&draft)?).and_then(|listener| {
            let fd = self.fd.get()?;
            fs::chmodat(fd, &draft, Mode::RUSR | Mode::WUSR, AtFlags::empty())?;
            fs::renameat(fd, &draft, fd, &name).map(|()| listener)
        });
        listener.inspect_err(|_| self.unlink(&draft))
    }

    pub fn remove(&self, process: u64) {
        self.unlink(&self.name_of(process));
    }

    fn unlink(&self, name: &str) {
        if let Ok(fd) = self.fd.get() {
            let _ = fs::unlinkat(fd, name, AtFlags::empty());
        }
    }

    /// Connects to `process`, and removes its socket if nobody listens there.
    pub fn connect(&self, process: u64, deadline: Instant) -> Result<PrivateFd> {
        let name = self.name_of(process);
        let socket = socket::connect(&self.address(&name)?, deadline);
        let is_socket =
            |stat: fs::Stat| fs::FileType::from_raw_mode(stat.st_mode) == fs::FileType::Socket;
        if matches!(socket, Err(Errno::CONNREFUSED))
            && fs::statat(self.fd.get()?, &name, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(is_socket)
        {
            self.unlink(&name);
        }
        socket
    }

    /// Lists the ids of this node's processes that have a socket here.
    pub fn processes(&self) -> Vec<u64> {
        let entries = self.fd.get().and_then(fs::Dir::read_from);
        let id = |entry: fs::DirEntry| {
            let name = entry.file_name().to_str().ok()?;
            u64::from_str_radix(name.strip_prefix(&self.prefix)?, 16).ok()
        };
        let entries = entries.into_iter().flatten().map_while(Result::ok);
        entries.filter_map(id).collect()
    }
}
