//! The `cudaMalloc` cache's bookkeeping. It makes no driver call.

use std::cell::Cell;
use std::ops::Range;
use std::time::Duration;

use super::chunk::Chunk;
use crate::alloc::Usage;
use crate::alloc::shelf::Shelf;
use crate::chore::Next;
use crate::config::settings;
use crate::driver::{Context, Device};
use crate::intercept::fence::Stamp;
use crate::sync::{Map, new_map};

/// Without waiting, a loop that frees and allocates one size pays for a fence each time round.
/// After this many, it gets one more chunk to share the fences with, up to the depth below.
const FENCES_BEFORE_GROWING: u32 = 64;
const MAX_DEPTH: usize = 4;

struct Stock {
    device: Device,
    /// Those that have had chunks here.
    contexts: Vec<Context>,
    shelf: Shelf<Chunk>,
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

/// What came of offering an allocation to the cache.
pub enum Offer {
    /// The flag says that the background thread must be told.
    Kept(Chunk, bool),
    /// Older chunks must be released first.
    NeedsRoom,
    Declined,
}

pub struct Books {
    chunks: Map<usize, Owned>,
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
            chunks: new_map(),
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

    /// Gives the chunk as its last owner left it.
    #[inline]
    pub fn take(&mut self, context: Context, size: usize, requested: usize) -> Option<Chunk> {
        let mut shelves = self.stocks.iter_mut().map(|stock| &mut stock.shelf);
        let chunk = shelves.find_map(|shelf| shelf.take((context, size)))?;
        let owned = self.chunks.get_mut(&chunk.base)?;
        owned.chunk.requested = requested;
        owned.is_live = true;
        self.hits += 1;
        Some(chunk)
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
        self.chunks.insert(chunk.base, Owned { chunk, is_live });
        self.misses += 1;
    }

    pub fn has(&self, base: usize) -> bool {
        self.chunks.contains_key(&base)
    }

    pub fn disown(&mut self, base: usize) -> Option<Chunk> {
        self.chunks.get(&base).filter(|owned| owned.is_live)?;
        self.chunks.remove(&base).map(|owned| owned.chunk)
    }

    /// Shelves the live chunk at `base`. It displaces others only if they have somewhere to go.
    #[inline]
    pub fn offer(
        &mut self,
        base: usize,
        stamp: Option<Stamp>,
        displaced: Option<&mut Vec<Chunk>>,
    ) -> Offer {
        let Some(owned) = self.chunks.get_mut(&base).filter(|owned| owned.is_live) else {
            return Offer::Declined;
        };
        let chunk = owned.chunk;
        let has_place =
            |stock: &&mut Stock| stock.device == chunk.device && stock.shelf.can_hold(chunk.size);
        let Some(stock) = self.stocks.iter_mut().find(has_place) else {
            return Offer::Declined;
        };
        if displaced.is_none() && (stock.is_overdue || !stock.shelf.has_room_for(chunk.size)) {
            return Offer::NeedsRoom;
        }
        owned.is_live = false;
        let mut oldest = stock.shelf.put(chunk, stamp);
        let needs_round = !std::mem::replace(&mut stock.is_tended, true);
        if let Some(displaced) = displaced {
            if std::mem::take(&mut stock.is_overdue) {
                oldest.append(&mut stock.shelf.take_idle(settings().cache_idle));
            }
            *displaced = self.forget(oldest);
        }
        Offer::Kept(chunk, needs_round)
    }

    fn forget(&mut self, chunks: Vec<Chunk>) -> Vec<Chunk> {
        for chunk in &chunks {
            self.chunks.remove(&chunk.base);
        }
        chunks
    }

    /// The fence that could make a chunk of this size reusable, unless a new chunk is better.
    pub fn worth_a_fence(&mut self, context: Context, size: usize) -> Option<(Device, Stamp)> {
        let stock = self
            .stocks
            .iter()
            .find(|stock| stock.contexts.contains(&context))?;
        let wanted = stock.shelf.newest_stamp()?;
        let depth = stock.shelf.waiting_with((context, size), MAX_DEPTH);
        self.fences += u32::from((1..MAX_DEPTH).contains(&depth));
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
        let is_doomed = |_: &Chunk, age| age >= idle && count.replace(count.get() + 1) < at_most;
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
        let mut taken = Vec::new();
        for Stock { shelf, .. } in &mut self.stocks {
            taken.append(&mut shelf.take_clean(|chunk, _| doomed(chunk)));
            taken.append(&mut shelf.take_waiting(|chunk, _| doomed(chunk)));
        }
        self.forget(taken)
    }

    pub fn add_peer(&mut self, accessor: Context, device: Device) {
        if !self.peers.contains(&(accessor, device)) {
            self.peers.push((accessor, device));
        }
    }

    #[inline]
    pub fn peers_of(&self, device: Device) -> Vec<Context> {
        let reaching = self.peers.iter().filter(|(_, reached)| *reached == device);
        reaching.map(|&(context, _)| context).collect()
    }

    pub fn forget_context(&mut self, context: Context) {
        self.chunks
            .retain(|_, owned| owned.chunk.context != context);
        for stock in &mut self.stocks {
            stock.contexts.retain(|&other| other != context);
        }
        self.peers.retain(|&(accessor, _)| accessor != context);
    }

    fn chunks_that(&self, are_live: bool) -> impl Iterator<Item = &Chunk> {
        let chosen = self
            .chunks
            .values()
            .filter(move |owned| owned.is_live == are_live);
        chosen.map(|owned| &owned.chunk)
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
