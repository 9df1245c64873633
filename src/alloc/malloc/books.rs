//! The `cudaMalloc` cache's bookkeeping. It makes no driver call.

use std::cell::Cell;
use std::ops::Range;
use std::time::Duration;

use slab::Slab;

use super::chunk::Chunk;
use crate::alloc::Usage;
use crate::alloc::shelf::{Item, Shelf};
use crate::chore::Next;
use crate::config::settings;
use crate::driver::{Context, Device};
use crate::intercept::fence::Stamp;
use crate::sync::{Map, new_map};

/// Without waiting, a loop that frees and allocates one size pays for a fence each time round.
/// After this many, it gets one more chunk to share the fences with, up to the depth below.
const FENCES_BEFORE_GROWING: u32 = 64;
const MAX_DEPTH: usize = 4;
/// Threads that each have a chunk may all free at once, so they grow only while this many fit.
const CROWD: usize = 32;

struct Stock {
    device: Device,
    /// Those that have had chunks here.
    contexts: Vec<Context>,
    shelf: Shelf<Shelved>,
    /// The background thread has been told that there is something to tend.
    is_tended: bool,
    /// The background thread cannot release idle chunks safely, so the next free does.
    is_overdue: bool,
}

struct Owned {
    chunk: Chunk,
    /// Otherwise it is on its device's shelf.
    is_live: bool,
}

/// Stands for a chunk on a shelf, since copying whole chunks would be much of a warm call's cost.
#[derive(Clone, Copy)]
struct Shelved {
    index: usize,
    context: Context,
    size: usize,
}

impl Item for Shelved {
    type Key = (Context, usize);

    #[inline]
    fn key(&self) -> Self::Key {
        (self.context, self.size)
    }

    #[inline]
    fn size(&self) -> usize {
        self.size
    }
}

/// What came of offering an allocation to the cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Offer {
    Kept,
    /// And the background thread must be told.
    KeptUntended,
    /// Older chunks must be released first.
    NeedsRoom,
    Declined,
}

pub struct Books {
    chunks: Slab<Owned>,
    by_base: Map<usize, usize>,
    stocks: Vec<Stock>,
    /// A context, and another device whose memory it can reach.
    peers: Vec<(Context, Device)>,
    fences: u32,
    hits: u64,
    misses: u64,
}

impl Books {
    pub const fn new() -> Books {
        Books {
            chunks: Slab::new(),
            by_base: new_map(),
            stocks: Vec::new(),
            peers: Vec::new(),
            fences: 0,
            hits: 0,
            misses: 0,
        }
    }

    #[inline]
    fn stock(&mut self, device: Device) -> Option<&mut Stock> {
        self.stocks.iter_mut().find(|stock| stock.device == device)
    }

    pub fn devices(&self) -> Vec<Device> {
        self.stocks.iter().map(|stock| stock.device).collect()
    }

    /// Gives a chunk's address, and the size that its last owner asked for.
    #[inline(always)]
    pub fn take(
        &mut self,
        context: Context,
        size: usize,
        requested: usize,
    ) -> Option<(usize, usize)> {
        for stock in &mut self.stocks {
            if let Some(shelved) = stock.shelf.take((context, size)) {
                let Owned { chunk, is_live } = &mut self.chunks[shelved.index];
                *is_live = true;
                self.hits += 1;
                return Some((
                    chunk.base,
                    std::mem::replace(&mut chunk.requested, requested),
                ));
            }
        }
        None
    }

    pub fn adopt(&mut self, chunk: Chunk, cap: usize) {
        if self.stock(chunk.device).is_none() {
            self.stocks.push(Stock {
                device: chunk.device,
                contexts: Vec::new(),
                shelf: Shelf::new(cap),
                is_tended: false,
                is_overdue: false,
            });
        }
        if let Some(Stock { contexts, .. }) = self.stock(chunk.device)
            && !contexts.contains(&chunk.context)
        {
            contexts.push(chunk.context);
        }
        let is_live = true;
        let index = self.chunks.insert(Owned { chunk, is_live });
        self.by_base.insert(chunk.base, index);
        self.misses += 1;
    }

    pub fn get(&self, base: usize) -> Option<Chunk> {
        Some(self.chunks[*self.by_base.get(&base)?].chunk)
    }

    #[inline(always)]
    pub fn owner_of_live(&self, base: usize) -> Option<(Context, Device)> {
        let Owned { chunk, is_live } = &self.chunks[*self.by_base.get(&base)?];
        is_live.then_some((chunk.context, chunk.device))
    }

    pub fn disown(&mut self, base: usize) -> Option<Chunk> {
        let index = *self.by_base.get(&base)?;
        self.chunks[index].is_live.then(|| self.remove(index))
    }

