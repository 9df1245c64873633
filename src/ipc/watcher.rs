//! The importer's thread, which lets go of memory that its exporter has released.

use std::os::fd::OwnedFd;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use super::imports;
use super::peer::Peer;
use crate::error::{Error, Result};
use crate::process;
use crate::sync::{Mutex, get_or_try_init};

/// Between tries at CUDA's own IPC mappings, and before the first: finding the context idle costs
/// a turn on a shared GPU, and a peer that is exchanging messages closes them sooner by itself.
const LEGACY_DELAY: Duration = Duration::from_millis(20);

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
    let mut due: Option<Instant> = None;
    loop {
        let timeout = due.and_then(|due| (due - Instant::now()).try_into().ok());
        match epoll::wait(
            poller,
            rustix::buffer::spare_capacity(&mut events),
            timeout.as_ref(),
        ) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return log::warn!("no longer watching exporters: {errno}"),
        }
        for gone in events
            .drain(..)
            .filter_map(|event| imports::hear(event.data.u64()))
        {
            let _ = epoll::delete(poller, &gone.doorbell);
        }
        let close = || {
            if due.take_if(|due| *due <= Instant::now()).is_some() {
                imports::close_legacy_if_idle();
            }
            imports::close_vmm()
        };
        due = match process::unless_exiting(close) {
            Some(true) => due.or_else(|| Some(Instant::now() + LEGACY_DELAY)),
            Some(false) => None,
            None => return,
        };
    }
}
