//! What the caches hold, and giving it back.

use super::query;
use crate::alloc::pool::pools;
use crate::alloc::{Usage, malloc, nccl};
use crate::ipc::{export, import};
use crate::lifecycle::pressure;
use crate::registry;

pub struct Statistics {
    pub nccl: Usage,
    pub malloc: Usage,
    pub pinned: Usage,
    pub managed: Usage,
    pub pool: pools::Usage,
    pub mappings: import::Counts,
    pub fabric_fallbacks: usize,
    pub registry_entries: usize,
    pub driver_queries: u64,
    pub exported_buffers: usize,
}

pub fn collect() -> Statistics {
    Statistics {
        nccl: nccl::usage(),
        malloc: malloc::device::usage(),
        pinned: malloc::pinned::usage(),
        managed: malloc::managed::usage(),
        pool: pools::usage(),
        mappings: import::counts(),
        fabric_fallbacks: nccl::fabric_fallbacks(),
        registry_entries: registry::len(),
        driver_queries: query::driver_queries(),
        exported_buffers: export::live_count(),
    }
}

/// Gives back the cached memory and the idle mappings. What the GPU's work still holds may stay.
pub fn trim() {
    pressure::release_caches();
    import::trim();
}
