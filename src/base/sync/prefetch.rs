//! Asks for cache lines early. A prefetch is only a hint, so a stale or wild address changes no result.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

const LINE: usize = 64;

#[inline(always)]
fn line(address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch cannot fault, and the program cannot observe it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// Starts to bring the aligned pair of lines around `address` to this core, for writing.
#[inline(always)]
pub fn prefetch_pair(address: usize) {
    line(address);
    line(address ^ LINE);
}

#[inline(always)]
pub fn address_of<T>(value: &T) -> usize {
    std::ptr::from_ref(value).addr()
}

/// Starts to bring `value` to this core, for writing.
#[inline(always)]
pub fn prefetch<T>(value: &CachePadded<T>) {
    let start = address_of(value);
    (0..size_of::<T>().div_ceil(LINE)).for_each(|index| line(start + index * LINE));
}

/// The addresses to which a chain of pointers led the last time. Prefetching them brings the lines that
/// another core has written together, and not one after another.
pub struct PrefetchHints<const STEPS: usize>(CachePadded<[AtomicUsize; STEPS]>);

impl<const STEPS: usize> Default for PrefetchHints<STEPS> {
    fn default() -> Self {
        PrefetchHints(CachePadded::new([const { AtomicUsize::new(0) }; STEPS]))
    }
}

impl<const STEPS: usize> PrefetchHints<STEPS> {
    #[inline(always)]
    pub fn remember(&self, addresses: [usize; STEPS]) {
        for (step, address) in self.0.iter().zip(addresses) {
            step.store(address, Relaxed);
        }
    }

    #[inline(always)]
    pub fn prefetch(&self) {
        self.0
            .iter()
            .for_each(|step| prefetch_pair(step.load(Relaxed)));
    }
}
