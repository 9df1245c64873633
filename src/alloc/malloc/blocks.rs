//! The allocation and the wait that device, pinned and managed memory have in common.

use rustix::mm::{MprotectFlags, mprotect};

use super::bins::Fit;
use super::policy::policy;
use crate::alloc::cache::{BinKey, Block, Cache, KeepTerms, Taken};
use crate::base::config::Keep;
use crate::driver::{Context, Device, LARGEST_SMALL, StreamRef, pointer};
use crate::lifecycle::owner::{Freed, KeepOutcome};
use crate::lifecycle::upkeep;
use crate::order::{captures, contexts, fence, launches};
use crate::patch::{self, Trust};
use crate::registry::events::{Operation, Timer};

/// One allocation, in the context that will own its memory.
#[derive(Clone, Copy)]
pub struct BlockRequest {
    pub key: BinKey,
    pub fit: Fit,
    pub size: usize,
    pub timer: Timer,
}

/// The base of memory that the driver has just made, and the back end's value for [`Block::handle`].
pub type Created = (usize, u64);

impl BlockRequest {
    /// Describes an allocation in the current context, or gives `None` if only the driver can answer it.
    #[inline(always)]
    pub fn new(size: usize, fit: Fit, flags: u32) -> Option<BlockRequest> {
        let timer = Timer::start_allocation();
        if captures::any_open() || !policy().before_reuse.verify(Trust::REUSE) {
            return None;
        }
        let current = Context::current().ok()??;
        // This is the cheapest call that fails after a kernel's fault, as an allocation must.
        StreamRef(0).is_capturing().ok()?;
        let (context, device) = contexts::owner_for(current).ok()?;
        let key = BinKey {
            device,
            flags,
            context: Some(context),
            size_class: fit.class,
        };
        Some(BlockRequest {
            key,
            fit,
            size,
            timer,
        })
    }

    /// Takes a block of the request's own bin.
    #[inline(always)]
    pub fn take(&self, cache: &Cache) -> Option<Taken> {
        let mut table = cache.table();
        (cache.take(&mut table, self.key, self.fit.least, self.size)).map(Taken::from)
    }

    pub fn take_closest(&self, cache: &Cache) -> Option<Taken> {
        cache.take_closest(self.key, self.fit.least, self.size)
    }

    /// Records `taken` as the program's buffer. If the registry is full, releases it and gives `None`.
    #[inline(always)]
    pub fn hand_out(&self, cache: &Cache, taken: Taken, operation: Operation) -> Option<Taken> {
        match cache.hand_out(self.key, taken, self.size, operation, self.timer) {
            Ok(()) => Some(taken),
            Err(block) => {
                cache.discard(&block);
                None
            }
        }
    }

    /// Serves the request from the cache, or else with a new block from `create`.
    #[inline(always)]
    pub fn serve(
        &self,
        cache: &Cache,
        keep: Keep,
        create: impl FnOnce(usize) -> Option<Created>,
    ) -> Option<Taken> {
        match self.take(cache).or_else(|| self.take_closest(cache)) {
            Some(taken) => self.hand_out(cache, taken, Operation::AllocateHit),
            None => self.create(cache, keep, create),
        }
    }

    /// Serves the request with a new block from `create`, which is given the size to allocate.
    #[cold]
    pub fn create(
        mut self,
        cache: &Cache,
        keep: Keep,
        create: impl FnOnce(usize) -> Option<Created>,
    ) -> Option<Taken> {
        let BinKey {
            device, context, ..
        } = self.key;
        cache.prepare(device).ok()?;
        contexts::own_stream(&contexts::keep_alive_soon()?, context?).ok()?;
        let size = match cache.note_miss(device, self.fit.roomy, keep) {
            true => self.fit.roomy,
            false => self.fit.least,
        };
        let (base, handle) = create(size)?;
        // The driver says which context owns the block, since a free must wait for that very context.
        let found = pointer::attributes(base).ok().flatten();
        self.key.context = found.as_ref().and_then(|it| it.context).or(context);
        let block = Block {
            base,
            size,
            requested: self.size,
            device,
            context: self.key.context,
            driver_id: found.map_or(0, |it| it.buffer_id),
            handle,
        };
        let taken = cache.add(self.key, block);
        cache.budget(device).inspect(|it| it.note_allocation(size));
        self.hand_out(cache, taken, Operation::AllocateMiss)
    }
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
pub fn keep_after_waiting(cache: &Cache, freed: Freed, keep: Keep) -> KeepOutcome {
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
        && cache.would_keep(&freed, None, keep)
        && are_other_devices_idle(device)
        && captures::while_none(|| wait_for(owner)) == Some(true);
    match may_keep {
        true => cache.keep(freed, KeepTerms::clean(keep)),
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
