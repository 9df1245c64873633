//! A cautious estimate of the time that the caches saved. A call that a cache served is credited
//! with the fastest like call that reached the driver in the same trace.

use std::collections::{BTreeMap, BTreeSet};

use gpumem_trace_format::{Event, Operation, Source};

pub(crate) const PAGE: usize = 2 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Call {
    Allocate,
    Free,
    Map,
}

#[derive(Default)]
struct Class {
    /// The time of the fastest of these calls that reached the driver.
    fastest_in_driver: Option<u64>,
    /// The number of driver calls that the caches avoided.
    avoided: i128,
    /// The time of the calls that the caches served.
    spent: i128,
}

/// One process's calls, counted by class.
#[derive(Default)]
pub struct Savings {
    /// The classes of like calls, by call, source, and the size's power of two.
    classes: BTreeMap<(Call, Source, u32), Class>,
    started_devices: BTreeSet<i32>,
}

/// Whether the event is of the first small block in a page. That block pays for the page, and the
/// page's other blocks are ten times cheaper.
fn pays_for_shared_page(event: &Event) -> bool {
    let shares_pages = matches!(
        event.source.when_freed(),
        Source::Malloc | Source::Managed | Source::Pinned
    );
    shares_pages && event.size <= PAGE / 2 && event.address.is_multiple_of(PAGE)
}

impl Savings {
    /// Counts an event, whose time must already be without its wait for kernels.
    pub fn add(&mut self, event: &Event) {
        let (call, cached) = match event.operation {
            Operation::AllocateMiss => (Call::Allocate, false),
            Operation::AllocateHit => (Call::Allocate, true),
            Operation::Free | Operation::Release => (Call::Free, false),
            Operation::FreeToCache => (Call::Free, true),
            Operation::MapMiss => (Call::Map, false),
            Operation::MapHit => (Call::Map, true),
            Operation::Export | Operation::Unmap | Operation::Stage | Operation::Other => return,
        };
        let key = (call, event.source.when_freed(), event.size.max(1).ilog2());
        let class = self.classes.entry(key).or_default();
        if cached {
            class.avoided += 1;
            class.spent += i128::from(event.nanoseconds);
            return;
        }
        if event.operation == Operation::Release {
            // The cache only put off this block's free, so it did not avoid one.
            class.avoided -= 1;
        }
        // A device's first call may include starting CUDA, which takes a thousand times longer.
        let is_first = self.started_devices.insert(event.device);
        if !is_first && event.nanoseconds > 0 && !pays_for_shared_page(event) {
            let fastest = class.fastest_in_driver.unwrap_or(u64::MAX);
            class.fastest_in_driver = Some(fastest.min(event.nanoseconds));
        }
    }

    /// Gives the fastest like call that reached the driver. A smaller block costs the driver no more, so
    /// the closest smaller size stands in for a size that has no such call.
    fn cost_in_driver(&self, call: Call, source: Source, size: u32) -> Option<u64> {
        let like = self.classes.range((call, source, 0)..=(call, source, size));
        like.rev().find_map(|(_, class)| class.fastest_in_driver)
    }

    /// Gives the time saved, which is negative if the caches were slower. Gives `None` if there were
    /// hits, but no timed miss to compare any of them with.
    pub fn nanoseconds(&self) -> Option<i64> {
        let (mut saved, mut any_hit, mut any_compared) = (0i128, false, false);
        for (&(call, source, size), class) in &self.classes {
            let cost = self.cost_in_driver(call, source, size);
            let has_hits = call != Call::Free && class.avoided > 0;
            any_hit |= has_hits;
            any_compared |= has_hits && cost.is_some();
            let gain = class.avoided.max(0) * i128::from(cost.unwrap_or(0)) - class.spent;
            // A slow free was waiting for the GPU, as the stock call would have.
            saved += if call == Call::Free {
                gain.max(0)
            } else {
                gain
            };
        }
        if any_hit && !any_compared {
            return None;
        }
        Some(saved.clamp(i64::MIN.into(), i64::MAX.into()) as i64)
    }
}
