//! Notices the buffers whose messages an MPI copies through the host, for a trace and the summary.
//!
//! Such a buffer is one that the MPI asks about and cannot share, or for which it is refused a handle.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::{program, trace};
use crate::caller::{self, Family};
use crate::driver::pointer::{self, Attributes, MemoryType};
use crate::registry::events::{Operation, Source, Timer};
use crate::registry::{self, Kind, vmm};

/// The ids of the buffers that were recorded last. One that is displaced may be counted again.
static RECORDED: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];

fn source_of(found: &Attributes) -> Source {
    match found {
        _ if found.location.memory == MemoryType::Managed => Source::Managed,
        Attributes { pool: Some(_), .. } => Source::Pool,
        Attributes {
            context: Some(_), ..
        } => Source::Malloc,
        _ if registry::find(found.mapping.start).is_some_and(|it| it.kind == Kind::Nccl) => {
            Source::Nccl
        }
        _ => Source::Vmm,
    }
}

/// Records the buffer at `address` once, if `is_staged` holds for the MPI that is calling.
#[cold]
fn record_if(address: usize, is_staged: impl FnOnce(Source) -> bool) {
    let Ok(Some(found)) = pointer::attributes(address) else {
        return;
    };
    let (source, slot) = (
        source_of(&found),
        &RECORDED[found.buffer_id as usize % RECORDED.len()],
    );
    let is_new = found.location.memory != MemoryType::Host && slot.load(Relaxed) != found.buffer_id;
    if is_new && is_staged(source) {
        slot.store(found.buffer_id, Relaxed);
        let range = if source == Source::Vmm {
            &found.mapping
        } else {
            &found.range
        };
        Timer::UNTIMED.record(
            Operation::Stage,
            source,
            found.location.device,
            range,
            range.len(),
        );
    }
}

/// Records the buffer as staged if the MPI that is querying it cannot share it. Call this for each pointer
/// query that goes to the driver.
#[inline(always)]
pub fn note_query(address: usize) {
    if !trace::wants_events() || !program::has_mpi() {
        return;
    }
    if registry::find(address)
        .is_none_or(|it| matches!(it.kind, Kind::Managed | Kind::Pooled | Kind::Vmm))
    {
        record_if(address, |source| match source {
            Source::Managed | Source::Pool => caller::is_mpi_or_libfabric(),
            // UCX asks for no handle of memory that was made without a handle type.
            Source::Vmm => vmm::has_added_type(address) && caller::family() == Some(Family::Ucx),
            _ => false,
        });
    }
}

/// Records the buffer as staged if the caller is an MPI. Call this when `cuIpcGetMemHandle` has failed.
pub fn note_refusal(address: usize) {
    if trace::wants_events() && program::has_mpi() {
        record_if(address, |_| caller::is_mpi_or_libfabric());
    }
}
