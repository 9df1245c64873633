//! The functions of `gpumem.h` that give statistics and release cached memory.

use super::status::{gpumem_status_t, status};
use crate::alloc::pool::pools;
use crate::alloc::{malloc, nccl};
use crate::base::process;
use crate::capi::guard::non_null;
use crate::interpose;
use crate::ipc::{export, import};
use crate::lifecycle::pressure;
use crate::ops::query;
use crate::registry;

/// The counters of the whole process. Later versions add fields at the end only.
#[repr(C)]
pub struct gpumem_stats_t {
    /// `ncclMemAlloc` blocks that have not been freed.
    pub live_blocks: u64,
    /// The sum of the live blocks' rounded sizes.
    pub live_bytes: u64,
    /// The part of `live_bytes` that the program did not ask for.
    pub rounding_waste_bytes: u64,
    /// Freed blocks that the cache keeps.
    pub cached_blocks: u64,
    pub cached_bytes: u64,
    /// The part of `cached_bytes` that still waits for GPU work or for zeroing.
    pub pending_bytes: u64,
    /// `ncclMemAlloc` calls that the cache served, and those that made a new block.
    pub hits: u64,
    pub misses: u64,
    /// Devices that advertised fabric handles and refused them.
    pub fabric_fallbacks: u64,
    /// Buffers and host addresses that the registry knows.
    pub registry_entries: u64,
    /// Pointer queries that had to ask the driver.
    pub driver_queries: u64,
    /// This process's buffers that have an IPC handle.
    pub exported_buffers: u64,
    /// Mappings of peers' buffers that have not been unmapped.
    pub mappings_in_use: u64,
    /// Mappings that have been unmapped, and are kept for the next map.
    pub mappings_idle: u64,
    /// Maps that found a mapping, and those that made a new one.
    pub map_hits: u64,
    pub map_misses: u64,
    /// These fields count for the `cudaMalloc` cache what the first eight count for `ncclMemAlloc`.
    pub malloc_live_blocks: u64,
    pub malloc_live_bytes: u64,
    pub malloc_rounding_waste_bytes: u64,
    pub malloc_cached_blocks: u64,
    pub malloc_cached_bytes: u64,
    pub malloc_pending_bytes: u64,
    pub malloc_hits: u64,
    pub malloc_misses: u64,
    /// Stream-ordered memory that gpumem serves: what the program has asked for and not freed.
    pub pool_live_bytes: u64,
    /// The blocks that the pools reserve, and the spare ones that the cache keeps beyond those.
    pub pool_reserved_bytes: u64,
    pub pool_cached_bytes: u64,
    /// Stream-ordered allocations that reused a block, and those that made a new one.
    pub pool_hits: u64,
    pub pool_misses: u64,
    /// These fields count the same for the cache of pinned host memory.
    pub pinned_live_bytes: u64,
    pub pinned_cached_bytes: u64,
    pub pinned_hits: u64,
    pub pinned_misses: u64,
    /// These fields count the same for the cache of managed memory.
    pub managed_live_bytes: u64,
    pub managed_cached_bytes: u64,
    pub managed_hits: u64,
    pub managed_misses: u64,
}

fn collect() -> gpumem_stats_t {
    let (nccl, malloc) = (nccl::usage(), malloc::device::usage());
    let (pinned, managed) = (malloc::pinned::usage(), malloc::managed::usage());
    let (pool, mappings) = (pools::usage(), import::counts());
    gpumem_stats_t {
        live_blocks: nccl.live_blocks,
        live_bytes: nccl.live_bytes,
        rounding_waste_bytes: nccl.rounding_waste_bytes,
        cached_blocks: nccl.cached_blocks,
        cached_bytes: nccl.cached_bytes,
        pending_bytes: nccl.pending_bytes,
        hits: nccl.hits,
        misses: nccl.misses,
        fabric_fallbacks: nccl::fabric_fallbacks() as u64,
        registry_entries: registry::len() as u64,
        driver_queries: query::driver_queries(),
        exported_buffers: export::live_count() as u64,
        mappings_in_use: mappings.in_use as u64,
        mappings_idle: mappings.idle as u64,
        map_hits: mappings.hits,
        map_misses: mappings.misses,
        malloc_live_blocks: malloc.live_blocks,
        malloc_live_bytes: malloc.live_bytes,
        malloc_rounding_waste_bytes: malloc.rounding_waste_bytes,
        malloc_cached_blocks: malloc.cached_blocks,
        malloc_cached_bytes: malloc.cached_bytes,
        malloc_pending_bytes: malloc.pending_bytes,
        malloc_hits: malloc.hits,
        malloc_misses: malloc.misses,
        pool_live_bytes: pool.live_bytes,
        pool_reserved_bytes: pool.reserved_bytes,
        pool_cached_bytes: pool.cached_bytes,
        pool_hits: pool.hits,
        pool_misses: pool.misses,
        pinned_live_bytes: pinned.live_bytes,
        pinned_cached_bytes: pinned.cached_bytes,
        pinned_hits: pinned.hits,
        pinned_misses: pinned.misses,
        managed_live_bytes: managed.live_bytes,
        managed_cached_bytes: managed.cached_bytes,
        managed_hits: managed.hits,
        managed_misses: managed.misses,
    }
}

/// Fills the first `size` bytes of `stats`: pass `sizeof *stats`. Fields that this version lacks
/// read as 0. The function makes no CUDA call.
///
/// # Safety
/// `stats` has room for `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_get_stats(
    stats: *mut gpumem_stats_t,
    size: usize,
) -> gpumem_status_t {
    status("gpumem_get_stats", || {
        non_null(stats, "stats")?;
        let stats = stats.cast::<u8>();
        process::refuse_in_forked_child()?;
        let current = collect();
        // SAFETY: the caller's promise, and no more is read than the struct has.
        unsafe {
            stats.write_bytes(0, size);
            stats.copy_from((&raw const current).cast(), size.min(size_of_val(&current)));
        }
        Ok(())
    })
}

/// Gives back all cached blocks and idle mappings. It may wait for GPU work that came before their
/// frees. Pinned and managed blocks go only if the process has no GPU work.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_trim() -> gpumem_status_t {
    status("gpumem_trim", || {
        process::refuse_in_forked_child()?;
        if interpose::is_attached() {
            pressure::release_caches();
            import::trim();
        }
        Ok(())
    })
}
