//! The importer's thread, which lets go of memory that its exporter has released.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use super::imports;
use super::peer::Peer;
use crate::error::{Error, Result};
use crate::process;
use crate::sync::{Mutex, get_or_try_init};

/// How soon to try again when a mapping could not be closed yet.
const RETRY: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 10_000_000,
};

pub fn watch(peer: &Peer) -> Result<()> {
    static POLLER: OnceLock<OwnedFd> = OnceLock::new();
    static HAS_THREAD: Mutex<bool> = Mutex::new(false);
    let failed = Error::system("cannot watch the exporter");
    let mut has_thread = HAS_THREAD.lock();
    let poller =
        get_or_try_init(&POLLER, || epoll::create(CreateFlags::CLOEXEC)).map_err(&failed)?;
    if !*has_thread {
        process::spawn("gpumem-import", || run(poller))?;
        *has_thread = true;
    }
    epoll::add(
        poller,
        &peer.doorbell,
        EventData::new_u64(peer.id),
        EventFlags::IN,
    )
    .map_err(failed)
}

fn run(poller: &OwnedFd) {
    let mut events = Vec::with_capacity(64);
    let mut timeout = None;
    loop {
        match epoll::wait(poller, rustix::buffer::spare_capacity(&mut events), timeout) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return log::warn!("no longer watching exporters: {errno}"),
        }
        for gone in events
            .drain(..)
            .filter_map(|event| imports::hear(event.data.u64()))
        {
            let _ = epoll::delete(poller, &gone.doorbell);
        }
        match process::unless_exiting(imports::close_doomed_in_background) {
            Some(all_closed) => timeout = (!all_closed).then_some(&RETRY),
            None => return,
        }
    }
}
