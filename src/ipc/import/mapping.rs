//! One entry of the mapping cache, and why a lease of it may be refused.

use std::sync::Arc;

use super::exporter::{self, Exporter};
use super::ledger::Terms;
use super::memory::ImportedMemory;
use crate::base::error::Error;
use crate::driver::{Context, Device};
use crate::ipc::protocol::handle::{self, ExportId, IpcHandle};

/// Who says that a handle is current.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CheckedBy {
    /// Only the shared table says so, which is not enough if the exporter can miss frees.
    Table,
    Exporter,
}

/// Why the cache gives no lease. A refusal has no text, so that a warm map builds and drops nothing.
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
pub struct MappingKey {
    pub exporter: u64,
    pub id: ExportId,
    pub device: Device,
    pub context: Option<Context>,
}

impl MappingKey {
    #[inline]
    pub fn of(handle: &IpcHandle, device: Device, terms: Terms) -> MappingKey {
        MappingKey {
            exporter: handle.exporter,
            id: handle.id,
            device,
            context: terms.context,
        }
    }
}

pub struct Mapping {
    pub key: MappingKey,
    pub handle: IpcHandle,
    pub exporter: Arc<Exporter>,
    pub memory: ImportedMemory,
    /// The number of unmaps that must come before the mapping may go.
    pub uses: u64,
    /// The cache's count of unmaps when this mapping's last use ended, which orders eviction.
    pub last_used: u64,
}

impl Mapping {
    /// Takes on the handle and size of a recycled block's new buffer. The mapping must not count as idle.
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
    pub fn is_idle(&self) -> bool {
        self.uses == 0 && !self.memory.is_held
    }
}
