//! Sums up one process's events, in memory that does not grow with their number.

use std::collections::BTreeMap;

use gpumem_trace_format::{Event, FreeDetail, Operation, Source};

use crate::costs::Costs;
use crate::forecast::Forecast;
use crate::savings::{PAGE, Savings};
use crate::verdict::{Calls, Staged, Verdict};

/// The levels, in bytes, of one kind of memory that `--cache` keeps, on one device.
#[derive(Default)]
struct Footprint {
    allocations: u64,
    /// What the program's live buffers would take without a cache.
    live: u64,
    /// What the driver has given for the live and the cached blocks.
    held: u64,
    peak: u64,
    peak_with_cache: u64,
    forecast: Forecast,
}

/// The driver gives whole pages to a buffer of over half a page.
fn bytes_taken(size: usize) -> u64 {
    let pages = size.checked_next_multiple_of(PAGE);
    pages.filter(|_| size > PAGE / 2).unwrap_or(size) as u64
}

impl Footprint {
    fn add(&mut self, event: &Event, is_caching: bool) {
        let (size, time) = (bytes_taken(event.size), event.nanoseconds);
        let needed = bytes_taken(event.requested);
        match event.operation {
            Operation::AllocateMiss | Operation::AllocateHit => {
                self.allocations += 1;
                self.live = self.live.saturating_add(needed);
                self.peak = self.peak.max(self.live);
            }
            Operation::Free | Operation::FreeToCache => {
                self.live = self.live.saturating_sub(needed)
            }
            _ => {}
        }
        match event.operation {
            Operation::AllocateMiss => self.held = self.held.saturating_add(size),
            Operation::Free | Operation::Release => self.held = self.held.saturating_sub(size),
            _ => {}
        }
        match event.operation {
            _ if is_caching => {}
            Operation::AllocateMiss => {
                self.forecast.allocate(size, time);
                self.forecast.make_room(self.live, self.peak);
            }
            Operation::Free if event.detail == FreeDetail::Ordinary => {
                self.forecast.free(size, time, self.live, self.peak)
            }
            _ => {}
        }
        let with_cache = self.held.saturating_add(self.forecast.kept_bytes);
        self.peak_with_cache = self.peak_with_cache.max(with_cache).max(self.peak);
    }
}

/// The running sums of one process's events.
#[derive(Default)]
pub struct Tally {
    is_caching: bool,
    costs: Costs,
    savings: Savings,
    calls: BTreeMap<Source, Calls>,
    staged: BTreeMap<Source, Staged>,
    /// The footprints by source and device. Pinned memory counts as that of device 0.
    footprints: BTreeMap<(Source, i32), Footprint>,
}

impl Tally {
    /// Starts an empty tally. `is_caching` says whether the process runs under `--cache`.
    pub fn new(is_caching: bool) -> Tally {
        Tally {
            is_caching,
            ..Tally::default()
        }
    }

    /// Counts the process's next event. `launches` is the number of kernels and graphs launched so far.
    pub fn add(&mut self, event: &Event, launches: u64) {
        let source = event.source.when_freed();
        if event.operation == Operation::Stage {
            let staged = Staged {
                buffers: 1,
                bytes: event.size as u64,
            };
            self.staged.entry(source).or_default().add(&staged);
            return;
        }
        let time_ns = self.costs.own_time(event, launches);
        let event = Event {
            nanoseconds: time_ns,
            ..*event
        };
        self.calls
            .entry(source)
            .or_default()
            .add(&Calls { calls: 1, time_ns });
        self.savings.add(&event);
        // An older release's trace does not say that it ran under `--cache`, but its hits show that.
        self.is_caching |= source == Source::Malloc && event.operation == Operation::AllocateHit;
        let device = match source {
            Source::Malloc | Source::Managed => event.device,
            Source::Pinned => 0,
            _ => return,
        };
        self.footprints
            .entry((source, device))
            .or_default()
            .add(&event, self.is_caching);
    }

    /// Records the end of a context, after the frees of its buffers. The caches give their blocks back
    /// then, so the forecast reuses none that was freed earlier.
    pub fn end_context(&mut self) {
        for footprint in self.footprints.values_mut() {
            footprint.forecast.empty();
        }
    }

    fn of(&self, source: Source) -> impl Iterator<Item = &Footprint> {
        let all = self
            .footprints
            .range((source, i32::MIN)..=(source, i32::MAX));
        all.map(|(_, footprint)| footprint)
    }

    fn sum(&self, source: Source, figure: fn(&Footprint) -> u64) -> u64 {
        self.of(source).map(figure).fold(0, u64::saturating_add)
    }

    /// Gives how far cached blocks raise the peak, on the device where they raise it most.
    fn cost_of_cache(&self, source: Source) -> u64 {
        let costs = self.of(source).map(|it| it.peak_with_cache - it.peak);
        costs.max().unwrap_or(0)
    }

    /// Gives a low estimate of what all of gpumem's caches saved, or `None` if no miss was timed.
    pub fn saved_nanoseconds(&self) -> Option<i64> {
        self.savings.nanoseconds()
    }

    /// Gives the time in IPC calls that `--cache` would save. A reused buffer stays open in its peers,
    /// so each hit saves its share of that time.
    fn forecast_for_sharing(&self) -> u64 {
        let time = self.calls.get(&Source::Ipc).map_or(0, |it| it.time_ns);
        let saved = u128::from(time) * u128::from(self.sum(Source::Malloc, |it| it.forecast.hits));
        (saved / u128::from(self.sum(Source::Malloc, |it| it.allocations).max(1))) as u64
    }

    /// Gives the verdict so far. `run_ns` is the time since CUDA started in the process. A tally sees
    /// no gaps or failures, so the caller sets `incomplete` and `out_of_memory`.
    pub fn verdict(&self, run_ns: u64) -> Verdict {
        let forecasts = self.footprints.values().map(|it| it.forecast.saved_ns);
        let would_save_ns = forecasts.fold(self.forecast_for_sharing(), u64::saturating_add);
        Verdict {
            processes: 1,
            run_ns,
            incomplete: false,
            out_of_memory: 0,
            cache: self.is_caching,
            allocators: by_name(&self.calls),
            staged: by_name(&self.staged),
            would_save_ns: if self.is_caching { 0 } else { would_save_ns },
            saved_ns: self.saved_nanoseconds(),
            reusable_managed_bytes: self.sum(Source::Managed, |it| it.forecast.hit_bytes),
            extra_device_bytes: self
                .cost_of_cache(Source::Malloc)
                .saturating_add(self.cost_of_cache(Source::Managed)),
            extra_pinned_bytes: self.cost_of_cache(Source::Pinned),
        }
    }
}

fn by_name<T: Clone>(figures: &BTreeMap<Source, T>) -> BTreeMap<String, T> {
    let named = figures
        .iter()
        .map(|(source, it)| (source.name().to_owned(), it.clone()));
    named.collect()
}