    /// Shelves the live chunk at `base`. It displaces others only if they have somewhere to go.
    #[inline(always)]
    pub fn offer(
        &mut self,
        base: usize,
        stamp: Option<Stamp>,
        displaced: Option<&mut Vec<Chunk>>,
    ) -> Offer {
        let Some(&index) = self.by_base.get(&base) else {
            return Offer::Declined;
        };
        let Owned { chunk, is_live } = &mut self.chunks[index];
        let (context, size) = (chunk.context, chunk.size);
        let has_place = |stock: &&mut Stock| {
            *is_live && stock.device == chunk.device && stock.shelf.can_hold(size)
        };
        let Some(stock) = self.stocks.iter_mut().find(has_place) else {
            return Offer::Declined;
        };
        if displaced.is_none() && (stock.is_overdue || !stock.shelf.has_room_for(size)) {
            return Offer::NeedsRoom;
        }
        *is_live = false;
        let mut oldest = stock.shelf.put(
            Shelved {
                index,
                context,
                size,
            },
            stamp,
        );
        let was_tended = std::mem::replace(&mut stock.is_tended, true);
        if let Some(displaced) = displaced {
            if std::mem::take(&mut stock.is_overdue) {
                oldest.append(&mut stock.shelf.take_idle(settings().cache_idle));
            }
            *displaced = self.forget(oldest);
        }
        if was_tended {
            Offer::Kept
        } else {
            Offer::KeptUntended
        }
    }

    fn remove(&mut self, index: usize) -> Chunk {
        let chunk = self.chunks.remove(index).chunk;
        self.by_base.remove(&chunk.base);
        chunk
    }

    fn forget(&mut self, taken: Vec<Shelved>) -> Vec<Chunk> {
        taken
            .iter()
            .map(|shelved| self.remove(shelved.index))
            .collect()
    }

    /// The fence that could make a chunk of this size reusable, unless a new chunk is better.
    pub fn worth_a_fence(
        &mut self,
        context: Context,
        size: usize,
        is_alone: bool,
    ) -> Option<(Device, Stamp)> {
        let stock = self
            .stocks
            .iter()
            .find(|stock| stock.contexts.contains(&context))?;
        let wanted = stock.shelf.newest_stamp()?;
        let depth = stock.shelf.waiting_with((context, size), MAX_DEPTH);
        self.fences += u32::from((1..MAX_DEPTH).contains(&depth));
        if !is_alone && !stock.shelf.has_room_for(size.saturating_mul(CROWD)) {
            self.fences = 0;
        }
        if self.fences > FENCES_BEFORE_GROWING {
            self.fences = 0;
            if stock.shelf.has_room_for(size) {
                return None;
            }
        }
        Some((stock.device, wanted))
    }

    pub fn promote(&mut self, device: Device, passed: Stamp) {
        if let Some(Stock { shelf, .. }) = self.stock(device) {
            while let Some(chunk) = shelf.check_out(Some(passed)) {
                shelf.check_in(chunk);
            }
        }
    }

    /// `Now` if a chunk has been idle for long enough.
    pub fn next_round(&mut self, device: Device, idle: Duration) -> Next {
        self.stock(device).map_or(Next::WhenRequested, |stock| {
            let next = stock.shelf.next_round(idle);
            stock.is_tended = next != Next::WhenRequested;
            next
        })
    }

    pub fn take_idle(&mut self, device: Device, idle: Duration, at_most: usize) -> Vec<Chunk> {
        let count = Cell::new(0);
        let is_doomed = |_: &Shelved, age| age >= idle && count.replace(count.get() + 1) < at_most;
        let taken = self
            .stock(device)
            .map(|stock| stock.shelf.take_clean(is_doomed));
        self.forget(taken.unwrap_or_default())
    }

    pub fn leave_to_next_free(&mut self, device: Device) {
        if let Some(stock) = self.stock(device) {
            stock.is_tended = false;
            stock.is_overdue = true;
        }
    }

    /// `doomed` must hold for all of a bin or none of it.
    pub fn take_all(&mut self, doomed: impl Fn(&Chunk) -> bool) -> Vec<Chunk> {
        let doomed = |shelved: &Shelved| doomed(&self.chunks[shelved.index].chunk);
        let mut taken = Vec::new();
        for Stock { shelf, .. } in &mut self.stocks {
            taken.append(&mut shelf.take_clean(|shelved, _| doomed(shelved)));
            taken.append(&mut shelf.take_waiting(|shelved, _| doomed(shelved)));
        }
        self.forget(taken)
    }

    pub fn add_peer(&mut self, accessor: Context, device: Device) {
        if !self.peers.contains(&(accessor, device)) {
            self.peers.push((accessor, device));
        }
    }

    pub fn peers_of(&self, device: Device) -> Vec<Context> {
        let reaching = self.peers.iter().filter(|(_, reached)| *reached == device);
        reaching.map(|&(context, _)| context).collect()
    }

    pub fn forget_context(&mut self, context: Context) {
        self.chunks
            .retain(|_, owned| owned.chunk.context != context);
        self.by_base.retain(|_, index| self.chunks.contains(*index));
        for stock in &mut self.stocks {
            stock.contexts.retain(|&other| other != context);
        }
        self.peers.retain(|&(accessor, _)| accessor != context);
    }

    fn chunks_that(&self, are_live: bool) -> impl Iterator<Item = &Chunk> {
        let chosen = self
            .chunks
            .iter()
            .filter(move |(_, owned)| owned.is_live == are_live);
        chosen.map(|(_, owned)| &owned.chunk)
    }

    pub fn cached_ranges(&self, device: Device) -> Vec<Range<usize>> {
        let cached = self
            .chunks_that(false)
            .filter(|chunk| chunk.device == device);
        cached.map(Chunk::range).collect()
    }

    pub fn usage(&self) -> Usage {
        let live = self
            .chunks_that(true)
            .map(|chunk| (chunk.size, chunk.requested));
        Usage::of_live(live, self.hits, self.misses)
            .with_cached(self.stocks.iter().map(|stock| stock.shelf.totals))
    }
}
