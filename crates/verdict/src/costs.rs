//! Separates a free's own cost from its wait for the GPU, which no cache can save.
//!
//! A free waits for all earlier kernels, so the next free has nothing to wait for unless the program
//! has launched one since. Such frees show the cost, and the others are charged no more than they take.

use std::collections::BTreeMap;

use gpumem_trace_format::{Event, Operation, Source};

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
    launches_at_last_wait: u64,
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
        let key = (source, is_cached, event.size.max(1).ilog2());
        let class = self.classes.entry(key).or_default();
        if !matches!(event.operation, Free | FreeToCache | Unmap) {
            class.last_allocation = time;
            return time;
        }
        if std::mem::replace(&mut self.launches_at_last_wait, launches) == launches {
            class.frees += 1;
            class.free_time = class.free_time.saturating_add(time);
            return time;
        }
        let usual = class.free_time.checked_div(class.frees);
        time.min(usual.unwrap_or(class.last_allocation))
    }
}
