//! What `gpumem run --cache` decides once, at the program's first allocation.

use std::ffi::CStr;
use std::sync::OnceLock;

use super::bins::Bins;
use crate::base::config::{self, Keep, Kinds, settings};
use crate::base::program;
use crate::patch::{self, Trust, Watch};

/// A missed call of one of these could have ended a cached block.
const ENDS_BLOCKS: [&CStr; 6] = [
    c"cuMemFree_v2",
    c"cuCtxDestroy_v2",
    c"cuDevicePrimaryCtxReset",
    c"cuDevicePrimaryCtxReset_v2",
    c"cuDevicePrimaryCtxRelease",
    c"cuDevicePrimaryCtxRelease_v2",
];
/// A missed call of one of these could have shared a live block, or let other memory take its address.
const SHARES_BLOCKS: [&CStr; 4] = [
    c"cuIpcGetMemHandle",
    c"cuCtxEnablePeerAccess",
    c"cuMemFreeAsync",
    c"cuMemFreeAsync_ptsz",
];

pub struct Policy {
    kinds: Kinds,
    pub bins: Bins,
    pub cap: Option<usize>,
    pub keep: Keep,
    pub waits: bool,
    pub debug: bool,
    pub before_reuse: Watch,
    pub before_keeping: Watch,
}

/// Whether the program's own calls for that kind of memory are served from the cache.
#[inline]
pub fn is_on(kinds: Kinds) -> bool {
    program::is_preloaded() && policy().kinds.contains(kinds)
}

/// Whether every call that ends `cudaMalloc` memory still reaches gpumem.
#[inline]
pub fn sees_blocks_end() -> bool {
    policy().before_reuse.verify(Trust::SHARING) && policy().before_keeping.verify(Trust::SHARING)
}

#[inline]
pub fn policy() -> &'static Policy {
    static POLICY: OnceLock<Policy> = OnceLock::new();
    POLICY.get_or_init(decide)
}

fn decide() -> Policy {
    // Which contexts can reach an allocation is known only if every call was seen.
    let is_late = patch::has_missed_calls();
    let is_on = config::is_caching();
    if is_on && is_late {
        log::warn!("the cudaMalloc cache is off: CUDA was in use before gpumem could follow it");
    }
    let bins = Bins::from_environment();
    Policy {
        kinds: match is_on && !is_late {
            true => settings().cache_kinds,
            false => Kinds::NONE,
        },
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
