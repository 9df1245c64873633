//! The bookkeeping of the mapping cache: who uses each mapping, and which ones must go.
//! It makes no driver call; what it ends waits in [`Mappings::doomed`].

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::attachment::Attachment;
use super::mapping::{Key, Mapping, Refusal, Use};
use super::peer::Peer;
use super::ticket::Ticket;
use super::wire::Notice;
use crate::driver::{Device, vmm};
use crate::error::Result;
use crate::sync::{Map, new_map};

struct Watched {
    peer: Arc<Peer>,
    cursor: u64,
    devices: Vec<Device>,
}

pub struct Mappings {
    all: slab::Slab<Mapping>,
    by_key: Map<Key, usize>,
    /// Oldest first. CUDA gives a small buffer the address of a freed one that is still open.
    by_address: Map<usize, Vec<usize>>,
    /// Unmaps that must succeed though nothing stands behind them any more.
    owed_unmaps: Map<usize, u64>,
    /// Candidates for eviction, oldest first; one that was used again gets a second chance.
    queue: VecDeque<Key>,
    /// The mapping that was acquired last, which is nearly always the one to be unmapped next.
    latest: usize,
    peers: Map<u64, Watched>,
    pub doomed: Vec<Attachment>,
    pub idle: usize,
    pub hits: u64,
    pub misses: u64,
}

impl Mappings {
    pub const fn new() -> Mappings {
        Mappings {
            all: slab::Slab::new(),
            by_key: new_map(),
            by_address: new_map(),
            owed_unmaps: new_map(),
            queue: VecDeque::new(),
            latest: 0,
            peers: new_map(),
            doomed: Vec::new(),
            idle: 0,
            hits: 0,
            misses: 0,
        }
    }

    pub fn in_use(&self) -> usize {
        self.all.len() - self.idle
    }

    pub fn peer(&self, id: u64) -> Option<Arc<Peer>> {
        self.peers.get(&id).map(|watched| watched.peer.clone())
    }

    pub fn add_peer(&mut self, peer: Arc<Peer>) {
        let cursor = peer.board.release_count();
        self.peers.insert(
            peer.id,
            Watched {
                peer,
                cursor,
                devices: Vec::new(),
            },
        );
    }

    /// Only the exporter can vouch for some tickets; `confirmed` says that it has.
    #[inline(always)]
    pub fn acquire(
        &mut self,
        ticket: &Ticket,
        device: Device,
        how: Use,
        confirmed: bool,
    ) -> Result<Range<usize>, Refusal> {
        let is_named = |mapping: &Mapping| {
            mapping.key.device == device && mapping.ticket.names_same_memory(ticket)
        };
        let latest = self.all.get_mut(self.latest);
        let mapping = match latest.filter(|latest| is_named(latest) && !latest.released) {
            Some(latest) => latest,
            None => {
                self.latest = self.look_up(ticket, device)?;
                &mut self.all[self.latest]
            }
        };
        let board = &mapping.peer.board;
        if !board.is_exporter_alive() {
            return Err(Refusal::ExporterGone);
        }
        if board.is_unwatched() && !confirmed {
            return Err(Refusal::AskExporter);
        }
        if how != Use::Counted && !mapping.attachment.may_stay_idle() {
            return Err(Refusal::CannotBeHeld);
        }
        let enters = how == Use::Counted && mapping.uses == 0;
        if enters {
            board.enter(ticket.backing);
        }
        if !board.is_current(ticket.backing, ticket.stamp) || !board.is_backed(ticket.backing) {
            if enters {
                board.leave(ticket.backing);
            }
            return Err(Refusal::Stale);
        }
        self.idle -= usize::from(mapping.is_idle());
        match how {
            Use::Counted => mapping.uses += 1,
            Use::Held => *mapping.holds.get_or_insert(0) += 1,
            Use::Forever => _ = mapping.holds.get_or_insert(0),
        }
        Ok(mapping.attachment.range.clone())
    }

    #[inline(never)]
    fn look_up(&self, ticket: &Ticket, device: Device) -> Result<usize, Refusal> {
        let index = self.by_key.get(&Key::of(ticket, device));
        let index = *index.ok_or(Refusal::AskExporter)?;
        let is_issued = self.all[index].ticket.names_same_memory(ticket);
        is_issued.then_some(index).ok_or(Refusal::Altered)
    }

