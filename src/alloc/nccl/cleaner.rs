//! Takes one device's freed blocks from pending to clean: past the fence, and then through zeroing.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::zeroer::Zeroer;
use crate::alloc::cache::Cache;
use crate::base::clock::{Time, coarse_time};
use crate::base::config::settings;
use crate::base::error::{Error, Result};
use crate::base::sync::{CachePadded, Mutex, Rank};
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Context, Device};
use crate::order::contexts::{self, KeepAlive};
use crate::order::{captures, fence};

/// The limits of one batch of zeroing, whose first block becomes clean only when its last does.
const BATCH_BLOCKS: usize = 16;
const BATCH_BYTES: usize = 256 << 20;
/// A block whose fence has not passed within this time is released, as stock would have done at its free.
const FENCE_TIMEOUT: Duration = Duration::from_secs(1);
/// A release waits this long for zeroing, which takes microseconds unless a kernel fills the device.
const ZEROING_TIMEOUT: Duration = Duration::from_millis(50);

pub struct Cleaner {
    cache: &'static Cache,
    device: Device,
    accessors: &'static [Device],
    /// This lock is held across driver calls, and while blocks are off the cache's lists.
    zeroer: CachePadded<Mutex<Option<Zeroer>>>,
    is_prepared: AtomicBool,
    /// A context's first memset can wait for its kernels, so only the background thread makes it.
    has_zeroed: AtomicBool,
}

impl Cleaner {
    pub fn new(cache: &'static Cache, device: Device, accessors: &'static [Device]) -> Cleaner {
        Cleaner {
            cache,
            device,
            accessors,
            zeroer: CachePadded::new(Mutex::new(Rank::Zeroer, None)),
            is_prepared: AtomicBool::new(false),
            has_zeroed: AtomicBool::new(false),
        }
    }

    /// Creates the stream before the first free: creating one while kernels run can hang NCCL.
    pub fn prepare(&self) {
        let has_history = captures::is_history_unasked();
        if (has_history || !self.is_prepared.load(Relaxed))
            && let Some(alive) = contexts::keep_alive()
            && let Some(mut place) = self.zeroer.try_lock()
            && let Ok(zeroer) = self.zeroer_in(&mut place, &alive)
        {
            self.is_prepared.store(true, Relaxed);
            if has_history && let Ok(_entered) = zeroer.context.enter() {
                // After a failure the history stays unknown, and the next miss asks again.
                let _ = captures::count_missed(*zeroer.stream);
            }
        }
    }

