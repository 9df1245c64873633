//! The socket's messages: one request, one reply, each of a fixed size.

use bytemuck::{Pod, Zeroable};

use super::ticket::{self, Backing, Ticket};
use crate::error::{Error, Result};

/// Asks for the board. The connection then stays open, and gets a [`Notice`] at each release.
pub const WATCH: u32 = 1;
/// Asks for one segment of the ticket's memory.
pub const REDEEM: u32 = 2;
/// Asks only whether the ticket is current.
pub const CONFIRM: u32 = 3;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Request {
    pub operation: u32,
    pub segment: u32,
    /// Random, and the same in all of one process's requests.
    pub importer: u64,
    pub ticket: Ticket,
}

/// The payload is CUDA's own IPC handle.
pub const LEGACY: u32 = 1;
/// A VMM segment's descriptor comes with the reply.
pub const DESCRIPTOR: u32 = 2;
/// The payload is a VMM segment's fabric handle.
pub const FABRIC: u32 = 3;
/// A pool's descriptor comes with the reply, and the payload names the allocation in it.
pub const POOL: u32 = 4;
/// Success, with no memory.
pub const GRANTED: u32 = 5;
const STALE: u32 = 6;
const NOT_ISSUED: u32 = 7;
/// The payload is text that says why.
const FAILED: u32 = 8;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Reply {
    pub outcome: u32,
    pub segment_count: u32,
    pub total_size: u64,
    pub segment_size: u64,
    payload: [u8; 128],
}

/// Tells an importer to read the board. One with a size also names a part of a superseded VMM run
/// that has been unmapped. A full socket drops it, which only keeps that part's memory for longer.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Notice {
    pub backing: Backing,
    pub offset: u64,
    pub size: u64,
}

const _: () =
    assert!(size_of::<Notice>() == 24 && size_of::<Request>() == 80 && size_of::<Reply>() == 152);
// SAFETY: integers and byte arrays with no padding, as the sizes above show.
unsafe impl Zeroable for Request {}
// SAFETY: as above.
unsafe impl Pod for Request {}
// SAFETY: as above.
unsafe impl Zeroable for Reply {}
// SAFETY: as above.
unsafe impl Pod for Reply {}
// SAFETY: as above.
unsafe impl Zeroable for Notice {}
// SAFETY: as above.
unsafe impl Pod for Notice {}

impl Reply {
    pub fn new(outcome: u32, payload: &[u8]) -> Reply {
        let mut reply = Reply {
            outcome,
            ..Reply::zeroed()
        };
        let length = payload.len().min(reply.payload.len());
        reply.payload[..length].copy_from_slice(&payload[..length]);
        reply
    }

    pub fn refusal(error: &Error) -> Reply {
        match error {
            Error::StaleHandle => Reply::new(STALE, &[]),
            Error::InvalidArgument(_) => Reply::new(NOT_ISSUED, &[]),
            other => Reply::new(FAILED, other.to_string().as_bytes()),
        }
    }

    pub fn handle(&self) -> [u8; 64] {
        std::array::from_fn(|index| self.payload[index])
    }

    pub fn into_result(self) -> Result<Reply> {
        match self.outcome {
            LEGACY..=GRANTED => Ok(self),
            STALE => Err(Error::StaleHandle),
            NOT_ISSUED => Err(ticket::altered()),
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

pub fn malformed_reply() -> Error {
    Error::Peer("the exporter's reply is malformed".into())
}
