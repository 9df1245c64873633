//! The allocators, and how their caches give way when memory is short.

pub mod blocks;
pub mod heap;
pub mod malloc;
pub mod nccl;
pub mod plain;
pub mod segment;
pub mod shadow_pool;
mod shelf;
pub mod space;
pub mod spare;

use std::time::{Duration, Instant};

use crate::driver::Device;
use crate::error::Result;
use crate::ipc::{exports, imports};

/// How long a flush waits for the work that came before a cached block's free.
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);
/// How long peers get to let go of released memory before an allocation fails for want of it.
const PEER_PATIENCE: Duration = Duration::from_millis(250);

/// Gives back everything that the caches hold on the chosen devices.
pub fn flush(chosen: impl Fn(Device) -> bool) {
    blocks::flush(&chosen, Instant::now() + FLUSH_PATIENCE);
    malloc::flush(&chosen);
    spare::flush(&chosen);
}

/// Bytes that a flush would give back.
pub fn cached_bytes(device: Device) -> usize {
    blocks::cached_bytes(device) + malloc::cached_bytes(device) + spare::cached_bytes(device)
}

/// Runs `allocate`, and again after making room if the device was full.
#[inline]
pub fn make_room<T>(mut allocate: impl FnMut() -> Result<T>) -> Result<T> {
    match allocate() {
        Err(error) if error.is_out_of_memory() => retry_with_room(allocate),
        outcome => outcome,
    }
}

/// For an allocation that has just failed for want of memory.
#[cold]
pub fn retry_with_room<T>(mut allocate: impl FnMut() -> Result<T>) -> Result<T> {
    flush(|_| true);
    imports::close_released();
    let peers_are_done_by = exports::last_shared_release().map(|told| told + PEER_PATIENCE);
    loop {
        let is_last_try = peers_are_done_by.is_none_or(|deadline| Instant::now() >= deadline);
        match allocate() {
            Err(error) if error.is_out_of_memory() && !is_last_try => {
                std::thread::sleep(Duration::from_millis(2))
            }
            outcome => return outcome,
        }
    }
}

fn wait_until(deadline: Instant, mut is_done: impl FnMut() -> bool) {
    while !is_done() && Instant::now() < deadline {
        std::thread::sleep(Duration::from_micros(50));
    }
}

/// One allocator's statistics.
#[derive(Debug, Clone, Copy, Default)]
pub struct Usage {
    pub live_blocks: u64,
    pub live_bytes: u64,
    pub rounding_waste_bytes: u64,
    pub cached_blocks: u64,
    pub cached_bytes: u64,
    pub pending_bytes: u64,
    pub hits: u64,
    pub misses: u64,
}

impl Usage {
    /// From each live block's size as held and as requested.
    fn of_live(sizes: impl Iterator<Item = (usize, usize)>, hits: u64, misses: u64) -> Usage {
        let mut usage = Usage {
            hits,
            misses,
            ..Usage::default()
        };
        for (held, requested) in sizes {
            usage.live_blocks += 1;
            usage.live_bytes += held as u64;
            usage.rounding_waste_bytes += (held - requested) as u64;
        }
        usage
    }

    fn with_cached(mut self, shelves: impl Iterator<Item = shelf::Totals>) -> Usage {
        for totals in shelves {
            self.cached_blocks += totals.items as u64;
            self.cached_bytes += totals.bytes as u64;
            self.pending_bytes += totals.pending_bytes as u64;
        }
        self
    }
}