    pub fn has(&self, ticket: &Ticket, device: Device) -> bool {
        self.by_key.contains_key(&Key::of(ticket, device))
    }

    /// Takes a new attachment and its first use.
    pub fn adopt(
        &mut self,
        peer: Arc<Peer>,
        ticket: &Ticket,
        device: Device,
        how: Use,
        attachment: Attachment,
    ) -> Result<Range<usize>> {
        let key = Key::of(ticket, device);
        let watched = self.peers.get_mut(&peer.id);
        let is_new = watched.is_some() && !self.by_key.contains_key(&key);
        match watched.filter(|_| is_new) {
            Some(watched) => {
                if !watched.devices.contains(&device) {
                    watched.devices.push(device);
                }
                let neighbours = self.by_address.entry(attachment.range.start).or_default();
                let shares_address = !neighbours.is_empty();
                neighbours.push(self.all.vacant_key());
                let mapping = Mapping::new(ticket, device, peer, attachment, shares_address);
                self.by_key.insert(key, self.all.insert(mapping));
                self.idle += 1;
            }
            // Another thread was first, or the exporter has died.
            None => self.doomed.push(attachment),
        }
        let acquired = self.acquire(ticket, device, how, true);
        if acquired.is_err() && is_new {
            self.end(key);
        }
        acquired.map_err(|refusal| refusal.explain(ticket))
    }

    pub fn owe_unmaps(&mut self, base: usize, count: u64) {
        if count > 0 {
            *self.owed_unmaps.entry(base).or_default() += count;
        }
    }

    /// Ends one use of the mapping at `base`, and keeps at most `idle_cap` unused ones. False if it
    /// has no use.
    #[inline(always)]
    pub fn unmap(&mut self, base: usize, idle_cap: usize) -> bool {
        // These go first: a late unmap must not end the use of a newer mapping at that address.
        if !self.owed_unmaps.is_empty() && self.pay_unmap(base) {
            return true;
        }
        let is_latest = |latest: &Mapping| {
            latest.attachment.range.start == base && !latest.shares_address && latest.is_used()
        };
        let index = match self.all.get(self.latest) {
            Some(latest) if is_latest(latest) => Some(self.latest),
            _ => self.oldest_used_at(base),
        };
        index.map(|index| self.end_use(index, idle_cap)).is_some()
    }

    #[inline(never)]
    fn pay_unmap(&mut self, base: usize) -> bool {
        let Some(owed) = self.owed_unmaps.get_mut(&base) else {
            return false;
        };
        *owed -= 1;
        if *owed == 0 {
            self.owed_unmaps.remove(&base);
        }
        true
    }

    #[inline(always)]
    fn end_use(&mut self, index: usize, idle_cap: usize) {
        let mapping = &mut self.all[index];
        if let Some(holds) = mapping.holds.as_mut().filter(|holds| **holds > 0) {
            *holds -= 1;
            return;
        }
        mapping.uses -= 1;
        if mapping.uses > 0 {
            return;
        }
        mapping.peer.board.leave(mapping.key.backing);
        let is_idle = mapping.is_idle();
        self.idle += usize::from(is_idle);
        if mapping.released || (is_idle && !mapping.attachment.may_stay_idle()) {
            self.remove(index);
        } else if is_idle {
            mapping.used_since_queued = mapping.queued;
            if !std::mem::replace(&mut mapping.queued, true) {
                self.queue.push_back(mapping.key);
            }
            if self.idle > idle_cap {
                self.evict_beyond(idle_cap);
            }
        }
    }

    #[inline(never)]
    fn oldest_used_at(&self, base: usize) -> Option<usize> {
        let mut indices = self.by_address.get(&base)?.iter().copied();
        indices.find(|&index| self.all[index].is_used())
    }

    #[inline(never)]
    pub fn evict_beyond(&mut self, idle_cap: usize) {
        while self.idle > idle_cap
            && let Some(key) = self.queue.pop_front()
        {
            let Some(&index) = self.by_key.get(&key) else {
                continue;
            };
            let mapping = &mut self.all[index];
            if !mapping.is_idle() {
                mapping.queued = false;
            } else if std::mem::take(&mut mapping.used_since_queued) {
                self.queue.push_back(key);
            } else {
                self.remove(index);
            }
        }
    }

