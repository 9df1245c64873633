//! `cudaMallocManaged`. A block that was given advice or attached to a stream is never reused.

use std::ffi::CStr;
use std::ops::{Range, RangeInclusive};
use std::sync::OnceLock;

use super::blocks;
use crate::alloc::cache::{Backend, Block, Cache, Usage};
use crate::base::error::Result;
use crate::driver::stream::RelaxedCapture;
use crate::driver::{LARGEST_SMALL, api, sys};
use crate::lifecycle::owner::{Freed, KeepOutcome, Owner, Registration};
use crate::lifecycle::upkeep;
use crate::order::contexts::KeepAlive;
use crate::patch::{Trust, Watch};
use crate::registry::{self, Kind};

/// The CPU fetches a used block of these sizes from the GPU more slowly than it fills a new one. So
/// such a block is kept only if its thread has had no page fault, and so cannot have fetched it.
const SLOW_TO_FETCH: RangeInclusive<usize> = (256 << 10) + 1..=LARGEST_SMALL;
/// A missed call of one of these could have changed a live block for its next owner.
const CHANGES_BLOCKS: [&CStr; 4] = [
    c"cuMemAdvise",
    c"cuMemAdvise_v2",
    c"cuStreamAttachMemAsync",
    c"cuStreamAttachMemAsync_ptsz",
];

static OWNER: Registration = Registration::new(&CACHE, Some(&ManagedBlocks));
static CACHE: Cache = Cache::new(Backend {
    kind: Kind::Managed,
    source: Kind::Managed.trace_source(),
    owner: &OWNER,
    worker: &upkeep::WORKER,
    exists: blocks::exists,
    release,
    clean_up: |_| (),
});

pub fn usage() -> Usage {
    CACHE.table().usage()
}

/// Serves `cuMemAllocManaged`; `None` leaves the request to the driver. `create` calls the driver.
#[inline]
pub fn allocate(
    size: usize,
    flags: u32,
    create: impl FnOnce(usize) -> Option<usize>,
) -> Option<usize> {
    let taken = blocks::serve(&CACHE, size, flags, |size, _| Some((create(size)?, 0)))?;
    if SLOW_TO_FETCH.contains(&size) {
        let faults = page_faults();
        CACHE.table().slot(taken.slot).set_handle(faults);
    }
    Some(taken.base)
}

/// Whether `range` is all that the program asked for of one of the cache's blocks.
pub fn is_block(range: &Range<usize>) -> bool {
    let buffer = registry::buffer_at(range.start);
    buffer.is_some_and(|it| it.entry.range == *range && OWNER.slot_of(it.ownership).is_some())
}

fn page_faults() -> u64 {
    // SAFETY: all-zero is a valid `rusage`, and the call writes nothing else.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage
    };
    (usage.ru_minflt + usage.ru_majflt) as u64
}

fn release(_: &KeepAlive, block: &Block) -> Result<()> {
    let _relaxed = RelaxedCapture::enter()?;
    api::cuMemFree_v2(block.base)
}

/// Where the CPU and the GPU must take turns at managed memory, the driver protects the pages for itself.
fn reset_protection(block: &Block) -> bool {
    static IS_CONCURRENT: OnceLock<bool> = OnceLock::new();
    let name = sys::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
    let is_concurrent = IS_CONCURRENT.get_or_init(|| block.device.attribute(name) == Ok(1));
    !is_concurrent || blocks::reset_protection(block)
}

struct ManagedBlocks;

impl Owner for ManagedBlocks {
    fn keep(&self, freed: Freed) -> KeepOutcome {
        static WATCH: OnceLock<Watch> = OnceLock::new();
        let block = CACHE.table().block(freed.slot as usize);
        let has_faulted = || page_faults() != block.handle;
        let watch = WATCH.get_or_init(|| Watch::new(&CHANGES_BLOCKS));
        if !watch.verify(Trust::REUSE) || !reset_protection(&block) {
            return KeepOutcome::Declined;
        }
        let buffer = &freed.claim.buffer;
        if SLOW_TO_FETCH.contains(&buffer.range().len()) && has_faulted() {
            // A cached block would keep the page that the two share, so the next block would be a used one too.
            CACHE.release_waiting(buffer.entry.location.device, LARGEST_SMALL);
            return KeepOutcome::Declined;
        }
        blocks::keep_after_waiting(&CACHE, freed)
    }

    fn forget(&self, slot: u32) {
        CACHE.forget(slot);
    }
}
