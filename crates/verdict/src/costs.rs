//! Separates a free's own cost from its wait for the GPU, which no cache can save.
//!
//! A free waits for all earlier kernels, so the next free has nothing to wait for unless the program
//! has launched one since. Such frees show the cost, and the others are charged no more than they take.
//! Copies and host functions are not counted as launches, so a like allocation's time limits every charge.

use std::collections::BTreeMap;

use gpumem_trace_format::{Event, Operation, Source};

/// A free's own work takes about as long as its allocation's, so a free is charged at most this many
/// times a like allocation, plus [`MARGIN_NANOSECONDS`].
const MOST_ALLOCATIONS_FOR_A_FREE: u64 = 4;
const MARGIN_NANOSECONDS: u64 = 20_000;

/// Like calls have the same source, agree in whether a cache took part, and have sizes in the same power of two.
type ClassKey = (Source, bool, u32);

/// The times of one class of like calls, in nanoseconds.
#[derive(Default)]
struct Class {
    last_allocation: u64,
    /// The number of frees that had no kernel to wait for.
    frees: u64,
    /// The total time of those frees.
    free_time: u64,
}

/// What one process's calls have cost so far, by which its next free is judged.
#[derive(Default)]
pub struct Costs {
    classes: BTreeMap<ClassKey, Class>,
    /// The device of the last free, and the number of launches before that free.
    last_free: (i32, u64),
}

/// Whether a free of this memory waits for the GPU's earlier work.
fn can_wait(source: Source) -> bool {
    !matches!(
        source,
        Source::Nccl | Source::Pool | Source::Vmm | Source::Gsan | Source::Graph
    )
}

fn class_of(event: &Event) -> ClassKey {
    use Operation::*;
    let source = event.source.when_freed();
    let is_cached = matches!(event.operation, AllocateHit | FreeToCache | MapHit);
    // The free of an array has no size, so all arrays are in one class.
    let size = if source == Source::Array {
        0
    } else {
        event.size
    };
    (source, is_cached, size.max(1).ilog2())
}

impl Costs {
    /// Gives the event's time in nanoseconds, without its wait for kernels. `launches` is the number of
    /// launches so far. Events must come in the order in which they happened.
    pub fn own_time(&mut self, event: &Event, launches: u64) -> u64 {
        use Operation::*;
        if !can_wait(event.source) || event.nanoseconds == 0 {
            return event.nanoseconds;
        }
        match event.operation {
            Free | FreeToCache | Unmap => return self.charge_free(event, launches),
            AllocateMiss | AllocateHit | MapMiss | MapHit => {
                let class = self.classes.entry(class_of(event)).or_default();
                class.last_allocation = event.nanoseconds;
            }
            Release | Export | Stage | Other => {}
        }
        event.nanoseconds
    }

    fn charge_free(&mut self, event: &Event, launches: u64) -> u64 {
        let class = self.classes.entry(class_of(event)).or_default();
        let limit = class
            .last_allocation
            .saturating_mul(MOST_ALLOCATIONS_FOR_A_FREE)
            .saturating_add(MARGIN_NANOSECONDS);
        let time = event.nanoseconds.min(limit);
        let may_have_waited = launches > 0 && self.last_free != (event.device, launches);
        self.last_free = (event.device, launches);
        if may_have_waited {
            let usual = class.free_time.checked_div(class.frees);
            return time.min(usual.unwrap_or(class.last_allocation));
        }
        class.frees += 1;
        class.free_time = class.free_time.saturating_add(time);
        time
    }
}
