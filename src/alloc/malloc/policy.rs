//! What the `cudaMalloc` cache decides once, at the program's first allocation.

use std::ffi::CStr;
use std::sync::OnceLock;

use super::bins::Bins;
use crate::config::{self, settings};
use crate::intercept::contexts;
use crate::intercept::patch::Watch;

/// Unseen, these could have ended a cached chunk.
const ENDS_CHUNKS: [&CStr; 6] = [
    c"cuMemFree_v2",
    c"cuCtxDestroy_v2",
    c"cuDevicePrimaryCtxReset",
    c"cuDevicePrimaryCtxReset_v2",
    c"cuDevicePrimaryCtxRelease",
    c"cuDevicePrimaryCtxRelease_v2",
];
/// Unseen, these could have shared a live chunk, or let other memory take its address.
const SHARES_CHUNKS: [&CStr; 4] = [
    c"cuIpcGetMemHandle",
    c"cuCtxEnablePeerAccess",
    c"cuMemFreeAsync",
    c"cuMemFreeAsync_ptsz",
];

pub struct Policy {
    pub enabled: bool,
    pub bins: Bins,
    pub cap: Option<usize>,
    pub waits: bool,
    pub debug: bool,
    pub before_reuse: Watch,
    pub before_keeping: Watch,
}

#[inline]
pub fn policy() -> &'static Policy {
    static POLICY: OnceLock<Policy> = OnceLock::new();
    POLICY.get_or_init(decide)
}

fn decide() -> Policy {
    // Which contexts can reach an allocation is known only if every call was seen.
    let is_late = contexts::started_late();
    if settings().malloc_cache && is_late {
        log::warn!("the cudaMalloc cache is off: CUDA was in use before gpumem could follow it");
    }
    Policy {
        enabled: settings().malloc_cache && !is_late,
        bins: Bins::from_environment(),
        cap: config::count("CCCL_ALLOC_MAX_CACHED_MB")
            .map(|mebibytes| mebibytes.saturating_mul(1 << 20)),
        waits: settings().malloc_wait,
        debug: config::switch("CCCL_ALLOC_DEBUG").unwrap_or(false),
        before_reuse: Watch::new(&ENDS_CHUNKS),
        before_keeping: Watch::new(&SHARES_CHUNKS),
    }
}
