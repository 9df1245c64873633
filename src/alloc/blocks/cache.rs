//! One device's cache of blocks. A freed block waits for the fence, is zeroed, and is then clean.
//!
//! The shelf's lock is never held across a driver call, so a warm call never waits for the
//! background thread. The zeroer's lock is held across them, and also while blocks are released.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use super::block::{Block, Recipe};
use super::zeroer::Zeroer;
use crate::alloc::shelf::{self, Item, Shelf, Totals};
use crate::alloc::wait_until;
use crate::chore::Next;
use crate::config::settings;
use crate::devices;
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Context, Device};
use crate::error::{Error, Result};
use crate::events::Operation;
use crate::intercept::contexts::{self, Pin};
use crate::intercept::fence::{self, Stamp};
use crate::intercept::{self, captures};
use crate::sync::{Apart, Mutex, ShortMutex, Trail, prefetch};

/// The first block of a batch is clean only when the last is.
const BATCH_BLOCKS: usize = 16;
const BATCH_BYTES: usize = 256 << 20;

pub struct Cache {
    device: Device,
    pub recipe: Recipe,
    shelf: Apart<ShortMutex<Shelf<Block>>>,
    trail: Trail<2>,
    zeroer: Apart<Mutex<Option<Zeroer>>>,
    is_prepared: AtomicBool,
}

fn release(blocks: Vec<Block>) {
    blocks
        .into_iter()
        .for_each(|block| block.release(Operation::Release));
}

impl Cache {
    pub fn new(device: Device) -> Result<Cache> {
        let cap = shelf::cap_for(devices::get(device)?.total_memory);
        Ok(Cache {
            device,
            recipe: Recipe::for_device(device)?,
            shelf: Apart(ShortMutex::new(Shelf::new(cap))),
            trail: Trail::default(),
            zeroer: Apart(Mutex::new(None)),
            is_prepared: AtomicBool::new(false),
        })
    }

    pub fn totals(&self) -> Totals {
        self.shelf.lock().totals
    }

    /// Creates the stream before the first free: creating one while kernels run can hang NCCL.
    pub fn prepare(&self) {
        let has_history = captures::is_history_unasked();
        if (has_history || !self.is_prepared.load(Relaxed))
            && let Some(pin) = contexts::pin()
            && let Ok(zeroer) = self.zeroer_in(&mut self.zeroer.lock(), &pin)
        {
            self.is_prepared.store(true, Relaxed);
            if has_history && let Ok(_entered) = zeroer.context.enter() {
                // On a failure the history stays unknown, and the next miss asks again.
                let _ = captures::count_hidden(&zeroer.stream);
            }
        }
    }

