//! The sockets' messages. Each has a fixed size, and each request gets one reply.

use bytemuck::{Pod, Zeroable};

use super::description::Description;
use super::handle::{self, ExportId, IpcHandle};
use crate::base::error::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operation {
    /// The reply brings the shared table and the importer's number in it. The connection then stays
    /// open for [`Notice`]s.
    Subscribe = 1,
    /// The reply brings the VMM segment at the request's offset, or the pool. For a run that has
    /// lost segments it may be a hole.
    Fetch = 2,
    /// The reply brings the [`Description`], and vouches that the handle is current.
    Describe = 3,
    /// A neighbour is short of memory. The request's handle names only that neighbour and the device, and
    /// its offset is the milliseconds for which the receiver may hold its launches back.
    ReleaseCaches = 4,
    /// The request has CUDA's own handle in place of gpumem's, which the reply brings.
    Identify = 5,
    /// As [`Self::Describe`], for a run that may have lost segments.
    DescribeRemnant = 6,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Request {
    operation: u64,
    pub offset: u64,
    pub handle: IpcHandle,
}

impl Request {
    pub fn new(operation: Operation, handle: &IpcHandle, offset: usize) -> Request {
        Request {
            operation: operation as u64,
            offset: offset as u64,
            handle: *handle,
        }
    }

    pub fn operation(&self) -> Option<Operation> {
        use Operation::*;
        let all = [
            Subscribe,
            Fetch,
            Describe,
            ReleaseCaches,
            Identify,
            DescribeRemnant,
        ];
        all.into_iter().find(|&one| one as u64 == self.operation)
    }
}

const GRANTED: u64 = 1;
const STALE: u64 = 2;
const NOT_ISSUED: u64 = 3;
/// The payload is text that says why.
const FAILED: u64 = 4;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Reply {
    outcome: u64,
    payload: [u8; 144],
}

/// The answer to [`Operation::Fetch`].
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Fetched {
    pub id: ExportId,
    pub size: u64,
    /// The pool's name for the allocation or, where no descriptor comes, a fabric handle.
    pub driver_handle: [u8; 64],
}

impl Fetched {
    /// This id stands for addresses that have no memory.
    pub const HOLE: ExportId = ExportId {
        slot: u32::MAX,
        generation: 0,
    };

    pub fn new(id: ExportId, size: usize, driver_handle: [u8; 64]) -> Fetched {
        let size = size as u64;
        Fetched {
            id,
            size,
            driver_handle,
        }
    }
}

const _: () = assert!(size_of::<Description>() <= 144 && size_of::<Fetched>() <= 144);

impl Reply {
    fn new(outcome: u64, payload: &[u8]) -> Reply {
        let mut reply = Reply {
            outcome,
            ..Reply::zeroed()
        };
        let length = payload.len().min(reply.payload.len());
        reply.payload[..length].copy_from_slice(&payload[..length]);
        reply
    }

    pub fn granted(answer: &impl Pod) -> Reply {
        Reply::new(GRANTED, bytemuck::bytes_of(answer))
    }

    pub fn refused(error: &Error) -> Reply {
        match error {
            Error::StaleHandle => Reply::new(STALE, &[]),
            Error::InvalidArgument(_) => Reply::new(NOT_ISSUED, &[]),
            other => Reply::new(FAILED, other.to_string().as_bytes()),
        }
    }

    /// Gives the payload of a granted request, or the error for which the exporter refused it.
    pub fn answer<T: Pod>(&self) -> Result<T> {
        match self.outcome {
            GRANTED => Ok(bytemuck::pod_read_unaligned(
                &self.payload[..size_of::<T>()],
            )),
            STALE => Err(Error::StaleHandle),
            NOT_ISSUED => Err(handle::not_issued()),
            FAILED => {
                let why = String::from_utf8_lossy(&self.payload);
                let why = why.trim_end_matches('\0');
                Err(Error::Peer(format!(
                    "the exporter could not share the buffer: {why}"
                )))
            }
            _ => Err(malformed_reply()),
        }
    }
}

/// A notice tells an importer to look at its slots in the table. A full socket drops the notice, which is
/// harmless because the importer then has one to read already.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub struct Notice(u32);

impl Notice {
    pub const RELEASED: Notice = Notice(1);
    /// An allocation is waiting for the released memory.
    pub const OUT_OF_MEMORY: Notice = Notice(2);
}

pub fn malformed_reply() -> Error {
    Error::Peer("the exporter's reply is malformed".into())
}
