//! Says in words what a pointer is, and what can be done with it.

use crate::base::error::Result;
use crate::driver::pointer;
use crate::driver::sys::{CU_MEM_HANDLE_TYPE_FABRIC, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR};
use crate::ipc;
use crate::ops::query;
use crate::patch::{self, Trust};
use crate::registry::{self, Entry, Kind, State};

/// NCCL requires a window's offset in its allocation to be a multiple of this.
const WINDOW_ALIGNMENT: usize = 4096;

/// Gives three lines: what `address` is, whether it can be shared, and whether it can be an NCCL window.
pub fn explain(address: usize) -> Result<String> {
    let Some(entry) = query::buffer(address)? else {
        let is_cached = registry::find(address).is_some_and(|entry| entry.state == State::Cached);
        let what = match is_cached && patch::trusts(Trust::MEMORY) {
            true => "was freed, and its memory waits in gpumem's cache",
            false => "is not CUDA memory: it is ordinary host memory, or has been freed",
        };
        let why_not = "it is not live device memory";
        return Ok(format!(
            "{address:#x} {what}\nIPC: no: {why_not}\nNCCL window: no: {why_not}\n"
        ));
    };
    let (base, size, device) = (entry.range.start, entry.range.len(), entry.location.device);
    let sharing = match ipc::why_not_exportable(&entry) {
        Some(why) => format!("no: {why}"),
        None if ipc::export::is_exported(&entry.range) => "yes, and it is exported now".into(),
        None => "yes".into(),
    };
    Ok(format!(
        "{address:#x} is at offset {} in {size} bytes of {} at {base:#x}, on {device}\nIPC: {sharing}\nNCCL window: {}\n",
        address - base,
        name_of(entry.kind),
        window_verdict(&entry, address)?,
    ))
}

fn name_of(kind: Kind) -> &'static str {
    match kind {
        Kind::Pageable => "host memory",
        Kind::Pinned => "pinned host memory",
        Kind::Malloc => "cudaMalloc memory",
        Kind::Managed => "managed memory",
        Kind::Pooled => "stream-ordered pool memory",
        Kind::Graph => "a CUDA graph's memory",
        Kind::Vmm => "VMM memory",
        Kind::Nccl => "ncclMemAlloc memory",
        Kind::Gsan => "GSan memory",
        Kind::Foreign => "imported memory or a module's variable",
    }
}

fn window_verdict(entry: &Entry, address: usize) -> Result<&'static str> {
    let attributes = pointer::attributes(address)?
        .filter(|_| matches!(entry.kind, Kind::Vmm | Kind::Nccl | Kind::Gsan));
    let shareable = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | CU_MEM_HANDLE_TYPE_FABRIC;
    Ok(match attributes {
        None => {
            "no: a window needs this process's own VMM memory; use ncclMemAlloc with NCCL_CUMEM_ENABLE on"
        }
        Some(found) if found.handle_types & shareable == 0 => {
            "no: it was created with no shareable handle type"
        }
        Some(found) if !(address - found.mapping.start).is_multiple_of(WINDOW_ALIGNMENT) => {
            "no: its offset in the allocation is not a multiple of 4096"
        }
        Some(found) if found.mapping != entry.range => {
            "yes, if the window stays within this one of its several segments"
        }
        Some(_) => "yes",
    })
}
