//! The 64-byte IPC handle.

use bytemuck::{Pod, Zeroable};

use crate::driver::sys::CUuuid;
use crate::error::{Result, invalid};

pub const MAGIC: [u8; 3] = *b"GPM";
/// Covers the ticket, the socket messages and the board.
pub const PROTOCOL: u8 = 1;

#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ticket {
    pub(super) magic: [u8; 3],
    pub(super) protocol: u8,
    /// Only for messages: it means nothing in another PID namespace, and may have been reused.
    pub(super) pid: u32,
    /// Random, and the name of the exporter's socket.
    pub(super) exporter: u64,
    pub(super) backing: Backing,
    /// Changes when a cache gives the same memory to a new owner. Never 0.
    pub(super) stamp: u64,
    pub(super) token: [u8; 16],
    pub(super) device: CUuuid,
}

/// Names a piece of exported memory until it is released.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Backing {
    pub slot: u32,
    /// Counts the uses of the slot.
    pub generation: u32,
}

const _: () = assert!(size_of::<Ticket>() == 64);
// SAFETY: integers and byte arrays with no padding, as the size above shows.
unsafe impl Zeroable for Ticket {}
// SAFETY: as above.
unsafe impl Pod for Ticket {}

impl Ticket {
    /// Good only for comparing with a ticket that was parsed.
    #[inline(always)]
    pub fn unchecked(bytes: &[u8; 64]) -> Ticket {
        bytemuck::cast(*bytes)
    }

    #[inline(always)]
    pub(super) fn is_stamped(&self) -> bool {
        self.stamp != 0
    }

    pub fn parse(bytes: &[u8; 64]) -> Result<Ticket> {
        let ticket = Ticket::unchecked(bytes);
        if ticket.magic != MAGIC || !ticket.is_stamped() {
            return Err(invalid!(
                "the IPC handle is malformed: gpumem did not make it"
            ));
        }
        if ticket.protocol != PROTOCOL {
            return Err(invalid!(
                "the IPC handle is of protocol {}, and this gpumem speaks {PROTOCOL}",
                { ticket.protocol }
            ));
        }
        Ok(ticket)
    }

    pub fn to_bytes(self) -> [u8; 64] {
        bytemuck::cast(self)
    }

    /// Equal in all but the stamp. Takes the same time wherever they differ, to keep the token secret.
    #[inline]
    pub(super) fn names_same_memory(&self, other: &Ticket) -> bool {
        const STAMP: usize = std::mem::offset_of!(Ticket, stamp) / 8;
        let (ours, theirs): (&[u64; 8], &[u64; 8]) =
            (bytemuck::cast_ref(self), bytemuck::cast_ref(other));
        let words = (0..8).filter(|&index| index != STAMP);
        let difference = words.fold(0, |all, index| all | (ours[index] ^ theirs[index]));
        // Or the compiler turns this into comparisons that stop at the first difference.
        std::hint::black_box(difference) == 0
    }
}

pub fn altered() -> crate::error::Error {
    invalid!("the IPC handle is malformed: its exporter did not issue it")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_is_checked_by_someone() {
        let ticket = Ticket {
            magic: MAGIC,
            protocol: PROTOCOL,
            stamp: 5,
            ..Ticket::zeroed()
        };
        assert!(Ticket::parse(&ticket.to_bytes()).is_ok_and(|parsed| parsed == ticket));
        for index in 0..64 {
            let mut bytes = ticket.to_bytes();
            bytes[index] ^= 0x10;
            let accepted = Ticket::parse(&bytes)
                .is_ok_and(|other| other.names_same_memory(&ticket) && other.stamp == ticket.stamp);
            assert!(!accepted, "byte {index}");
        }
    }
}
