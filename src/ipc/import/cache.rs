//! The bookkeeping of the mapping cache: who uses each mapping, and which ones must go.
//! It closes nothing itself: what it ends waits in [`MappingCache::to_close`].

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::close_queue::{CloseQueue, Ended};
use super::exporter::Exporter;
use super::mapping::{CheckedBy, Key, Mapping, Refusal, Use};
use super::memory::ImportedMemory;
use crate::base::sync::{Map, Rank, SpinMutex, new_map};
use crate::driver::Device;
use crate::ipc::protocol::handle::IpcHandle;

pub static CACHE: SpinMutex<MappingCache> =
    SpinMutex::new(Rank::ImportMappings, MappingCache::new());

/// An amount of idle mappings.
#[derive(Debug, Clone, Copy)]
pub struct Amount {
    pub count: usize,
    pub bytes: usize,
}

impl Amount {
    pub const NONE: Amount = Amount { count: 0, bytes: 0 };

    #[inline]
    fn exceeds(self, limit: Amount) -> bool {
        self.count > limit.count || self.bytes > limit.bytes
    }

    #[inline]
    fn add(&mut self, mapping: &Mapping) {
        self.count += 1;
        self.bytes += mapping.memory.range.len();
    }

    #[inline]
    fn subtract(&mut self, mapping: &Mapping) {
        self.count -= 1;
        self.bytes -= mapping.memory.range.len();
    }
}

/// What an unmap has ended a use of.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Unmapped {
    /// Stock CUDA would have waited for the GPU in this call.
    Malloc,
    Other,
}

struct Subscription {
    exporter: Arc<Exporter>,
    /// We have read the table's log of releases up to here.
    cursor: u64,
    devices: Vec<Device>,
}

pub struct MappingCache {
    all: slab::Slab<Mapping>,
    by_key: Map<Key, usize>,
    /// The oldest is first. The handles of a growing VMM run have one base, and CUDA gives a small
    /// buffer the address of a freed one that is still open.
    by_base: Map<usize, Vec<usize>>,
    /// These unmaps may still come, and must succeed, though their mappings have ended.
    late_unmaps: Map<usize, u64>,
    /// The candidates for eviction come oldest first, and one that was used again gets a second chance.
    eviction_queue: VecDeque<Key>,
    /// The mapping that was acquired last is nearly always the one to be unmapped next.
    latest: usize,
    subscriptions: Map<u64, Subscription>,
    pub to_close: CloseQueue,
    pub idle: Amount,
    pub idle_limit: Amount,
    pub hits: u64,
    pub misses: u64,
}

impl MappingCache {
    pub const fn new() -> MappingCache {
        MappingCache {
            all: slab::Slab::new(),
            by_key: new_map(),
            by_base: new_map(),
            late_unmaps: new_map(),
            eviction_queue: VecDeque::new(),
            latest: 0,
            subscriptions: new_map(),
            to_close: CloseQueue::new(),
            idle: Amount::NONE,
            idle_limit: Amount::NONE,
            hits: 0,
            misses: 0,
        }
    }

    pub fn in_use(&self) -> usize {
        self.all.len() - self.idle.count
    }

    pub fn exporter(&self, id: u64) -> Option<Arc<Exporter>> {
        Some(self.subscriptions.get(&id)?.exporter.clone())
    }

    pub fn add_exporter(&mut self, exporter: Arc<Exporter>) {
        let subscription = Subscription {
            cursor: exporter.table.release_count(),
            exporter,
            devices: Vec::new(),
        };
        self.subscriptions
            .insert(subscription.exporter.id, subscription);
    }

    /// Says whether some exporter lives but can no longer send us notices.
    pub fn has_lost_subscription(&self) -> bool {
        let mut all = self.subscriptions.values();
        all.any(|subscription| !subscription.exporter.is_subscribed())
    }

