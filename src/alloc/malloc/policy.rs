//! What the `cudaMalloc` cache decides once, at the program's first allocation.

use std::ffi::CStr;
use std::sync::OnceLock;

use super::bins::Bins;
use crate::base::config::{self, Keep, settings};
use crate::patch::{self, Watch};

/// Unseen, these could have ended a cached block.
const ENDS_BLOCKS: [&CStr; 6] = [
    c"cuMemFree_v2",
    c"cuCtxDestroy_v2",
    c"cuDevicePrimaryCtxReset",
    c"cuDevicePrimaryCtxReset_v2",
    c"cuDevicePrimaryCtxRelease",
    c"cuDevicePrimaryCtxRelease_v2",
];
/// Unseen, these could have shared a live block, or let other memory take its address.
const SHARES_BLOCKS: [&CStr; 4] = [
    c"cuIpcGetMemHandle",
    c"cuCtxEnablePeerAccess",
    c"cuMemFreeAsync",
    c"cuMemFreeAsync_ptsz",
];

pub struct Policy {
    pub enabled: bool,
    pub bins: Bins,
    pub cap: Option<usize>,
    pub keep: Keep,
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
    let is_late = patch::has_missed_calls();
    if settings().malloc_cache && is_late {
        log::warn!("the cudaMalloc cache is off: CUDA was in use before gpumem could follow it");
    }
    let bins = Bins::from_environment();
    Policy {
        enabled: settings().malloc_cache && !is_late,
        bins,
        // CUB, whose settings these are, keeps every block.
        keep: if bins == Bins::Fine {
            settings().cache_keep
        } else {
            Keep::Always
        },
        cap: config::count("CCCL_ALLOC_MAX_CACHED_MB")
            .map(|mebibytes| mebibytes.saturating_mul(1 << 20)),
        waits: settings().malloc_wait,
        debug: config::switch("CCCL_ALLOC_DEBUG").unwrap_or(false),
        before_reuse: Watch::new(&ENDS_BLOCKS),
        before_keeping: Watch::new(&SHARES_BLOCKS),
    }
}