    fn zeroer_in<'a>(
        &self,
        place: &'a mut Option<Zeroer>,
        _: &KeepAlive,
    ) -> Result<&'a mut Zeroer> {
        if let Some(zeroer) = place {
            return Ok(zeroer);
        }
        let known = contexts::find_primary(self.device)
            .or_else(|| contexts::first(|known| known.device == self.device))
            .ok_or_else(|| Error::Unsupported(format!("{} has no context", self.device)))?;
        Ok(place.insert(Zeroer::new(known.context)?))
    }

    /// Cleans what needs no wait, on an allocating thread. That is far cheaper than a new block.
    pub fn step_for_caller(&self) {
        if self.has_zeroed.load(Relaxed) || !settings().zero {
            self.step();
        }
    }

    /// Cleans what needs no wait, and releases the blocks that have waited too long for the fence. Returns
    /// whether more blocks may be ready than one batch holds.
    pub fn step_in_background(&self) -> bool {
        if self.cache.table().totals(self.device).pending_bytes == 0 {
            return false;
        }
        let has_more = self.step();
        let timeout = FENCE_TIMEOUT.min(settings().cache_idle);
        self.release_waiting_since(coarse_time().back_by(timeout));
        has_more
    }

    fn release_waiting_since(&self, time: Time) {
        if self
            .cache
            .table()
            .waiting_since(self.device, time)
            .is_some()
        {
            self.cache
                .release_each(|table| table.pop_waiting_since(self.device, time));
        }
    }

    fn step(&self) -> bool {
        self.try_step().unwrap_or_else(|error| {
            log::info!("releasing freed blocks, which cannot be made clean: {error}");
            self.release_waiting_since(Time::MAX);
            false
        })
    }

    /// Lists blocks whose zeroing did not happen as waiting again, so that a failed release loses none.
    fn wait_again(&self, slots: impl IntoIterator<Item = usize>) {
        let mut table = self.cache.table();
        for slot in slots {
            table.slot(slot).put_back();
        }
    }

    /// Returns whether the batch was full. After a failure, the blocks that it concerns are waiting again.
    fn try_step(&self) -> Result<bool> {
        let (Some(alive), Some(mut zeroer)) = (contexts::keep_alive(), self.zeroer.try_lock())
        else {
            return Ok(false);
        };
        let _relaxed = RelaxedCapture::enter()?;
        self.collect_zeroed(&mut zeroer)?;
        let Some(wanted) = self.cache.table().newest_epoch(self.device) else {
            return Ok(false);
        };
        let passed = fence::advance(
            &alive,
            |known| self.accessors.contains(&known.device),
            wanted,
        )?;
        let (mut table, mut batch, mut bytes) = (self.cache.table(), Vec::new(), 0);
        while batch.len() < BATCH_BLOCKS
            && bytes < BATCH_BYTES
            && let Some(slot) = table.pop_ready(self.device, passed)
        {
            if settings().zero {
                bytes += table.block(slot).size;
                batch.push((slot, table.block(slot)));
            } else {
                table.slot(slot).push_clean();
            }
        }
        drop(table);
        if !batch.is_empty() {
            let submitted = self
                .zeroer_in(&mut zeroer, &alive)
                .and_then(|zeroer| zeroer.submit(&batch));
            submitted.inspect_err(|_| self.wait_again(batch.iter().map(|&(slot, _)| slot)))?;
            if !self.has_zeroed.load(Relaxed) {
                self.has_zeroed.store(true, Relaxed);
            }
        }
        Ok(batch.len() == BATCH_BLOCKS || bytes >= BATCH_BYTES)
    }

    /// Makes the zeroed blocks clean. Fails if a batch has failed, whose blocks are then waiting again.
    fn collect_zeroed(&self, zeroer: &mut Option<Zeroer>) -> Result<()> {
        while let Some((slots, outcome)) = zeroer.as_mut().and_then(Zeroer::next_finished) {
            outcome.inspect_err(|_| self.wait_again(slots.iter().copied()))?;
            let mut table = self.cache.table();
            for slot in slots {
                table.slot(slot).push_clean();
            }
        }
        Ok(())
    }

    /// Releases every pending block, as stock would have done at its free. Those that are being
    /// zeroed become clean instead, if that ends soon.
    pub fn release_pending(&self) {
        let deadline = Instant::now() + ZEROING_TIMEOUT;
        while self.cache.table().totals(self.device).pending_bytes > 0 {
            self.release_waiting_since(Time::MAX);
            // The zeroer is let go between tries, since a thread that destroys a context needs it.
            let is_idle = contexts::keep_alive().is_some_and(|_alive| {
                let (Some(mut zeroer), Ok(_relaxed)) =
                    (self.zeroer.try_lock(), RelaxedCapture::enter())
                else {
                    return false;
                };
                self.collect_zeroed(&mut zeroer).is_ok()
                    && !zeroer.as_ref().is_some_and(Zeroer::is_busy)
            });
            if is_idle || Instant::now() >= deadline {
                return;
            }
            std::thread::sleep(Duration::from_micros(50));
        }
    }

    /// Drops the zeroing stream if it was in `context`. The blocks that were on it wait for the fence again.
    pub fn context_ended(&self, context: Context) {
        if let Some(zeroer) = self
            .zeroer
            .lock()
            .take_if(|zeroer| zeroer.context == context)
        {
            self.is_prepared.store(false, Relaxed);
            self.has_zeroed.store(false, Relaxed);
            self.wait_again(zeroer.forget());
        }
    }
}