    #[inline(always)]
    pub fn acquire(
        &mut self,
        handle: &IpcHandle,
        device: Device,
        how: Use,
        checked_by: CheckedBy,
    ) -> Result<Range<usize>, Refusal> {
        let is_named = |mapping: &Mapping| {
            mapping.key.device == device && mapping.handle.names_same_memory(handle)
        };
        let latest = self.all.get_mut(self.latest);
        let mapping = match latest.filter(|latest| is_named(latest) && !latest.is_released) {
            Some(latest) => latest,
            None => {
                self.latest = self.look_up(handle, device)?;
                &mut self.all[self.latest]
            }
        };
        let table = &mapping.exporter.table;
        if !table.is_exporter_alive() {
            return Err(Refusal::ExporterExited);
        }
        if table.misses_frees() && checked_by == CheckedBy::Table {
            return Err(Refusal::MustAskExporter);
        }
        if how != Use::Counted && !mapping.memory.may_stay_idle() {
            return Err(Refusal::CannotBeHeld);
        }
        let is_first_use = how == Use::Counted && mapping.uses == 0;
        if is_first_use {
            table.add_user(handle.id);
        }
        if !table.is_current(handle) {
            if is_first_use {
                table.remove_user(handle.id);
            }
            return Err(Refusal::Stale);
        }
        if mapping.is_idle() {
            self.idle.subtract(mapping);
        }
        if mapping.handle.nonce != handle.nonce {
            mapping.follow_recycling(handle);
        }
        match how {
            Use::Counted => mapping.uses += 1,
            Use::Held => *mapping.holds.get_or_insert(0) += 1,
            Use::Forever => _ = mapping.holds.get_or_insert(0),
        }
        Ok(mapping.memory.range.clone())
    }

    #[inline(never)]
    fn look_up(&self, handle: &IpcHandle, device: Device) -> Result<usize, Refusal> {
        let index = self.by_key.get(&Key::of(handle, device));
        let index = *index.ok_or(Refusal::NotMapped)?;
        let is_issued = self.all[index].handle.names_same_memory(handle);
        is_issued.then_some(index).ok_or(Refusal::NotIssued)
    }

    /// Takes newly imported memory and its first use.
    pub fn insert(
        &mut self,
        handle: &IpcHandle,
        device: Device,
        how: Use,
        memory: ImportedMemory,
    ) -> Result<Range<usize>, Refusal> {
        let key = Key::of(handle, device);
        let Some(subscription) = self.subscriptions.get_mut(&key.exporter) else {
            self.to_close.push(memory, false);
            return Err(Refusal::ExporterExited);
        };
        if self.by_key.contains_key(&key) {
            // Another thread was first.
            self.to_close.push(memory, false);
            return self.acquire(handle, device, how, CheckedBy::Exporter);
        }
        if !subscription.devices.contains(&device) {
            subscription.devices.push(device);
        }
        let mapping = Mapping::new(handle, device, subscription.exporter.clone(), memory);
        if mapping.memory.view().is_some() {
            self.evict_views_within(&mapping.memory.range);
        }
        let same_base = self.by_base.entry(mapping.memory.range.start).or_default();
        self.idle.add(&mapping);
        let index = self.all.insert(mapping);
        self.by_key.insert(key, index);
        same_base.push(index);
        if let [first, .., _] = same_base[..] {
            self.all[first].shares_base = true;
            self.all[index].shares_base = true;
        }
        self.acquire(handle, device, how, CheckedBy::Exporter)
            .inspect_err(|_| self.end(key))
    }

    /// The older views of a run that has grown would count its bytes again and again.
    fn evict_views_within(&mut self, range: &Range<usize>) {
        let same_base = self.by_base.get(&range.start).into_iter().flatten();
        let is_covered = |&index: &usize| {
            self.all[index].is_idle() && self.all[index].memory.range.end <= range.end
        };
        let covered: Vec<usize> = same_base.copied().filter(is_covered).collect();
        covered.into_iter().for_each(|index| self.remove(index));
    }

    pub fn expect_late_unmaps(&mut self, base: usize, count: u64) {
        if count > 0 {
            *self.late_unmaps.entry(base).or_default() += count;
        }
    }

    pub fn has_mapping_at(&self, base: usize) -> bool {
        self.by_base.contains_key(&base)
    }

    #[inline(always)]
    pub fn expects_late_unmap(&self, base: usize) -> bool {
        !self.late_unmaps.is_empty() && self.late_unmaps.contains_key(&base)
    }

    /// Ends one use of the mapping at `base`, or gives `None` if it has none.
    #[inline(always)]
    pub fn unmap(&mut self, base: usize) -> Option<Unmapped> {
        let is_plain = |latest: &Mapping| {
            latest.memory.range.start == base && !latest.shares_base && latest.expects_unmap()
        };
        match self.all.get(self.latest) {
            Some(latest) if is_plain(latest) && !self.expects_late_unmap(base) => {
                Some(self.end_use(self.latest))
            }
            _ => self.unmap_by_base(base),
        }
    }

