//! Gives a cache's blocks back to the driver, or replaces them.

use std::time::Duration;

use super::table::Table;
use super::{Block, Cache};
use crate::base::clock::coarse_time;
use crate::base::config::{Keep, settings};
use crate::base::error::Result;
use crate::base::sync::soon;
use crate::base::worker::Next;
use crate::driver::{Context, Device};
use crate::lifecycle::budget;
use crate::lifecycle::free::{self, How};
use crate::order::contexts::{self, KeepAlive};
use crate::order::launches;
use crate::registry::events::Operation;
use crate::registry::{self, State};

/// Whether a release may wait for the program's GPU work.
#[derive(PartialEq, Eq)]
enum Waiting {
    Allowed,
    Forbidden,
}

impl Cache {
    /// Releases each block that `next` takes off the lists. No release waits for the program's GPU work, so
    /// blocks may remain, and the caller must not rely on their having gone.
    pub fn release_each(&self, next: impl FnMut(&mut Table) -> Option<usize>) {
        self.release_each_after(next, |_| (), Waiting::Forbidden);
    }

    /// Waits for another thread's release, during which both the table and the driver count a block as theirs.
    /// GPU work can hold that release up, and may itself be waiting for this thread, so the wait is brief.
    pub fn wait_for_releases(&self) {
        soon(|| self.releasing.try_lock());
    }

    /// Releases the clean blocks of up to `largest` bytes, inside a program's call that may wait for the GPU.
    pub fn release_waiting(&self, device: Device, largest: usize) {
        if self.table().totals(device).footprint.held > 0 {
            let next = |table: &mut Table| table.pop_clean_where(device, |it| it.size <= largest);
            self.release_each_after(next, |_| (), Waiting::Allowed);
        }
    }

    fn release_each_after(
        &self,
        mut next: impl FnMut(&mut Table) -> Option<usize>,
        mut before: impl FnMut(usize),
        waiting: Waiting,
    ) {
        // The driver refuses every release inside a stream's host function.
        let alive = Context::current()
            .ok()
            .and_then(|_| contexts::keep_alive_soon());
        let Some(alive) = alive else {
            return;
        };
        let _releasing = self.releasing.lock();
        let mut failed = Vec::new();
        let needs_idle_gpu = self.backend.release_waits() && waiting == Waiting::Forbidden;
        loop {
            // Launches are held back for one block at a time, so the program can run in between.
            let held_back = needs_idle_gpu.then(launches::hold_back).flatten();
            if needs_idle_gpu && !held_back.as_ref().is_some_and(|it| it.is_idle(&alive)) {
                break;
            }
            let Some(slot) = ({ next(&mut self.table()) }) else {
                break;
            };
            before(slot);
            if !self.release(&alive, slot) {
                failed.push(slot);
            }
        }
        for slot in failed {
            // The block's importers have been told to let go, unknown to an MPI, so it cannot be reused.
            self.table().slot(slot).put_back_spent();
            self.backend.worker.request();
        }
    }

    /// Releases the oldest spent block, and caches a new one from `create` in its place. The new one
    /// comes first, so that an allocation that lacks its memory finds the cache busy, and waits.
    pub fn replace_spent(&self, device: Device, create: impl Fn(&Block) -> Result<Block>) {
        let (mut is_first, mut created) = (true, None);
        let oldest = |table: &mut Table| match std::mem::take(&mut is_first) {
            true => table.pop_spent(device),
            false => None,
        };
        let replace = |slot| {
            let spent = self.table().block(slot);
            let has_room = budget::of(device).is_some_and(|it| it.can_spare(spent.size));
            if let Some(Ok(block)) = has_room.then(|| create(&spent)) {
                created = Some(block.size);
                self.add_clean(slot, block);
            }
        };
        self.release_each_after(oldest, replace, Waiting::Forbidden);
        created.inspect(|&size| budget::note_allocation(device, size));
    }

