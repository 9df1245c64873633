//! The device of each known context, read without a lock: asking the driver is slow for a warm path.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::base::error::Result;
use crate::driver::{Context, Device};

const INDEX_BITS: u32 = 7;
/// A context's handle is an address, so it fits in one word beside a device of this many bits.
const DEVICE_BITS: u32 = 8;

/// A hash table of handles and devices. A collision evicts the earlier context, so the driver is asked.
static PLACES: [AtomicUsize; 1 << INDEX_BITS] = [const { AtomicUsize::new(0) }; 1 << INDEX_BITS];

#[inline(always)]
fn place_of(context: Context) -> &'static AtomicUsize {
    &PLACES[context.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (usize::BITS - INDEX_BITS)]
}

#[inline(always)]
pub(super) fn recall(context: Context) -> Option<Device> {
    let word = place_of(context).load(Relaxed);
    (word >> DEVICE_BITS == context.0).then_some(Device(i32::from(word as u8)))
}

pub(super) fn remember(context: Context, device: Device) {
    if let (Some(handle), Ok(device)) = (
        context.0.checked_mul(1 << DEVICE_BITS),
        u8::try_from(device.0),
    ) {
        place_of(context).store(handle | usize::from(device), Relaxed);
    }
}

pub(super) fn forget(context: Context) {
    if recall(context).is_some() {
        place_of(context).store(0, Relaxed);
    }
}

/// Gives the device of `current`, this thread's context. Call this only while the interception is trusted.
#[inline(always)]
pub fn of(current: Context) -> Result<Device> {
    recall(current).map_or_else(Context::current_device, Ok)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_never_gets_anothers_device() {
        let pairs = || (1..1000).map(|number| (Context(number << 6), Device(number as i32 % 300)));
        for (context, device) in pairs() {
            remember(context, device);
            assert_eq!(recall(context), Some(device).filter(|_| device.0 < 256));
        }
        for (context, device) in pairs() {
            assert!(recall(context).is_none_or(|recalled| recalled == device));
            forget(context);
            assert_eq!(recall(context), None);
        }
    }
}
