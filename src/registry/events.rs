//! Writes what the allocators do to the trace and the summary. With both off, each call is one load.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::base::trace::{self, Event};
pub use crate::base::trace::{FreeDetail, Operation, Source};
use crate::driver::Device;

/// Times one operation, if it will be recorded.
#[derive(Clone, Copy)]
pub struct Timer(Option<Instant>);

impl Timer {
    pub const UNTIMED: Timer = Timer(None);

    #[inline]
    pub fn start() -> Timer {
        Timer(trace::wants_events().then(Instant::now))
    }

    /// Also takes the caller's stack, for the allocation that this thread records next.
    #[inline]
    pub fn start_allocation() -> Timer {
        Timer(trace::wants_events().then(|| {
            trace::note_caller();
            Instant::now()
        }))
    }

    #[inline]
    pub fn record(
        self,
        operation: Operation,
        source: Source,
        device: Device,
        held: &Range<usize>,
        requested: usize,
    ) {
        if trace::wants_events() {
            self.finish(event(operation, source, device, held), requested, 0);
        }
    }

    /// Records the program's `cuMemMap` of `handle`, by which a report counts the memory only once.
    pub fn record_mapping(self, device: Device, held: &Range<usize>, handle: u64) {
        let mapping = event(Operation::AllocateMiss, Source::Vmm, device, held);
        self.finish(mapping, held.len(), handle);
    }

    fn finish(self, mut event: Event, requested: usize, handle: u64) {
        event.nanoseconds = self.0.map_or(0, |start| start.elapsed().as_nanos() as u64);
        (event.requested, event.handle) = (requested, handle);
        trace::record(event);
    }
}

fn event(operation: Operation, source: Source, device: Device, held: &Range<usize>) -> Event {
    Event {
        operation,
        source,
        device: device.0,
        address: held.start,
        size: held.len(),
        requested: held.len(),
        nanoseconds: 0,
        stack: 0,
        handle: 0,
        detail: FreeDetail::Ordinary,
    }
}

/// Announces memory that this thread's next [`time_frees`] gives back to the driver.
#[inline]
pub fn begin_free(
    operation: Operation,
    source: Source,
    device: Device,
    held: &Range<usize>,
    detail: FreeDetail,
) {
    if trace::wants_events() {
        let event = event(operation, source, device, held);
        trace::begin_free(Event { detail, ..event });
    }
}

/// Records the frees that this thread has begun, where it does not call the driver.
#[inline]
pub fn end_frees_untimed() {
    if trace::wants_events() {
        trace::end_frees(Some(Duration::ZERO));
    }
}

/// Runs `release`, and records the frees that this thread has begun unless it fails.
#[inline(always)]
pub fn time_frees<E>(release: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
    let timer = Timer::start();
    let outcome = release();
    if let Some(start) = timer.0 {
        trace::end_frees(outcome.is_ok().then(|| start.elapsed()));
    }
    outcome
}

/// Runs an allocator's call that makes and ends no buffer of its own, and records its time.
#[inline(always)]
pub fn time_call<T>(source: Source, call: impl FnOnce() -> T) -> T {
    let timer = Timer::start();
    let outcome = call();
    timer.record(Operation::Other, source, Device(-1), &(0..0), 0);
    outcome
}