    #[inline(never)]
    fn remove(&mut self, index: usize) -> &mut Attachment {
        let mapping = self.all.remove(index);
        let base = mapping.attachment.range.start;
        self.idle -= usize::from(mapping.is_idle());
        if !mapping.released {
            self.by_key.remove(&mapping.key);
        }
        if let Some(indices) = self.by_address.get_mut(&base) {
            indices.retain(|&other| other != index);
            if indices.is_empty() {
                self.by_address.remove(&base);
            }
        }
        if mapping.uses > 0 {
            mapping.peer.board.leave(mapping.key.backing);
        }
        self.owe_unmaps(base, mapping.uses + mapping.holds.unwrap_or(0));
        if self.queue.len() > 2 * self.all.len() + 64 {
            self.queue.retain(|key| self.by_key.contains_key(key));
        }
        let position = self.doomed.len();
        self.doomed.push(mapping.attachment);
        &mut self.doomed[position]
    }

    /// The exporter has released this memory.
    fn end(&mut self, key: Key) {
        if let Some(index) = self.by_key.remove(&key) {
            self.all[index].released = true;
            if self.all[index].uses == 0 {
                self.remove(index);
            }
        }
    }

    fn end_where(&mut self, ended: impl Fn(&Key) -> bool) {
        let keys: Vec<Key> = self.by_key.keys().copied().filter(ended).collect();
        keys.into_iter().for_each(|key| self.end(key));
    }

    /// Ends the mappings that `exporter` has released since the last call.
    pub fn catch_up(&mut self, exporter: u64) {
        let Some(watched) = self.peers.get_mut(&exporter) else {
            return;
        };
        let (peer, devices) = (watched.peer.clone(), watched.devices.clone());
        match peer.board.releases_since(&mut watched.cursor) {
            Some(released) => {
                for backing in released {
                    let is_partial = peer.board.is_backed(backing);
                    for key in devices.iter().map(|&device| Key {
                        exporter,
                        backing,
                        device,
                    }) {
                        // Some of the memory is still the exporter's, and a holder may be using it.
                        let is_held = |&index: &usize| self.all[index].holds.is_some();
                        if !(is_partial && self.by_key.get(&key).is_some_and(is_held)) {
                            self.end(key);
                        }
                    }
                }
            }
            None => {
                self.end_where(|key| key.exporter == exporter && !peer.board.is_backed(key.backing))
            }
        }
    }

    /// The exporter has unmapped part of a run that a holder still maps. Gives those segments.
    pub fn punch(&mut self, exporter: u64, hole: &Notice) -> Vec<vmm::Mapping> {
        let mut segments = Vec::new();
        let offsets = hole.offset as usize..hole.offset.saturating_add(hole.size) as usize;
        for &device in self
            .peers
            .get(&exporter)
            .iter()
            .flat_map(|watched| &watched.devices)
        {
            if let Some(&index) = self.by_key.get(&Key {
                exporter,
                backing: hole.backing,
                device,
            }) && self.all[index].uses == 0
            {
                segments.append(&mut self.all[index].attachment.punch(&offsets));
            }
        }
        segments
    }

    pub fn catch_up_with_all(&mut self) {
        let exporters: Vec<u64> = self.peers.keys().copied().collect();
        exporters
            .into_iter()
            .for_each(|exporter| self.catch_up(exporter));
    }

    pub fn peer_gone(&mut self, exporter: u64) {
        self.peers.remove(&exporter);
        self.end_where(|key| key.exporter == exporter);
    }

    /// Drops the mappings that have gone, in use or not: their context has ended.
    pub fn drop_vanished(&mut self, is_gone: impl Fn(&Attachment) -> bool) {
        self.doomed
            .iter_mut()
            .filter(|doomed| is_gone(doomed))
            .for_each(Attachment::orphan);
        let gone = self
            .all
            .iter()
            .filter(|(_, mapping)| is_gone(&mapping.attachment));
        let gone: Vec<usize> = gone.map(|(index, _)| index).collect();
        gone.into_iter()
            .for_each(|index| self.remove(index).orphan());
    }

    /// The mapping of this ticket's memory, if it would end with a context.
    pub fn context_bound(&self, ticket: &Ticket, device: Device) -> Option<&Attachment> {
        let attachment = &self.all[*self.by_key.get(&Key::of(ticket, device))?].attachment;
        attachment.context().map(|_| attachment)
    }
}
