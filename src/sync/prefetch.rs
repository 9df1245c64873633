//! Asking for cache lines early. These are hints: a stale or wild address changes no result.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Apart;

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

#[inline(always)]
pub fn address_of<T>(value: &T) -> usize {
    std::ptr::from_ref(value).addr()
}

/// Starts to bring `value` to this core, for writing.
#[inline(always)]
pub fn prefetch<T>(value: &Apart<T>) {
    let start = address_of(value);
    (start..start + size_of::<T>()).step_by(LINE).for_each(line);
}

/// Where a chain of pointers led the last time. Lines that another core has written then come
/// together, and not one after another.
pub struct Trail<const STEPS: usize>(Apart<[AtomicUsize; STEPS]>);

impl<const STEPS: usize> Default for Trail<STEPS> {
    fn default() -> Self {
        Trail(Apart([const { AtomicUsize::new(0) }; STEPS]))
    }
}

impl<const STEPS: usize> Trail<STEPS> {
    #[inline(always)]
    pub fn remember(&self, addresses: [usize; STEPS]) {
        for (step, address) in self.0.iter().zip(addresses) {
            step.store(address, Relaxed);
        }
    }

    #[inline(always)]
    pub fn prefetch(&self) {
        self.0.iter().for_each(|step| line(step.load(Relaxed)));
    }
}
