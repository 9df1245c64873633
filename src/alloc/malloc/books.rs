//! The `cudaMalloc` cache's bookkeeping. It makes no driver call.

use std::time::Duration;

use super::chunk::Chunk;
use crate::alloc::Usage;
use crate::alloc::shelf::Shelf;
use crate::chore::Next;
use crate::driver::{Context, Device};
use crate::intercept::fence::Stamp;
use crate::sync::{Map, new_map};

/// Without waiting, a loop that frees and allocates one size pays for a fence each time round.
/// After this many, it gets one more chunk to share the fences with, up to the depth below.
const FENCES_BEFORE_GROWING: u32 = 64;
const MAX_DEPTH: usize = 4;

struct Stock {
    device: Device,
    shelf: Shelf<Chunk>,
    /// The background thread has been told that there is something to tend.
    is_tended: bool,
}

pub struct Books {
    /// Every chunk, with the size that was asked for while it is live.
    chunks: Map<usize, (Chunk, Option<usize>)>,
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

    #[inline]
    pub fn take(&mut self, context: Context, size: usize, requested: usize) -> Option<Chunk> {
        let chunk = self
            .stocks
            .iter_mut()
            .find_map(|stock| stock.shelf.take((context, size)))?;
        self.chunks.insert(chunk.base, (chunk, Some(requested)));
        self.hits += 1;
        Some(chunk)
    }

    pub fn adopt(&mut self, chunk: Chunk, requested: usize, cap: usize) {
        if self.stock(chunk.device).is_none() {
            self.stocks.push(Stock {
                device: chunk.device,
                shelf: Shelf::new(cap),
                is_tended: false,
            });
        }
        self.chunks.insert(chunk.base, (chunk, Some(requested)));
        self.misses += 1;
    }

    #[inline]
    pub fn live(&self, base: usize) -> Option<(Chunk, usize)> {
        let &(chunk, requested) = self.chunks.get(&base)?;
        Some((chunk, requested?))
    }

    pub fn has(&self, base: usize) -> bool {
        self.chunks.contains_key(&base)
    }

    pub fn disown(&mut self, base: usize) {
        if self.live(base).is_some() {
            self.chunks.remove(&base);
        }
    }

    #[inline]
    pub fn can_hold(&mut self, chunk: &Chunk) -> bool {
        self.stock(chunk.device)
            .is_some_and(|stock| stock.shelf.can_hold(chunk.size))
    }

    /// Gives the chunks that it displaces, and whether the background thread must be told.
    #[inline]
    pub fn keep(&mut self, chunk: Chunk, stamp: Option<Stamp>) -> (Vec<Chunk>, bool) {
        self.chunks.insert(chunk.base, (chunk, None));
        let Some(stock) = self.stock(chunk.device) else {
            return (self.forget(vec![chunk]), false);
        };
        let displaced = stock.shelf.put(chunk, stamp);
        let needs_round = !std::mem::replace(&mut stock.is_tended, true);
        (self.forget(displaced), needs_round)
    }

    #[inline]
    fn forget(&mut self, chunks: Vec<Chunk>) -> Vec<Chunk> {
        for chunk in &chunks {
            self.chunks.remove(&chunk.base);
        }
        chunks
    }

    /// The fence that would make a waiting chunk of this size reusable, unless a new one is better.
    pub fn worth_a_fence(&mut self, context: Context, size: usize) -> Option<(Device, Stamp)> {
        let (stock, depth) = self.stocks.iter().find_map(|stock| {
            let depth = stock.shelf.waiting_with((context, size), MAX_DEPTH);
            (depth > 0).then_some((stock, depth))
        })?;
        self.fences += u32::from(depth < MAX_DEPTH);
        if self.fences > FENCES_BEFORE_GROWING {
            self.fences = 0;
            if stock.shelf.has_room_for(size) {
                return None;
            }
        }
        Some((stock.device, stock.shelf.newest_stamp()?))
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

    pub fn take_idle(&mut self, device: Device, idle: Duration) -> Vec<Chunk> {
        let taken = self.stock(device).map(|stock| stock.shelf.take_idle(idle));
        self.forget(taken.unwrap_or_default())
    }

    pub fn take_waiting(&mut self, device: Device) -> Vec<Chunk> {
        let taken = self
            .stock(device)
            .map(|stock| stock.shelf.take_waiting(|_, _| true));
        self.forget(taken.unwrap_or_default())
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
        self.chunks.retain(|_, (chunk, _)| chunk.context != context);
        self.peers.retain(|&(accessor, _)| accessor != context);
    }

    pub fn cached_bytes(&mut self, device: Device) -> usize {
        self.stock(device)
            .map_or(0, |stock| stock.shelf.totals.bytes)
    }

    pub fn usage(&self) -> Usage {
        let live = self
            .chunks
            .values()
            .filter_map(|&(chunk, requested)| Some((chunk.size, requested?)));
        Usage::of_live(live, self.hits, self.misses)
            .with_cached(self.stocks.iter().map(|stock| stock.shelf.totals))
    }
}