    fn add_clean(&self, like: usize, block: Block) {
        let slot = self.table().add_like(like, block);
        let mut record = self.record(slot, block.range(), block.device);
        record.entry.state = State::Cached;
        // If the registry is full, queries take the block for the program's until it is handed out.
        let _ = registry::insert(&record);
        self.table().slot(slot).put(None, coarse_time());
    }

    /// Gives back a live block that the program never got.
    #[cold]
    pub(super) fn discard(&self, slot: usize) {
        let block = self.table().remove(slot);
        let release = |alive| (self.backend.release)(&alive, &block);
        match contexts::keep_alive_soon().map(release) {
            Some(Ok(())) => (self.backend.clean_up)(&block),
            _ => log::warn!("the block at {:#x} could not be given back", block.base),
        }
        registry::forget(block.range());
    }

    /// Releases the block in `slot`, which is on no list, and says whether the block has gone.
    fn release(&self, alive: &KeepAlive, slot: usize) -> bool {
        let block = self.table().block(slot);
        let record = self.record(slot, block.range(), block.device);
        let mut record = record.in_context(block.context);
        if (self.backend.exists)(&block) {
            let release = || (self.backend.release)(alive, &block);
            // The record keeps its owner, so that a second free is refused until the block has gone.
            let claim = registry::claim_range(record.clone());
            if let Err(error) = free::run([claim], How::Evict(self.backend.source), release) {
                log::info!("a cached block stays for now: {error}");
                record.entry.state = State::Cached;
                let _ = registry::insert(&record);
                return false;
            }
        }
        self.log
            .get()
            .inspect(|log| log(&block, Operation::Release));
        self.forget(slot as u32);
        (self.budget(block.device)).inspect(|budget| budget.note_release());
        true
    }

    /// Releases clean blocks until at most `bytes` are held.
    pub fn shrink_to(&self, device: Device, bytes: usize) {
        self.release_largest(device, |table| table.totals(device).footprint.held > bytes);
    }

    /// Releases clean blocks while the table `is_over`. The largest go first, since each block that
    /// goes costs a call now and a miss later, whatever its size.
    pub(super) fn release_largest(&self, device: Device, is_over: impl Fn(&mut Table) -> bool) {
        // Blocks that another thread is releasing still count, so this waits for them too.
        if is_over(&mut self.table()) {
            self.release_each(|table| match is_over(table) {
                true => table.pop_largest_clean(device),
                false => None,
            });
        }
    }

    /// Releases the spent blocks, and the clean ones that there is no room for.
    pub fn settle(&self, device: Device, keep: Keep) {
        self.release_each(|table| table.pop_spent(device));
        let (owner, totals) = (self.backend.owner.id(), self.table().totals(device));
        if let Some(budget) = self.budget(device).filter(|_| totals.footprint.held > 0) {
            budget.make_room(owner, 0, None);
            let room = match keep {
                Keep::Always => usize::MAX,
                _ => totals.room_after(0),
            };
            self.shrink_to(device, room.min(budget.allowance(owner, None)));
        }
    }

    /// Releases what has been idle for long enough, and says when to look again.
    pub fn release_idle(&self) -> Next {
        // Such a release needs an idle GPU. If that cannot be ensured, the program's next free does it.
        if self.backend.release_waits() && !launches::can_hold_back() {
            return Next::WhenRequested;
        }
        let idle = settings().cache_idle;
        let time_left = |table: &Table, device| {
            Some(idle.saturating_sub(coarse_time().since(table.oldest_clean(device)?.0)))
        };
        let devices = self.table().devices();
        for device in devices {
            if time_left(&self.table(), device) == Some(Duration::ZERO) {
                let freed_by = coarse_time().back_by(idle);
                self.release_each(|table| table.pop_clean_since(device, freed_by));
            }
        }
        let mut table = self.table();
        let next_on = |device| match table.totals(device).pending_bytes {
            0 => Next::after(time_left(&table, device)),
            _ => Next::Poll,
        };
        let next = table
            .devices()
            .map(next_on)
            .min()
            .unwrap_or(Next::WhenRequested);
        table.is_scheduled = next != Next::WhenRequested;
        next
    }
}
