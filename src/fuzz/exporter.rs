//! This process as an exporter on the simulator, and the wire format as a peer sees it.

use std::ffi::CString;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use super::runner::{Fuzzer, TIME_CAP};
use crate::base::symbols::Library;
use crate::capi::native::ipc::{gpumem_ipc_handle_t, gpumem_ipc_map, gpumem_ipc_unmap};
use crate::capi::native::status::{GPUMEM_SUCCESS, gpumem_status_t};
use crate::interpose::startup;
use crate::ops::query;
use crate::{alloc, ipc};
use rustix::net::*;

/// The bytes of a handle that name the exporter's socket. They only ever name a socket of ours.
pub const EXPORTER_ID: Range<usize> = 8..16;
const NONCE: Range<usize> = 24..32;
/// Where a request has its handle.
pub const HANDLE_IN_REQUEST: usize = 16;

pub struct Exported {
    pub buffer: Range<usize>,
    pub handle: [u8; 64],
}

impl Exported {
    pub fn new(fuzzer: &Fuzzer) -> Exported {
        let directory =
            std::env::var("GPUMEM_SIM_DIR").expect("GPUMEM_SIM_DIR names the simulator");
        Library::load(&CString::new(directory + "/libcuda.so.1").unwrap()).unwrap();
        fuzzer.set_variable("GPUMEM_LOG", "off");
        fuzzer.remove_variable("GPUMEM_SOCKET_DIR");
        fuzzer.set_variable("GPUMEM_IPC_TIMEOUT", "10m");
        startup::start().unwrap();
        let base = alloc::nccl::allocate(4 << 20).unwrap();
        let entry = query::required_buffer(base).unwrap();
        Exported {
            handle: ipc::export::export(&entry).unwrap().to_bytes(),
            buffer: entry.range,
        }
    }

    /// Whether `bytes` are the handle, or its lasting form, which any holder of the handle can make.
    pub fn is_named_by(&self, bytes: &[u8]) -> bool {
        let with_own_nonce = |mut bytes: [u8; 64]| {
            if ipc::IpcHandle::unchecked(&bytes).is_lasting() {
                bytes[NONCE].copy_from_slice(&self.handle[NONCE]);
            }
            bytes
        };
        bytes
            .try_into()
            .map(with_own_nonce)
            .is_ok_and(|bytes| bytes == self.handle)
    }

    /// Gives the service's reply and its descriptor; no bytes if it hung up.
    pub fn ask(&self, request: &[u8], fd: Option<BorrowedFd>) -> (Vec<u8>, Option<OwnedFd>) {
        let socket = new_socket();
        connect(&socket, &address_of(&self.handle)).unwrap();
        send_message(&socket, request, fd);
        receive_message(&socket)
    }
}

/// Maps the handle and unmaps it again.
pub fn visit(handle: [u8; 64]) -> Result<Range<usize>, gpumem_status_t> {
    let (mut base, mut size) = (std::ptr::null_mut(), 0);
    let handle = gpumem_ipc_handle_t { bytes: handle };
    match gpumem_ipc_map(Some(&handle), 0, 0, Some(&mut base), Some(&mut size)) {
        GPUMEM_SUCCESS => assert_eq!(gpumem_ipc_unmap(base), GPUMEM_SUCCESS),
        failure => return Err(failure),
    }
    Ok(base.addr()..base.addr() + size)
}

pub fn new_socket() -> OwnedFd {
    socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap()
}

pub fn address_of(handle: &[u8; 64]) -> SocketAddrUnix {
    let id = u64::from_le_bytes(handle[EXPORTER_ID].try_into().unwrap());
    SocketAddrUnix::new_abstract_name(format!("gpumem-{id:016x}").as_bytes()).unwrap()
}

pub fn send_message(socket: &OwnedFd, bytes: &[u8], fd: Option<BorrowedFd>) {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if fd.is_some() {
        control.push(SendAncillaryMessage::ScmRights(fd.as_slice()));
    }
    let data = [IoSlice::new(bytes)];
    sendmsg(socket, &data, &mut control, SendFlags::NOSIGNAL).unwrap();
}

pub fn receive_message(socket: &OwnedFd) -> (Vec<u8>, Option<OwnedFd>) {
    let mut bytes = vec![0; 256];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let data = &mut [IoSliceMut::new(&mut bytes)];
    let received = recvmsg(socket, data, &mut control, RecvFlags::empty());
    bytes.truncate(received.map_or(0, |received| received.bytes));
    let fd = control.drain().find_map(|item| match item {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    (bytes, fd)
}

pub fn open_descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

/// For what gpumem's threads do a moment later.
pub fn eventually(what: &str, holds: impl Fn() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < TIME_CAP, "never true: {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
