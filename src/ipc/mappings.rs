//! The bookkeeping of the mapping cache: who uses each mapping, and which ones must go.
//! It makes no driver call; what it ends waits in [`Mappings::doomed`].

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::attachment::Attachment;
use super::peer::{self, Peer};
use super::ticket::{self, Backing, Ticket};
use super::wire::Notice;
use crate::driver::{Device, vmm};
use crate::error::{Error, Result, invalid};
use crate::sync::{Map, new_map};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Use {
    /// Lasts until its unmap, whatever the exporter does.
    Counted,
    /// May never be unmapped, and is over whenever the exporter frees the buffer.
    Held,
    /// Held, and never unmapped.
    Forever,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Key {
    exporter: u64,
    backing: Backing,
    device: Device,
}

impl Key {
    #[inline]
    fn of(ticket: &Ticket, device: Device) -> Key {
        Key {
            exporter: ticket.exporter,
            backing: ticket.backing,
            device,
        }
    }
}

struct Mapping {
    key: Key,
    ticket: Ticket,
    peer: Arc<Peer>,
    attachment: Attachment,
    uses: u64,
    /// `None` if it was never held. A holder may go on using it after its unmap.
    holds: Option<u64>,
    /// The exporter has released it, and it stays only for its users.
    released: bool,
    /// An older mapping had the same address when it was made.
    shares_address: bool,
    queued: bool,
    used_since_queued: bool,
}

impl Mapping {
    fn is_used(&self) -> bool {
        self.uses > 0 || self.holds > Some(0)
    }

    fn is_idle(&self) -> bool {
        self.uses == 0 && self.holds.is_none()
    }
}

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

    /// `None` if the memory is not mapped, or if only the exporter can vouch for the ticket and it
    /// has not `confirmed` it.
    #[inline(always)]
    pub fn acquire(
        &mut self,
        ticket: &Ticket,
        device: Device,
        how: Use,
        confirmed: bool,
    ) -> Result<Option<Range<usize>>> {
        let key = Key::of(ticket, device);
        if !self
            .all
            .get(self.latest)
            .is_some_and(|latest| latest.key == key && !latest.released)
        {
            let Some(&index) = self.by_key.get(&key) else {
                return Ok(None);
            };
            self.latest = index;
        }
        let mapping = &mut self.all[self.latest];
        let board = &mapping.peer.board;
        if !mapping.ticket.names_same_memory(ticket) {
            return Err(ticket::altered());
        }
        if !board.is_exporter_alive() {
            return Err(peer::gone(ticket));
        }
        if board.is_unwatched() && !confirmed {
            return Ok(None);
        }
        if how != Use::Counted && !mapping.attachment.may_stay_idle() {
            return Err(Error::Unsupported(
                "pool memory cannot be held: it must be unmapped before its exporter frees it"
                    .into(),
            ));
        }
        let enters = how == Use::Counted && mapping.uses == 0;
        if enters {
            board.enter(ticket.backing);
        }
        if !board.is_current(ticket.backing, ticket.stamp) || !board.is_backed(ticket.backing) {
            if enters {
                board.leave(ticket.backing);
            }
            return Err(Error::StaleHandle);
        }
        self.idle -= usize::from(mapping.is_idle());
        match how {
            Use::Counted => mapping.uses += 1,
            Use::Held => *mapping.holds.get_or_insert(0) += 1,
            Use::Forever => _ = mapping.holds.get_or_insert(0),
        }
        Ok(Some(mapping.attachment.range.clone()))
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
                let mapping = Mapping {
                    key,
                    ticket: *ticket,
                    peer,
                    attachment,
                    uses: 0,
                    holds: None,
                    released: false,
                    shares_address,
                    queued: false,
                    used_since_queued: false,
                };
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
        acquired?.ok_or_else(|| peer::gone(ticket))
    }

    pub fn owe_unmaps(&mut self, base: usize, count: u64) {
        if count > 0 {
            *self.owed_unmaps.entry(base).or_default() += count;
        }
    }

    /// Ends one use of the mapping at `base`, and keeps at most `idle_cap` unused ones.
    #[inline(always)]
    pub fn unmap(&mut self, base: usize, idle_cap: usize) -> Result<()> {
        // These go first: a late unmap must not end the use of a newer mapping at that address.
        if let Some(owed) = self.owed_unmaps.get_mut(&base) {
            *owed -= 1;
            if *owed == 0 {
                self.owed_unmaps.remove(&base);
            }
            return Ok(());
        }
        let is_latest = |latest: &Mapping| {
            latest.attachment.range.start == base && !latest.shares_address && latest.is_used()
        };
        let index = match self.all.get(self.latest) {
            Some(latest) if is_latest(latest) => self.latest,
            _ => self.oldest_used_at(base)?,
        };
        let mapping = &mut self.all[index];
        if let Some(holds) = mapping.holds.as_mut().filter(|holds| **holds > 0) {
            *holds -= 1;
            return Ok(());
        }
        mapping.uses -= 1;
        if mapping.uses > 0 {
            return Ok(());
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
        Ok(())
    }

    fn oldest_used_at(&self, base: usize) -> Result<usize> {
        let mut indices = self.by_address.get(&base).into_iter().flatten().copied();
        let found = indices.find(|&index| self.all[index].is_used());
        found.ok_or_else(|| invalid!("{base:#x} is not the base of an IPC mapping in use"))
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
