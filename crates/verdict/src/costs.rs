//! Separates a free's own cost from its wait for the GPU, which no cache can save.
//!
//! A free waits for all earlier kernels, so the next free has nothing to wait for unless the program
//! has launched one since. Such frees show the cost, and the others are charged no more than they take.
//! Copies and host functions are not counted as launches, so a like allocation's time limits every charge.

use std::collections::BTreeMap;

use gpumem_trace_format::{Event, Operation, Source};

/// A free's own work takes about as long as its allocation's. It is charged at most this many times
/// that, and the margin.
const MOST_ALLOCATIONS_FOR_A_FREE: u64 = 4;
const MARGIN_NANOSECONDS: u64 = 20_000;

#[derive(Default)]
struct Class {
    last_allocation: u64,
    /// These two count only the frees that had no kernel to wait for.
    frees: u64,
    free_time: u64,
}

#[derive(Default)]
pub struct Costs {
    /// The key has the source, whether a cache took part, and the size's power of two.
    classes: BTreeMap<(Source, bool, u32), Class>,
    /// The device of the last free, and the launches that had come before it.
    last_wait: (i32, u64),
}

impl Costs {
    /// Gives the event's time without its wait for kernels. `launches` counts all so far.
    pub fn own_time(&mut self, event: &Event, launches: u64) -> u64 {
        use Operation::*;
        let (source, time) = (event.source.when_freed(), event.nanoseconds);
        let can_wait = !matches!(
            source,
            Source::Nccl | Source::Pool | Source::Vmm | Source::Gsan | Source::Graph
        );
        if !can_wait || time == 0 || matches!(event.operation, Release | Export | Stage | Other) {
            return time;
        }
        let is_cached = matches!(event.operation, AllocateHit | FreeToCache | MapHit);
        // The free of an array has no size.
        let size = if source == Source::Array {
            0
        } else {
            event.size
        };
        let key = (source, is_cached, size.max(1).ilog2());
        let class = self.classes.entry(key).or_default();
        if !matches!(event.operation, Free | FreeToCache | Unmap) {
            class.last_allocation = time;
            return time;
        }
        let most = class
            .last_allocation
            .saturating_mul(MOST_ALLOCATIONS_FOR_A_FREE);
        let (time, wait) = (
            time.min(most.saturating_add(MARGIN_NANOSECONDS)),
            (event.device, launches),
        );
        if std::mem::replace(&mut self.last_wait, wait) == wait || launches == 0 {
            class.frees += 1;
            class.free_time = class.free_time.saturating_add(time);
            return time;
        }
        let usual = class.free_time.checked_div(class.frees);
        time.min(usual.unwrap_or(class.last_allocation))
    }
}
