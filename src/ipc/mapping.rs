//! One entry of the mapping cache, the ways to use it, and why a use may be refused.

use std::sync::Arc;

use super::attachment::Attachment;
use super::peer::{self, Peer};
use super::ticket::{self, Backing, Ticket};
use crate::driver::Device;
use crate::error::Error;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// Lasts until its unmap, whatever the exporter does.
    Counted,
    /// May never be unmapped, and is over whenever the exporter frees the buffer.
    Held,
    /// Held, and never unmapped.
    Forever,
}

/// Has no text, so that a warm map builds and drops nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    /// The memory is not mapped, or only the exporter can vouch for the ticket.
    AskExporter,
    Altered,
    ExporterGone,
    CannotBeHeld,
    Stale,
}

impl Refusal {
    /// For when the exporter has been asked.
    pub fn explain(self, ticket: &Ticket) -> Error {
        match self {
            Refusal::AskExporter | Refusal::ExporterGone => peer::gone(ticket),
            Refusal::Altered => ticket::altered(),
            Refusal::CannotBeHeld => Error::Unsupported(
                "pool memory cannot be held: it must be unmapped before its exporter frees it"
                    .into(),
            ),
            Refusal::Stale => Error::StaleHandle,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub exporter: u64,
    pub backing: Backing,
    pub device: Device,
}

impl Key {
    #[inline]
    pub fn of(ticket: &Ticket, device: Device) -> Key {
        Key {
            exporter: ticket.exporter,
            backing: ticket.backing,
            device,
        }
    }
}

pub struct Mapping {
    pub key: Key,
    pub ticket: Ticket,
    pub peer: Arc<Peer>,
    pub attachment: Attachment,
    pub uses: u64,
    /// `None` if it was never held. A holder may go on using it after its unmap.
    pub holds: Option<u64>,
    /// The exporter has released it, and it stays only for its users.
    pub released: bool,
    /// An older mapping had the same address when it was made.
    pub shares_address: bool,
    pub queued: bool,
    pub used_since_queued: bool,
}

impl Mapping {
    pub fn new(
        ticket: &Ticket,
        device: Device,
        peer: Arc<Peer>,
        attachment: Attachment,
        shares_address: bool,
    ) -> Mapping {
        Mapping {
            key: Key::of(ticket, device),
            ticket: *ticket,
            peer,
            attachment,
            uses: 0,
            holds: None,
            released: false,
            shares_address,
            queued: false,
            used_since_queued: false,
        }
    }

    #[inline]
    pub fn is_used(&self) -> bool {
        self.uses > 0 || self.holds > Some(0)
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.uses == 0 && self.holds.is_none()
    }
}
