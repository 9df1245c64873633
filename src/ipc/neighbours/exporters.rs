//! Asks the node's processes which of them made a handle of the driver's.

use std::collections::VecDeque;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::series;
use crate::base::error::{Error, Result};
use crate::base::process::PrivateFd;
use crate::driver::sys::CUuuid;
use crate::ipc::export;
use crate::ipc::protocol::handle::{IpcHandle, not_issued};
use crate::ipc::protocol::messages::{Operation, Reply, Request};
use crate::ipc::protocol::socket;
use crate::ipc::service::{self, Then};

/// After this long without an answer, the driver opens the handle as it does on stock.
const PATIENCE: Duration = Duration::from_secs(1);
/// Each process is listened to for this long at a time, so that a stopped one does not delay the others.
const TURN: Duration = Duration::from_millis(1);
/// No device has this UUID, so it can name the series of sockets for the whole node.
const NODE: CUuuid = [0; 16];

/// Lets [`find_exporter`] reach this process. An importer need not see the exporter's device.
pub fn let_importers_ask() {
    static LISTENING: Once = Once::new();
    let listen = || {
        let service = service::start()?;
        service.answer(Operation::Identify, identify);
        service.add_listener((series::listen(&NODE).map_err(Error::system("cannot listen"))?).1)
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
    let mut silent = VecDeque::from(series::send_to_all(&request, &NODE, None, 0));
    let deadline = Instant::now() + PATIENCE;
    while let Some(socket) = silent.pop_front() {
        match socket::receive_by::<Reply>(&socket, Instant::now() + TURN) {
            Ok((reply, _)) => {
                if let Ok(handle) = reply.answer().and_then(|bytes| IpcHandle::parse(&bytes)) {
                    return Some(handle).filter(|handle| !export::is_ours(handle));
                }
            }
            Err(Errno::TIMEDOUT) if Instant::now() < deadline => silent.push_back(socket),
            Err(_) => {}
        }
    }
    None
}
