//! The allocation and the wait that device, pinned and managed memory have in common.

use rustix::mm::{MprotectFlags, mprotect};

use super::bins::Bins;
use super::policy::policy;
use crate::alloc::cache::{Block, BlockRequest, Cache, Fit, KeepTerms, Taken};
use crate::base::config::settings;
use crate::driver::{Context, Device, LARGEST_SMALL, StreamRef, pointer};
use crate::lifecycle::owner::{Freed, KeepOutcome};
use crate::lifecycle::upkeep;
use crate::order::{captures, contexts, fence, launches};
use crate::patch::{self, Trust};
use crate::registry::events::Timer;

/// Describes an allocation in the current context, or gives `None` if only the driver can answer it.
#[inline(always)]
pub fn request(size: usize, fit: Fit) -> Option<BlockRequest> {
    let timer = Timer::start_allocation();
    if captures::any_open() || !policy().before_reuse.verify(Trust::REUSE) {
        return None;
    }
    let current = Context::current().ok()??;
    // This is the cheapest call that fails after a kernel's fault, as an allocation must.
    StreamRef(0).is_capturing().ok()?;
    let (context, device) = contexts::owner_for(current).ok()?;
    Some(BlockRequest::new(size, fit, device, Some(context), timer))
}

/// Serves pinned or managed memory from `cache`, or else with a new block. `create` is given the size to
/// allocate and the device, and gives the base and the value for [`Block::handle`].
#[inline(always)]
pub fn serve(
    cache: &Cache,
    size: usize,
    flags: u32,
    create: impl FnOnce(usize, Device) -> Option<(usize, u64)>,
) -> Option<Taken> {
    let mut request = request(size, Bins::Fine.fit(size)?)?;
    request.key.flags = flags;
    if let Some(taken) = cache.take_closest(&request) {
        return cache.hand_out(&request, taken).ok();
    }
    let size = cache.note_miss(&request, settings().cache_keep)?;
    let (base, handle) = create(size, request.key.device)?;
    cache.adopt(request, base, size, handle)
}

/// Whether the block is still there, which a reset that went unseen could have changed.
pub fn exists(block: &Block) -> bool {
    match pointer::buffer_id(block.base) {
        Ok(id) if block.driver_id != 0 => id == Some(block.driver_id),
        _ => patch::verify(Trust::MEMORY),
    }
}

/// Waits for the work of `context` and its green contexts, as a free of its memory does.
#[inline(always)]
pub fn wait_for(context: Context) -> bool {
    let wait = || Context::synchronize_current().is_ok();
    match Context::current() {
        Ok(Some(current)) if current == context => wait(),
        _ => context.enter().is_ok_and(|_entered| wait()),
    }
}

/// Offers a freed pinned or managed block to `cache`, after waiting for the GPU as stock's free does.
#[inline(always)]
pub fn keep_after_waiting(cache: &Cache, freed: Freed) -> KeepOutcome {
    let terms = KeepTerms::clean(settings().cache_keep);
    let buffer = &freed.claim.buffer;
    let (device, owner) = (
        buffer.entry.location.device,
        buffer.context.unwrap_or_default(),
    );
    if !launches::can_hold_back() {
        cache.release_waiting(device, usize::MAX);
        return KeepOutcome::Declined;
    }
    let may_keep = !captures::any_open()
        && patch::trusts(Trust::REUSE)
        && upkeep::WORKER.is_running()
        && cache.would_keep(&freed, &terms)
        && are_other_devices_idle(device)
        && captures::while_none(|| wait_for(owner)) == Some(true);
    match may_keep {
        true => cache.keep(freed, terms),
        false => KeepOutcome::Declined,
    }
}

/// Whether the other devices, which can all reach such memory, are idle. If not, the driver must free it.
#[inline(always)]
fn are_other_devices_idle(device: Device) -> bool {
    #[cold]
    fn ask(device: Device) -> Option<bool> {
        let (alive, now) = (contexts::keep_alive()?, fence::now());
        Some(now < fence::advance(&alive, |known| known.device != device, now).ok()?)
    }
    contexts::first(|known| known.device != device).is_none() || ask(device) == Some(true)
}

/// Undoes the program's `mprotect` of a freed block that has pages of its own, as stock's unmap would. Gives
/// false on failure. The CPU must be able to reach the block.
pub fn reset_protection(block: &Block) -> bool {
    let access = MprotectFlags::READ | MprotectFlags::WRITE;
    // SAFETY: the program has freed the block, and the call does not change its contents.
    block.size <= LARGEST_SMALL || unsafe { mprotect(block.base as _, block.size, access) }.is_ok()
}