    /// An unmap does not say whose it is. It ends a counted use first, because holders may never unmap.
    #[inline(never)]
    fn unmap_by_base(&mut self, base: usize) -> Option<Unmapped> {
        let same_base = || self.by_base.get(&base).into_iter().flatten().copied();
        let counted = same_base().filter(|&index| self.all[index].uses > 0);
        // The longest view of a run stays to the last, as it covers the others.
        let counted = counted.min_by_key(|&index| self.all[index].memory.range.end);
        let held = same_base().find(|&index| self.all[index].holds > Some(0));
        let late = self.late_unmaps.get_mut(&base);
        if let Some(index) = counted {
            // The unmap may be a holder's after all, so the mapping must last as a held one does.
            if held.is_some() || late.is_some() {
                self.all[index].holds.get_or_insert(0);
            }
            return Some(self.end_use(index));
        }
        match late {
            Some(1) => _ = self.late_unmaps.remove(&base),
            Some(count) => *count -= 1,
            None => return held.map(|index| self.end_use(index)),
        }
        Some(Unmapped::Other)
    }

    #[inline(always)]
    fn end_use(&mut self, index: usize) -> Unmapped {
        let mapping = &mut self.all[index];
        let unmapped = match mapping.memory.is_malloc() {
            true => Unmapped::Malloc,
            false => Unmapped::Other,
        };
        if mapping.uses == 0 {
            mapping.holds = mapping.holds.map(|holds| holds - 1);
            return unmapped;
        }
        mapping.uses -= 1;
        if mapping.uses > 0 {
            return unmapped;
        }
        mapping.exporter.table.remove_user(mapping.key.id);
        let is_idle = mapping.is_idle();
        if is_idle {
            self.idle.add(mapping);
        }
        if mapping.is_released || (is_idle && !mapping.memory.may_stay_idle()) {
            self.remove(index);
        } else if is_idle {
            mapping.used_since_queued = mapping.is_queued;
            if !std::mem::replace(&mut mapping.is_queued, true) {
                self.eviction_queue.push_back(mapping.key);
            }
            if self.idle.exceeds(self.idle_limit) {
                self.evict_after_unmap(index);
            }
        }
        unmapped
    }

    #[inline(never)]
    fn evict_after_unmap(&mut self, index: usize) {
        let (mapping, mut limit) = (&mut self.all[index], self.idle_limit);
        let size = mapping.memory.range.len();
        if size > limit.bytes {
            // A run that has outgrown the limit would be imported whole for every message.
            if !mapping.memory.view().is_some_and(|view| view.is_run) {
                return self.remove(index);
            }
            (limit.bytes, mapping.used_since_queued) = (size, true);
        }
        self.evict_beyond(limit);
    }

    pub fn evict_beyond(&mut self, limit: Amount) {
        while self.idle.exceeds(limit)
            && let Some(key) = self.eviction_queue.pop_front()
        {
            let Some(&index) = self.by_key.get(&key) else {
                continue;
            };
            let mapping = &mut self.all[index];
            if !mapping.is_idle() {
                mapping.is_queued = false;
            } else if std::mem::take(&mut mapping.used_since_queued) {
                self.eviction_queue.push_back(key);
            } else {
                self.remove(index);
            }
        }
    }

    #[inline(never)]
    fn remove(&mut self, index: usize) {
        let mapping = self.all.remove(index);
        let base = mapping.memory.range.start;
        if mapping.is_idle() {
            self.idle.subtract(&mapping);
        }
        if !mapping.is_released {
            self.by_key.remove(&mapping.key);
        }
        if let Some(indices) = self.by_base.get_mut(&base) {
            indices.retain(|&other| other != index);
            if indices.is_empty() {
                self.by_base.remove(&base);
            }
        }
        if mapping.uses > 0 {
            mapping.exporter.table.remove_user(mapping.key.id);
        }
        self.expect_late_unmaps(base, mapping.uses + mapping.holds.unwrap_or(0));
        if self.eviction_queue.len() > 2 * self.all.len() + 64 {
            let mut seen = std::collections::HashSet::new();
            self.eviction_queue
                .retain(|key| self.by_key.contains_key(key) && seen.insert(*key));
        }
        self.to_close.push(mapping.memory, mapping.holds.is_some());
    }

