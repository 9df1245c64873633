//! The bookkeeping of the mapping cache: which mappings exist, who leases them, and which must go. The cache
//! closes nothing itself: an ended mapping waits in [`MappingCache::to_close`].

mod subscriptions;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::exporter::Exporter;
use super::ledger::{Holder, Lease, Ledger, Terms, Until, has_mpi_lease};
use super::mapping::{CheckedBy, Mapping, MappingKey, Refusal};
use super::memory::ImportedMemory;
use crate::base::sync::{Map, Rank, SpinMutex, new_map};
use crate::driver::{Context, Device};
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

struct Subscription {
    exporter: Arc<Exporter>,
    /// The exporter's count of releases when its slots were last read.
    releases: u64,
}

pub struct MappingCache {
    all: slab::Slab<Mapping>,
    /// The mappings that a handle can find. A released one is left out, and lasts only until its unmaps.
    by_key: Map<MappingKey, usize>,
    by_driver_handle: Map<[u8; 64], IpcHandle>,
    /// The mapping that was acquired last is nearly always the one to be acquired next.
    latest: Option<usize>,
    subscriptions: Map<u64, Subscription>,
    unmaps: u64,
    pub ledger: Ledger,
    pub to_close: Vec<ImportedMemory>,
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
            by_driver_handle: new_map(),
            latest: None,
            subscriptions: new_map(),
            unmaps: 0,
            ledger: Ledger::new(),
            to_close: Vec::new(),
            idle: Amount::NONE,
            idle_limit: Amount::NONE,
            hits: 0,
            misses: 0,
        }
    }

    pub fn in_use(&self) -> usize {
        self.all.len() - self.idle.count
    }

    /// Takes a lease of a mapping that exists, and gives its addresses.
    #[inline(always)]
    pub fn acquire(
        &mut self,
        handle: &IpcHandle,
        device: Device,
        terms: Terms,
        checked_by: CheckedBy,
    ) -> Result<Range<usize>, Refusal> {
        let is_named = |&index: &usize| {
            let mapping = &self.all[index];
            (mapping.key.device, mapping.key.context) == (device, terms.context)
                && mapping.handle.names_same_memory(handle)
        };
        let index = match self.latest.filter(is_named) {
            Some(latest) => latest,
            None => *self
                .latest
                .insert(self.look_up(handle, MappingKey::of(handle, device, terms))?),
        };
        let mapping = &mut self.all[index];
        let table = &mapping.exporter.table;
        if !table.is_exporter_alive() {
            return Err(Refusal::ExporterExited);
        }
        if table.misses_frees() && checked_by == CheckedBy::Table {
            return Err(Refusal::MustAskExporter);
        }
        let is_counted = terms.until == Until::Unmap;
        if !is_counted && !mapping.memory.may_stay_idle() {
            return Err(Refusal::CannotBeHeld);
        }
        let is_first_use = is_counted && mapping.uses == 0;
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
        mapping.uses += u64::from(is_counted);
        mapping.memory.is_held |= !is_counted;
        let (range, is_malloc) = (mapping.memory.range.clone(), mapping.memory.is_malloc());
        let address = range.start + handle.offset();
        self.add_lease(address, terms, is_counted.then_some(index), is_malloc);
        Ok(range)
    }

    #[inline(always)]
    pub fn add_lease(
        &mut self,
        address: usize,
        terms: Terms,
        mapping: Option<usize>,
        is_malloc: bool,
    ) {
        let Some(holder) = terms.holder else {
            return;
        };
        if let Holder::Mpi(exporter) = holder
            && let Some(subscription) = self.subscriptions.get(&exporter)
        {
            subscription.exporter.opens.fetch_add(1, Relaxed);
        }
        self.ledger.add(
            address,
            Lease {
                holder,
                mapping,
                is_malloc,
            },
        );
    }

    #[inline(never)]
    fn look_up(&self, handle: &IpcHandle, key: MappingKey) -> Result<usize, Refusal> {
        let index = *self.by_key.get(&key).ok_or(Refusal::NotMapped)?;
        let is_issued = self.all[index].handle.names_same_memory(handle);
        is_issued.then_some(index).ok_or(Refusal::NotIssued)
    }

    /// Adds newly imported memory, and takes its first lease. After a refusal the memory waits in `to_close`.
    pub fn insert(
        &mut self,
        handle: &IpcHandle,
        device: Device,
        terms: Terms,
        memory: ImportedMemory,
    ) -> Result<Range<usize>, Refusal> {
        let key = MappingKey::of(handle, device, terms);
        let Some(subscription) = self.subscriptions.get(&key.exporter) else {
            self.to_close.push(memory);
            return Err(Refusal::ExporterExited);
        };
        if self.by_key.contains_key(&key) {
            // Another thread has mapped the same memory meanwhile.
            self.to_close.push(memory);
            return self.acquire(handle, device, terms, CheckedBy::Exporter);
        }
        let mapping = Mapping {
            key,
            handle: *handle,
            exporter: subscription.exporter.clone(),
            memory,
            uses: 0,
            last_used: 0,
        };
        if mapping.memory.view().is_some_and(|view| view.is_run) {
            // The older views of a run that has grown would count its bytes again and again.
            let Range { start, end } = mapping.memory.range;
            self.remove_where(|old| {
                old.is_idle() && old.memory.range.start == start && old.memory.range.end <= end
            });
        }
        if let Some(bytes) = mapping.memory.driver_handle {
            self.by_driver_handle.insert(bytes, handle.lasting(0));
        }
        self.idle.add(&mapping);
        self.by_key.insert(key, self.all.insert(mapping));
        self.acquire(handle, device, terms, CheckedBy::Exporter)
            .inspect_err(|_| self.end(key))
    }

    pub fn has_mapping_at(&self, base: usize) -> bool {
        self.all.iter().any(|(_, it)| it.memory.range.start == base)
    }

    /// Ends one lease of `holder` at `address`, or gives `None` if there is none.
    #[inline(always)]
    pub fn unmap(&mut self, address: usize, holder: Holder) -> Option<Lease> {
        let all = &mut self.all;
        let lease = self.ledger.end_one(address, |leases| match leases {
            [(only, _)] => (only.holder == holder).then_some(0),
            _ => choose_lease(leases, holder, all),
        })?;
        if let Some(index) = lease.mapping {
            self.end_use(index, holder == Holder::Api);
        } else if let Holder::Mpi(exporter) = holder {
            self.end_open(exporter);
        }
        Some(lease)
    }

    /// Counts off one use. Only the API's mappings `may_stay` idle: a program's close must free the memory.
    #[inline(always)]
    fn end_use(&mut self, index: usize, may_stay: bool) {
        let mapping = &mut self.all[index];
        mapping.uses -= 1;
        if mapping.uses > 0 {
            return;
        }
        mapping.exporter.table.remove_user(mapping.key.id);
        self.unmaps += 1;
        mapping.last_used = self.unmaps;
        let is_idle = mapping.is_idle();
        if is_idle {
            self.idle.add(mapping);
        }
        let is_released =
            self.latest != Some(index) && self.by_key.get(&mapping.key) != Some(&index);
        if is_released || (is_idle && !(may_stay && mapping.memory.may_stay_idle())) {
            self.remove(index);
        } else if is_idle && self.idle.exceeds(self.idle_limit) {
            self.evict_after_unmap(index);
        }
    }

    #[inline(never)]
    fn evict_after_unmap(&mut self, index: usize) {
        let (memory, mut limit) = (&self.all[index].memory, self.idle_limit);
        if memory.range.len() > limit.bytes {
            // A run that has outgrown the limit would be imported whole for every message.
            if !memory.view().is_some_and(|view| view.is_run) {
                return self.remove(index);
            }
            limit.bytes = memory.range.len();
        }
        self.evict_beyond(limit);
    }

    /// Ends the idle mappings that were used longest ago.
    pub fn evict_beyond(&mut self, limit: Amount) {
        let idle = self.all.iter().filter(|(_, it)| it.is_idle());
        let mut oldest: BinaryHeap<_> = idle
            .map(|(index, it)| Reverse((it.last_used, index)))
            .collect();
        while self.idle.exceeds(limit)
            && let Some(Reverse((_, index))) = oldest.pop()
        {
            self.remove(index);
        }
    }

    /// Gives the addresses and the handle of each mapping in `context` that an MPI has not closed.
    pub fn open_in_mpi(&self, context: Context) -> Vec<(Range<usize>, IpcHandle)> {
        let all = self.all.iter().map(|(_, mapping)| mapping);
        all.filter(|it| it.memory.context() == Some(context))
            .filter(|it| has_mpi_lease(&self.ledger.at(it.memory.range.start)))
            .map(|it| (it.memory.range.clone(), it.handle.lasting(0)))
            .collect()
    }

    /// Ends the mappings of `handle` that every holder has unmapped.
    pub fn end_unleased(&mut self, handle: &IpcHandle) {
        let named = (self.all.iter()).filter(|(_, it)| it.handle.names_same_memory(handle));
        let unleased = named.filter(|(_, it)| self.ledger.at(it.memory.range.start).is_empty());
        let over: Vec<usize> = unleased.map(|(index, _)| index).collect();
        over.into_iter().for_each(|index| self.remove(index));
    }

    fn remove_where(&mut self, is_over: impl Fn(&Mapping) -> bool) {
        let over = self.all.iter().filter(|(_, mapping)| is_over(mapping));
        let over: Vec<usize> = over.map(|(index, _)| index).collect();
        over.into_iter().for_each(|index| self.remove(index));
    }

    #[inline(never)]
    fn remove(&mut self, index: usize) {
        self.hide(index);
        let mapping = self.all.remove(index);
        if mapping.is_idle() {
            self.idle.subtract(&mapping);
        }
        if mapping.uses > 0 {
            mapping.exporter.table.remove_user(mapping.key.id);
            self.ledger.detach(mapping.memory.range.start, index);
        }
        self.to_close.push(mapping.memory);
    }

    /// Stops every handle from leading to the mapping at `index`.
    fn hide(&mut self, index: usize) {
        let Mapping {
            key,
            handle,
            memory,
            ..
        } = &self.all[index];
        self.latest.take_if(|latest| *latest == index);
        if self.by_key.get(key) == Some(&index) {
            self.by_key.remove(key);
        }
        if let Some(bytes) = &memory.driver_handle
            && self.by_driver_handle.get(bytes) == Some(&handle.lasting(0))
        {
            self.by_driver_handle.remove(bytes);
        }
    }

    /// Ends a mapping whose memory the exporter has released. One that is in use lasts until its last unmap.
    fn end(&mut self, key: MappingKey) {
        match self.by_key.get(&key) {
            Some(&index) if self.all[index].uses == 0 => self.remove(index),
            Some(&index) => self.hide(index),
            None => {}
        }
    }

    /// Takes out the mappings that have gone with their context, in use or not.
    pub fn take_vanished(
        &mut self,
        is_gone: impl Fn(&ImportedMemory) -> bool,
    ) -> Vec<ImportedMemory> {
        self.remove_where(|mapping| is_gone(&mapping.memory));
        self.take_ended(usize::MAX, is_gone)
    }

    /// Takes out at most `limit` of the chosen mappings that wait to be closed, oldest first.
    pub fn take_ended(
        &mut self,
        limit: usize,
        chosen: impl Fn(&ImportedMemory) -> bool,
    ) -> Vec<ImportedMemory> {
        self.to_close
            .extract_if(.., |it| chosen(it))
            .take(limit)
            .collect()
    }

    /// The bytes of `cudaMalloc` memory that wait to be closed.
    #[inline]
    pub fn backlog(&self) -> usize {
        let waiting = self.to_close.iter().filter(|memory| memory.is_malloc());
        waiting.map(|memory| memory.range.len()).sum()
    }

    pub fn memory_of(&self, key: MappingKey) -> Option<&ImportedMemory> {
        Some(&self.all[*self.by_key.get(&key)?].memory)
    }
}

/// Chooses which of `holder`'s leases an unmap ends, since the call does not say. A counted lease goes first,
/// because the others may never be unmapped.
#[inline(never)]
fn choose_lease(
    leases: &[(Lease, u64)],
    holder: Holder,
    all: &mut slab::Slab<Mapping>,
) -> Option<usize> {
    let own = || (leases.iter().enumerate()).filter(|(_, (lease, _))| lease.holder == holder);
    let held = own().find(|(_, (lease, _))| lease.mapping.is_none());
    let counted = own().filter_map(|(position, (lease, _))| Some((position, lease.mapping?)));
    // The longest view of a run stays to the last, as it covers the others.
    let Some((position, index)) = counted.min_by_key(|&(_, index)| all[index].memory.range.end)
    else {
        return held.map(|(position, _)| position);
    };
    // The unmap may be meant for the held lease after all, so the mapping must last as that would.
    all[index].memory.is_held |= held.is_some();
    Some(position)
}
