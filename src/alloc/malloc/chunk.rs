//! One `cuMemAlloc` allocation that the cache made.

use std::ops::Range;

use crate::alloc::shelf::Item;
use crate::driver::loader::log_failed_release;
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Context, Device, pointer, sharing};
use crate::events::{Operation, Source, Timer};
use crate::{intercept, logging, registry};

#[derive(Debug, Clone, Copy)]
pub struct Chunk {
    pub base: usize,
    pub size: usize,
    pub context: Context,
    pub device: Device,
    pub buffer_id: Option<u64>,
}

impl Chunk {
    fn range(&self) -> Range<usize> {
        self.base..self.base + self.size
    }

    /// Writes to the trace and the debug log.
    #[inline]
    pub fn report(&self, timer: Timer, operation: Operation, requested: usize) {
        timer.record(
            operation,
            Source::Malloc,
            self.device,
            &self.range(),
            requested,
        );
        if super::policy().debug {
            let Chunk {
                base, size, device, ..
            } = self;
            let text = format_args!(
                "cudaMalloc cache: {operation:?} {base:#x} on {device}, {requested} of {size} bytes"
            );
            logging::write_line(log::Level::Debug, text);
        }
    }

    /// Waits for the context's work, as `cudaFree` does.
    pub fn release(self) {
        self.report(Timer::UNTIMED, Operation::Release, self.size);
        // Unwatched, a reset may have freed it, and the address may be somebody else's by now.
        if intercept::verify() || pointer::buffer_id(self.base) == Ok(self.buffer_id) {
            let _relaxed = RelaxedCapture::enter();
            log_failed_release(registry::departing(self.range(), || {
                sharing::free_own(self.base)
            }));
        }
    }
}

impl Item for Chunk {
    type Key = (Context, usize);

    #[inline]
    fn key(&self) -> Self::Key {
        (self.context, self.size)
    }

    #[inline]
    fn size(&self) -> usize {
        self.size
    }
}