    /// The exporter has released this memory.
    fn end(&mut self, key: Key) {
        if let Some(index) = self.by_key.remove(&key) {
            self.all[index].is_released = true;
            if self.all[index].uses == 0 {
                self.remove(index);
            }
        }
    }

    /// Ends the mappings that `exporter` has released since the last call, or all if it has died.
    pub fn catch_up(&mut self, exporter: u64) {
        let Some(subscription) = self.subscriptions.get_mut(&exporter) else {
            return;
        };
        let table = &subscription.exporter.table;
        let is_alive = table.is_exporter_alive();
        let ended: Vec<Key> = match table.releases_since(&mut subscription.cursor) {
            Some(released) if is_alive => {
                let keys = |id| {
                    let devices = subscription.devices.iter();
                    devices.map(move |&device| Key {
                        exporter,
                        id,
                        device,
                    })
                };
                released.into_iter().flat_map(keys).collect()
            }
            _ => {
                let has_opens = subscription.exporter.opens.load(Relaxed) > 0;
                let is_over = |(key, index): &(&Key, &usize)| {
                    let is_wanted = is_alive || (has_opens && self.all[**index].was_opened);
                    key.exporter == exporter && (!is_wanted || table.is_released(key.id))
                };
                let over = self.by_key.iter().filter(is_over);
                over.map(|(&key, _)| key).collect()
            }
        };
        ended.into_iter().for_each(|key| self.end(key));
        // Nothing is left to poll for once only this record refers to the exporter.
        let is_over = |exporter: &Arc<Exporter>| {
            !is_alive || (!exporter.is_subscribed() && Arc::strong_count(exporter) == 1)
        };
        if is_over(&self.subscriptions[&exporter].exporter) {
            self.subscriptions.remove(&exporter);
        }
    }

    /// Counts an MPI's open of memory of `exporter`, unless that has died.
    pub fn begin_open(&mut self, exporter: u64) -> Option<Arc<Exporter>> {
        let exporter = self.exporter(exporter)?;
        exporter.opens.fetch_add(1, Relaxed);
        Some(exporter)
    }

    /// Says whether that has ended the mappings of an exporter that has died.
    pub fn end_open(&mut self, exporter: &Exporter) -> bool {
        let was_last = exporter.opens.fetch_sub(1, Relaxed) == 1;
        let is_over = was_last && !exporter.table.is_exporter_alive();
        if is_over {
            let own = self.by_key.keys().filter(|key| key.exporter == exporter.id);
            let own: Vec<Key> = own.copied().collect();
            own.into_iter().for_each(|key| self.end(key));
        }
        is_over
    }

    pub fn mark_opened(&mut self, handle: &IpcHandle, device: Device) -> Option<&ImportedMemory> {
        let mapping = &mut self.all[*self.by_key.get(&Key::of(handle, device))?];
        mapping.was_opened = true;
        Some(&mapping.memory)
    }

    pub fn find_in_tables(&self, driver_handle: &[u8; 64]) -> Option<IpcHandle> {
        let mut all = self.subscriptions.values();
        all.find_map(|subscription| subscription.exporter.table.look_up(driver_handle))
    }

    pub fn catch_up_with_all(&mut self) {
        let exporters: Vec<u64> = self.subscriptions.keys().copied().collect();
        exporters.into_iter().for_each(|id| self.catch_up(id));
    }

    /// Tells the exporters whether we read their logs without notices, and reads them.
    pub fn set_polling(&mut self, is_polling: bool) {
        let all = self.subscriptions.values();
        all.for_each(|subscription| subscription.exporter.set_polling(is_polling));
        self.catch_up_with_all();
    }

    /// Takes out the mappings that have gone with their context, in use or not.
    pub fn take_vanished(&mut self, is_gone: impl Fn(&ImportedMemory) -> bool) -> Vec<Ended> {
        let gone = self.all.iter().filter(|(_, one)| is_gone(&one.memory));
        let gone: Vec<usize> = gone.map(|(index, _)| index).collect();
        gone.into_iter().for_each(|index| self.remove(index));
        let mut taken = self.to_close.take_malloc(usize::MAX, &is_gone);
        taken.append(&mut self.to_close.take_others(&is_gone));
        taken
    }

    pub fn memory_of(&self, handle: &IpcHandle, device: Device) -> Option<&ImportedMemory> {
        Some(&self.all[*self.by_key.get(&Key::of(handle, device))?].memory)
    }
}
