//! Writes what the allocators do to the trace. With tracing off, each call is one load.

use std::ops::Range;
use std::time::Instant;

use crate::driver::Device;
use crate::registry::Kind;
use crate::trace::{self, Event};
pub use crate::trace::{Operation, Source};

/// Times one operation, if it will be recorded.
#[derive(Clone, Copy)]
pub struct Timer(Option<Instant>);

impl Timer {
    pub const UNTIMED: Timer = Timer(None);

    #[inline]
    pub fn start() -> Timer {
        Timer(trace::is_on().then(Instant::now))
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
        if trace::is_on() {
            trace::record(Event {
                operation,
                source,
                device: device.0,
                address: held.start,
                size: held.len(),
                requested,
                nanoseconds: self.0.map_or(0, |start| start.elapsed().as_nanos() as u64),
            });
        }
    }
}

/// `None` for memory that traces leave out, or that its allocator records itself.
pub fn source_of(kind: Kind) -> Option<Source> {
    match kind {
        Kind::Plain => Some(Source::Malloc),
        Kind::Managed => Some(Source::Managed),
        Kind::Pooled => Some(Source::Pool),
        Kind::Vmm => Some(Source::Vmm),
        _ => None,
    }
}
