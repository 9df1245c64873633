//! One entry of the mapping cache, the ways to use it, and why a use may be refused.

use std::sync::Arc;

use super::exporter::{self, Exporter};
use super::memory::ImportedMemory;
use crate::base::error::Error;
use crate::driver::Device;
use crate::ipc::protocol::handle::{self, ExportId, IpcHandle};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// The use lasts until its unmap, whatever the exporter does.
    Counted,
    /// The use may never be unmapped, and is over whenever the exporter frees the buffer.
    Held,
    /// The use is held, and will never be unmapped.
    Forever,
}

/// Who says that a handle is current.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CheckedBy {
    /// The table is not enough if the exporter can miss frees.
    Table,
    Exporter,
}

/// A refusal has no text, so that a warm map builds and drops nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    NotMapped,
    MustAskExporter,
    NotIssued,
    ExporterExited,
    CannotBeHeld,
    Stale,
}

impl Refusal {
    pub fn into_error(self, handle: &IpcHandle) -> Error {
        match self {
            Refusal::ExporterExited => exporter::exited(handle),
            Refusal::NotIssued => handle::not_issued(),
            Refusal::CannotBeHeld => Error::Unsupported(
                "pool memory cannot be held: it must be unmapped before its exporter frees it"
                    .into(),
            ),
            Refusal::Stale | Refusal::NotMapped | Refusal::MustAskExporter => Error::StaleHandle,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub exporter: u64,
    pub id: ExportId,
    pub device: Device,
}

impl Key {
    #[inline]
    pub fn of(handle: &IpcHandle, device: Device) -> Key {
        Key {
            exporter: handle.exporter,
            id: handle.id,
            device,
        }
    }
}

pub struct Mapping {
    pub key: Key,
    pub handle: IpcHandle,
    pub exporter: Arc<Exporter>,
    pub memory: ImportedMemory,
    pub uses: u64,
    /// This is `None` if it was never held. A holder may go on using it after its unmap.
    pub holds: Option<u64>,
    /// The exporter has released it, and it stays only for its counted uses.
    pub is_released: bool,
    /// An MPI has opened it, so it outlasts its exporter until the MPI closes it.
    pub was_opened: bool,
    /// Another mapping has, or had, the same base.
    pub shares_base: bool,
    pub is_queued: bool,
    pub used_since_queued: bool,
}

impl Mapping {
    pub fn new(
        handle: &IpcHandle,
        device: Device,
        exporter: Arc<Exporter>,
        memory: ImportedMemory,
    ) -> Mapping {
        Mapping {
            key: Key::of(handle, device),
            handle: *handle,
            exporter,
            memory,
            uses: 0,
            holds: None,
            is_released: false,
            was_opened: false,
            shares_base: false,
            is_queued: false,
            used_since_queued: false,
        }
    }

    /// A `cudaMalloc` block's next buffer may have another size. The mapping must not count as idle.
    #[cold]
    pub fn follow_recycling(&mut self, handle: &IpcHandle) {
        self.handle = *handle;
        if self.memory.is_malloc()
            && let Some(description) = self.exporter.table.description(handle)
        {
            let range = &mut self.memory.range;
            range.end = range.start.saturating_add(description.range().len());
        }
    }

    #[inline]
    pub fn expects_unmap(&self) -> bool {
        self.uses > 0 || self.holds > Some(0)
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.uses == 0 && self.holds.is_none()
    }
}
