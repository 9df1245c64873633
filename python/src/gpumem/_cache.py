"""The library's counters and caches."""

import ctypes
from typing import NamedTuple

from ._native import call


class Stats(NamedTuple):
    """`gpumem_stats_t`, for the whole process."""

    live_blocks: int
    live_bytes: int
    rounding_waste_bytes: int
    cached_blocks: int
    cached_bytes: int
    pending_bytes: int
    hits: int
    misses: int
    fabric_fallbacks: int
    registry_entries: int
    driver_queries: int
    exported_buffers: int
    mappings_in_use: int
    mappings_idle: int
    map_hits: int
    map_misses: int
    malloc_live_blocks: int
    malloc_live_bytes: int
    malloc_rounding_waste_bytes: int
    malloc_cached_blocks: int
    malloc_cached_bytes: int
    malloc_pending_bytes: int
    malloc_hits: int
    malloc_misses: int
    pool_live_bytes: int
    pool_reserved_bytes: int
    pool_cached_bytes: int
    pool_hits: int
    pool_misses: int
    pinned_live_bytes: int
    pinned_cached_bytes: int
    pinned_hits: int
    pinned_misses: int
    managed_live_bytes: int
    managed_cached_bytes: int
    managed_hits: int
    managed_misses: int


def stats() -> Stats:
    counters = (ctypes.c_uint64 * len(Stats._fields))()
    call("gpumem_get_stats", counters, ctypes.c_size_t(ctypes.sizeof(counters)))
    return Stats(*counters)


def trim() -> None:
    """Gives cached blocks and idle mappings back to the device."""
    call("gpumem_trim")
