//! Asks the processes on a full device for the memory that they cache.
//!
//! The asker keeps each connection open until it has had the memory, and until then the neighbour
//! caches nothing more. The neighbour acknowledges the request at once, so that only a stopped one is passed
//! over soon: a release can be long, and the driver holds it up while the neighbour loads a module.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::series;
use crate::base::config::settings;
use crate::base::error::{Error, Result};
use crate::base::process::PrivateFd;
use crate::base::sync::{Mutex, Rank};
use crate::base::worker::{Idle, Next, Worker};
use crate::driver::sys::CUuuid;
use crate::driver::{Device, devices};
use crate::ipc::protocol::handle::{IpcHandle, not_issued};
use crate::ipc::protocol::messages::{Operation, Reply, Request};
use crate::ipc::protocol::socket;
use crate::ipc::service::{self, Then};
use crate::ipc::{export, import};

/// A neighbour that has not acknowledged a request by then is taken to be stopped.
const PATIENCE: Duration = Duration::from_secs(1);

// Each reply carries one of these values in its lowest bits. Above them are the bytes of freed memory that the
// neighbour maps until its GPU is idle.
const OUTCOME_BITS: u32 = 2;
const ACKNOWLEDGED: u64 = 0;
const HAD_NOTHING: u64 = 1;
const HAS_RELEASED: u64 = 2;

/// What a process has done for a neighbour.
pub struct GaveWay {
    pub has_released: bool,
    /// This guard is dropped when the neighbour has had the memory, or has given up.
    pub _until_served: Box<dyn Send>,
}

/// A device that this process has joined.
#[derive(Clone, Copy)]
struct Membership {
    device: Device,
    uuid: CUuuid,
    /// This process's place in the device's series of sockets.
    number: Option<usize>,
    give_way: fn(Device) -> GaveWay,
}

struct Asker {
    membership: Membership,
    socket: Arc<PrivateFd>,
    /// How long the asker will wait for this process's queued work to end.
    patience: Duration,
}

static HAS_JOINED: [AtomicBool; 256] = [const { AtomicBool::new(false) }; 256];
static MEMBERSHIPS: Mutex<Vec<Membership>> = Mutex::new(Rank::Leaf, Vec::new());
/// The askers that have no final reply yet, oldest first.
static WAITING: Mutex<Vec<Asker>> = Mutex::new(Rank::Leaf, Vec::new());
/// The askers that have their reply, and have not hung up.
static ANSWERED: Mutex<Vec<(Arc<PrivateFd>, GaveWay)>> = Mutex::new(Rank::Leaf, Vec::new());
/// Releases have their own thread, since the driver can hold one up and the service thread must not wait.
static WORKER: Worker = Worker::new("gpumem-release", answer_askers, Idle::Parks);

/// Lets neighbours on `device` ask this process for memory. `give_way` then runs on a background
/// thread, and must not wait for GPU work. The caller may hold no lock of the IPC layer or below.
#[inline]
pub fn join(device: Device, give_way: fn(Device) -> GaveWay) {
    if let Some(has_joined) = HAS_JOINED.get(device.0 as usize)
        && !has_joined.load(Relaxed)
        && !has_joined.swap(true, Relaxed)
        && let Err(error) = devices::get(device).and_then(|it| listen(device, it.uuid, give_way))
    {
        log::info!("other processes cannot ask for the memory cached on {device}: {error}");
    }
}

#[cold]
fn listen(device: Device, uuid: CUuuid, give_way: fn(Device) -> GaveWay) -> Result<()> {
    let service = service::start()?;
    let bound = series::listen(&uuid);
    MEMBERSHIPS.lock().push(Membership {
        device,
        uuid,
        number: bound.as_ref().ok().map(|(number, _)| *number),
        give_way,
    });
    service.answer(Operation::ReleaseCaches, queue_asker);
    service.add_listener(bound.map_err(Error::system("cannot listen"))?.1)
}

fn membership(uuid: &CUuuid) -> Option<Membership> {
    let all = MEMBERSHIPS.lock();
    all.iter().copied().find(|it| it.uuid == *uuid)
}

fn queue_asker(request: &Request, socket: &Arc<PrivateFd>) -> Result<Then> {
    let asker = Asker {
        membership: membership(&request.handle.device).ok_or_else(not_issued)?,
        socket: socket.clone(),
        patience: Duration::from_millis(request.offset),
    };
    if WORKER.is_running() {
        let _ = socket::send(socket, &Reply::granted(&ACKNOWLEDGED), None);
        WAITING.lock().push(asker);
        WORKER.request();
    }
    Ok(Then::Drop)
}

