//! One `cuMemAlloc` allocation that the cache made, and its records in the registry.

use std::ops::Range;

use crate::driver::pointer::{self, Location};
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Context, Device, sharing};
use crate::events::{Operation, Source, Timer};
use crate::registry::{self, Buffer, Kind, State};
use crate::{intercept, logging};

#[derive(Debug, Clone, Copy)]
pub struct Chunk {
    pub base: usize,
    pub size: usize,
    /// By its present owner, or its last.
    pub requested: usize,
    pub context: Context,
    pub device: Device,
    /// 0 if the driver would not say.
    pub buffer_id: u64,
}

impl Chunk {
    pub fn range(&self) -> Range<usize> {
        self.base..self.base + self.size
    }

    fn padding(&self) -> Range<usize> {
        self.base + self.requested..self.base + self.size
    }

    fn insert(&self, range: Range<usize>, state: State) -> bool {
        let mut buffer = Buffer::new(range, Location::on(self.device), Kind::Plain);
        buffer.entry.state = state;
        registry::insert(&buffer.in_context(Some(self.context)))
    }

    /// Records the bytes that were asked for as a live buffer. False if the registry is full.
    pub fn record(&self) -> bool {
        // Otherwise a query just past the buffer's end would learn the whole chunk from the driver.
        if !self.padding().is_empty() {
            self.insert(self.padding(), State::Parked);
        }
        self.insert(self.base..self.base + self.requested, State::Live)
    }

    pub fn forget_padding(&self) {
        if !self.padding().is_empty() {
            registry::forget(self.padding());
        }
    }

    /// Writes to the trace and the debug log.
    pub fn report(&self, timer: Timer, operation: Operation) {
        let requested = match operation {
            Operation::Release => self.size,
            _ => self.requested,
        };
        let range = self.range();
        timer.record(operation, Source::Malloc, self.device, &range, requested);
        if super::policy().debug {
            self.log(operation);
        }
    }

    fn log(&self, operation: Operation) {
        let what = match operation {
            Operation::AllocateHit => "hit",
            Operation::AllocateMiss => "miss",
            Operation::FreeToCache => "keep",
            _ => "release",
        };
        let (base, requested, size) = (self.base, self.requested, self.size);
        debug_line(format_args!(
            "{what} {requested} of {size} bytes at {base:#x} on {}",
            self.device
        ));
    }

    /// Waits for the context's work, as `cudaFree` does.
    pub fn release(self) {
        self.report(Timer::UNTIMED, Operation::Release);
        // A reset that raced with us, or that we did not see, may have given the address to another.
        let is_ours = match pointer::buffer_id(self.base) {
            Ok(id) if self.buffer_id != 0 => id == Some(self.buffer_id),
            _ => intercept::verify(),
        };
        if !is_ours {
            return;
        }
        let _relaxed = RelaxedCapture::enter();
        let free = || sharing::free_own(self.base);
        // What fails twice is a failed context, which the program hears of from its own calls.
        if let Err(error) = registry::departing(self.range(), || free().or_else(|_| free())) {
            log::info!("could not release a cached cudaMalloc block: {error}");
        }
    }
}

pub fn debug_line(text: std::fmt::Arguments) {
    logging::write_line(log::Level::Debug, format_args!("cudaMalloc cache: {text}"));
}