    fn zeroer_in<'a>(&self, place: &'a mut Option<Zeroer>, _: &Pin) -> Result<&'a mut Zeroer> {
        if let Some(zeroer) = place {
            return Ok(zeroer);
        }
        let known = contexts::first(|known| known.device == self.device && known.is_primary)
            .or_else(|| contexts::first(|known| known.device == self.device))
            .ok_or_else(|| Error::Unsupported(format!("{} has no context", self.device)))?;
        Ok(place.insert(Zeroer::new(known.context)?))
    }

    /// After a pause, the background thread was the last to write most of what a warm call uses.
    #[inline]
    fn prefetch(&self) {
        prefetch(&self.shelf);
        self.trail.prefetch();
        fence::prefetch();
    }

    #[inline]
    pub fn take(&self, size: usize) -> Option<Block> {
        self.prefetch();
        let mut shelf = self.shelf.lock();
        self.trail.remember(shelf.trail(size));
        if let Some(block) = shelf.take(size) {
            return Some(block);
        }
        if shelf.totals.pending_bytes < size {
            return None;
        }
        drop(shelf);
        self.take_after_step(size)
    }

    /// One step that waits for nothing is far cheaper than a new block, and may yield one.
    #[inline(never)]
    fn take_after_step(&self, size: usize) -> Option<Block> {
        self.step(&mut *self.zeroer.try_lock()?);
        self.shelf.lock().take(size)
    }

    /// Keeps a freed block and calls `kept` before anybody can take it, or hands it back.
    #[inline]
    pub fn keep(&self, block: Block, kept: impl FnOnce()) -> Result<(), Block> {
        let mut shelf = self.shelf.lock();
        if !shelf.can_hold(block.size()) {
            return Err(block);
        }
        kept();
        let displaced = shelf.put(block, Some(fence::now()));
        drop(shelf);
        if !displaced.is_empty() {
            release(displaced);
        }
        Ok(())
    }

    /// The background thread's round.
    pub fn tend(&self) -> Next {
        let mut zeroer = self.zeroer.lock();
        let has_more = self.totals().pending_bytes > 0 && self.step(&mut zeroer);
        let mut shelf = self.shelf.lock();
        let idle = shelf.take_idle(settings().cache_idle);
        let next = shelf.next_round(settings().cache_idle);
        drop(shelf);
        release(idle);
        if has_more { Next::Now } else { next }
    }

    /// Moves blocks on as far as they can go without waiting. True if it may have left some.
    fn step(&self, zeroer: &mut Option<Zeroer>) -> bool {
        let (Some(pin), Ok(_relaxed)) = (contexts::pin(), RelaxedCapture::enter()) else {
            return false;
        };
        self.collect_zeroed(zeroer);
        let Some(wanted) = self.shelf.lock().newest_stamp() else {
            return false;
        };
        let Ok(passed) = self.fence(&pin, wanted) else {
            let unordered = self.shelf.lock().take_waiting(|_, _| true);
            release(unordered);
            return false;
        };
        let mut shelf = self.shelf.lock();
        if !settings().zero {
            while let Some(block) = shelf.check_out(Some(passed)) {
                shelf.check_in(block);
            }
            return false;
        }
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while batch.len() < BATCH_BLOCKS
            && bytes < BATCH_BYTES
            && let Some(block) = shelf.check_out(Some(passed))
        {
            bytes += block.size();
            batch.push(block);
        }
        drop(shelf);
        let is_full = batch.len() == BATCH_BLOCKS || bytes >= BATCH_BYTES;
        if !batch.is_empty()
            && let Err(error) = self
                .zeroer_in(zeroer, &pin)
                .and_then(|zeroer| zeroer.submit(&mut batch))
        {
            log::info!("releasing freed blocks, which cannot be zeroed: {error}");
            self.discard(batch);
        }
        is_full
    }

    fn fence(&self, pin: &Pin, wanted: Stamp) -> Result<Stamp> {
        fence::advance(
            pin,
            |known| self.recipe.accessors.contains(&known.device),
            wanted,
        )
    }

    fn collect_zeroed(&self, zeroer: &mut Option<Zeroer>) {
        while let Some((blocks, is_zero)) = zeroer
            .as_mut()
            .filter(|z| z.is_busy())
            .and_then(Zeroer::finished)
        {
            if is_zero {
                let mut shelf = self.shelf.lock();
                blocks.into_iter().for_each(|block| shelf.check_in(block));
            } else {
                self.discard(blocks);
            }
        }
    }

    /// Releases blocks that were checked out.
    fn discard(&self, blocks: Vec<Block>) {
        let mut shelf = self.shelf.lock();
        blocks.iter().for_each(|block| shelf.write_off(block));
        drop(shelf);
        release(blocks);
    }

    /// Releases every block. It waits for their earlier work until `deadline`; after that, or where
    /// the work cannot be ordered, they go as stock would have let them go at their free.
    pub fn flush(&self, deadline: Instant) {
        let mut zeroer = self.zeroer.lock();
        let _relaxed = RelaxedCapture::enter();
        let wanted = self.shelf.lock().newest_stamp();
        wait_until(deadline, || {
            contexts::pin().is_some_and(|pin| {
                self.collect_zeroed(&mut zeroer);
                let is_awaited = |wanted| {
                    !captures::any_open()
                        && self
                            .fence(&pin, wanted)
                            .is_ok_and(|passed| passed <= wanted)
                };
                !zeroer.as_ref().is_some_and(Zeroer::is_busy) && !wanted.is_some_and(is_awaited)
            })
        });
        let mut shelf = self.shelf.lock();
        let mut blocks = shelf.take_clean(|_, _| true);
        blocks.append(&mut shelf.take_waiting(|_, stamp| Some(stamp) <= wanted));
        drop(shelf);
        release(blocks);
    }

    /// Takes a cached block that somebody else is about to unmap.
    pub fn surrender(&self, base: usize) -> Option<Block> {
        let mut zeroer = self.zeroer.lock();
        let _relaxed = RelaxedCapture::enter();
        if let Some(zeroer) = zeroer.as_ref().filter(|_| intercept::is_active()) {
            let _ = zeroer.stream.synchronize();
        }
        self.collect_zeroed(&mut zeroer);
        let mut shelf = self.shelf.lock();
        let mut blocks = shelf.take_waiting(|block, _| block.range().start == base);
        blocks.append(&mut shelf.take_clean(|_, _| true));
        drop(shelf);
        let found = blocks.iter().position(|block| block.range().start == base);
        let found = found.map(|index| blocks.swap_remove(index));
        release(blocks);
        found
    }

    pub fn context_ended(&self, context: Context) {
        if let Some(zeroer) = self
            .zeroer
            .lock()
            .take_if(|zeroer| zeroer.context == context)
        {
            self.is_prepared.store(false, Relaxed);
            self.discard(zeroer.abandon());
        }
    }
}