fn answer_askers() -> Next {
    while let Some((oldest, patience)) = {
        WAITING
            .lock()
            .first()
            .map(|it| (it.membership, it.patience))
    } {
        let done = (oldest.give_way)(oldest.device);
        export::hurry_importers();
        import::close_released(patience);
        let socket = WAITING.lock().remove(0).socket;
        let outcome = match done.has_released {
            true => HAS_RELEASED,
            false => HAD_NOTHING,
        };
        let reply = (import::backlog() as u64) << OUTCOME_BITS | outcome;
        let _ = socket::send(&socket, &Reply::granted(&reply), None);
        ANSWERED.lock().push((socket, done));
    }
    let mut answered = ANSWERED.lock();
    answered.retain(|(socket, _)| matches!(socket::receive::<Request>(socket), Err(Errno::AGAIN)));
    match answered.is_empty() {
        true => Next::WhenRequested,
        false => Next::Poll,
    }
}

/// The outcome of [`ask_to_release`]. While it lives, the neighbours that have answered cache nothing.
#[derive(Default)]
pub struct Asked {
    _sockets: Vec<PrivateFd>,
    has_gained: bool,
    /// The bytes of freed memory that the neighbours will unmap once their GPUs are idle.
    pub backlog: usize,
}

impl Asked {
    /// Whether a neighbour has given memory back.
    pub fn has_gained(&self) -> bool {
        self.has_gained
    }
}

/// Asks all the neighbours on `device` at once to give back what they cache, and waits for them. This
/// process's importers are told too that it needs the freed memory that they still map.
pub fn ask_to_release(device: Device, patience: Duration) -> Asked {
    export::hurry_importers();
    devices::get(device).map_or_else(|_| Asked::default(), |info| ask(&info.uuid, patience))
}

fn ask(uuid: &CUuuid, patience: Duration) -> Asked {
    let own_id = service::running().map_or(0, |service| service.id);
    let request = Request::new(
        Operation::ReleaseCaches,
        &IpcHandle::blank(own_id, *uuid),
        patience.as_millis() as usize,
    );
    let own = membership(uuid).and_then(|membership| membership.number);
    let sockets = series::send_to_all(&request, uuid, own, own_id);
    let acknowledged_by = Instant::now() + PATIENCE;
    let released_by = acknowledged_by + settings().pool_timeout + patience;
    let (mut has_gained, mut backlog) = (false, 0usize);
    for socket in &sockets {
        let read = |deadline| {
            socket::receive_by::<Reply>(socket, deadline)
                .ok()?
                .0
                .answer::<u64>()
                .ok()
        };
        if read(acknowledged_by) == Some(ACKNOWLEDGED)
            && let Some(outcome) = read(released_by)
        {
            has_gained |= outcome % (1 << OUTCOME_BITS) == HAS_RELEASED;
            backlog = backlog.saturating_add((outcome >> OUTCOME_BITS) as usize);
        }
    }
    Asked {
        _sockets: sockets,
        has_gained,
        backlog,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::process::OnDrop;

    #[test]
    fn a_slow_neighbour_is_waited_for_and_pauses_until_the_asker_is_done() {
        static IS_PAUSED: AtomicBool = AtomicBool::new(false);
        fn give_way(_: Device) -> GaveWay {
            IS_PAUSED.store(true, Relaxed);
            std::thread::sleep(PATIENCE * 3 / 2);
            GaveWay {
                has_released: true,
                _until_served: Box::new(OnDrop(|| IS_PAUSED.store(false, Relaxed))),
            }
        }
        let uuid: CUuuid = crate::ipc::protocol::random().unwrap();
        assert!(!ask(&uuid, Duration::ZERO).has_gained());
        // The process takes its first membership for itself, so the second stands in for a neighbour.
        for _ in 0..2 {
            listen(Device(7), uuid, give_way).unwrap();
        }
        let _silent = series::listen(&uuid).unwrap();
        let asked = ask(&uuid, Duration::ZERO);
        assert!(asked.has_gained() && IS_PAUSED.load(Relaxed));
        drop(asked);
        let deadline = Instant::now() + Duration::from_secs(60);
        while IS_PAUSED.load(Relaxed) {
            assert!(Instant::now() < deadline);
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}
