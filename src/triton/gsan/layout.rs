//! Where Triton's instrumented kernels look for things. A new Triton is a new row in [`LAYOUTS`].

use std::ops::Range;

use crate::base::error::{Error, Result};

pub const MAX_DEVICES: usize = 32;
/// A sanitizer "thread" is one SM of one device.
pub const MAX_THREADS: usize = 4096;
/// The distance in bytes from one rank's state to the next.
pub const STATE_STRIDE: usize = 1 << 30;
pub const GLOBALS_SIZE: usize = MAX_DEVICES * STATE_STRIDE;
pub const GLOBAL_STATE_SIZE: usize = 32;
pub const VECTOR_CLOCK_OFFSET: usize = 30;
const THREAD_STATE_SIZE: usize = 32;
const THREAD_STATE_ALIGNMENT: usize = 8;
const EPOCH_SIZE: usize = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Pool {
    Normal,
    WriteOnce,
}

/// A pool's place in the reservation.
#[derive(Debug, PartialEq, Eq)]
pub struct PoolLayout {
    pub real_offset: usize,
    pub capacity: usize,
    pub shadow_offset: usize,
    pub cell_size: usize,
    /// The real bytes that one shadow cell watches.
    pub bytes_per_cell: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Layout {
    /// Triton's major and minor version.
    pub release: &'static str,
    /// The size of the reservation, which is also its alignment.
    pub reserve_size: usize,
    /// The pools that this release has, indexed by [`Pool`].
    pub pools: &'static [PoolLayout],
}

const NORMAL: PoolLayout = PoolLayout {
    real_offset: 1 << 39,
    capacity: 64 << 30,
    shadow_offset: 0,
    cell_size: 24,
    bytes_per_cell: 4,
};

const WRITE_ONCE: PoolLayout = PoolLayout {
    real_offset: (1 << 40) + (1 << 39),
    capacity: 128 << 30,
    shadow_offset: 1 << 40,
    cell_size: 4,
    bytes_per_cell: 1,
};

/// The known releases of Triton. The first is the default.
pub static LAYOUTS: [Layout; 2] = [
    Layout {
        release: "3.8",
        reserve_size: 1 << 40,
        pools: &[NORMAL],
    },
    Layout {
        release: "3.9",
        reserve_size: 1 << 41,
        pools: &[NORMAL, WRITE_ONCE],
    },
];

impl Layout {
    /// Gives the layout for a version such as `3.8`, `3.8.1` or `3.9.0+git1234`.
    pub fn of_triton(version: &str) -> Result<&'static Layout> {
        let describes = |layout: &&Layout| {
            let rest = version.strip_prefix(layout.release);
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        LAYOUTS.iter().find(describes).ok_or_else(|| {
            let known = LAYOUTS.each_ref().map(|layout| layout.release).join(", ");
            Error::Unsupported(format!(
                "GSan's layout in Triton {version} is unknown; the known releases are {known}"
            ))
        })
    }

    pub fn pool(&self, pool: Pool) -> Result<&'static PoolLayout> {
        self.pools.get(pool as usize).ok_or_else(|| {
            Error::Unsupported(format!("Triton {} has no write-once pool", self.release))
        })
    }
}

impl PoolLayout {
    /// The real and shadow addresses of the bytes at `offsets` in this pool.
    pub fn place(&self, reserve_base: usize, offsets: Range<usize>) -> [Range<usize>; 2] {
        let real = |offset| reserve_base + self.real_offset + offset;
        let shadow = |offset: usize| {
            reserve_base + self.shadow_offset + offset / self.bytes_per_cell * self.cell_size
        };
        [
            real(offsets.start)..real(offsets.end),
            shadow(offsets.start)..shadow(offsets.end),
        ]
    }
}

/// The shape of each rank's state: a `GlobalState`, then one record for each SM.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StateShape {
    pub sms: u16,
    pub devices: u16,
    pub clock_buffer_size: u16,
}

impl StateShape {
    pub fn new(sms: i32, devices: usize, clock_buffer_size: u16) -> Result<StateShape> {
        let sms = usize::try_from(sms).unwrap_or(0);
        let threads = sms * devices;
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Limit(format!(
                "{devices} devices of {sms} SMs make {threads} threads, and GSan holds 1 to \
                 {MAX_THREADS}"
            )));
        }
        let shape = StateShape {
            sms: sms as u16,
            devices: devices as u16,
            clock_buffer_size,
        };
        if shape.size() > STATE_STRIDE {
            let room = (STATE_STRIDE - GLOBAL_STATE_SIZE) / sms;
            let record = room - room % THREAD_STATE_ALIGNMENT;
            let largest = (record - THREAD_STATE_SIZE) / (EPOCH_SIZE * threads) - 1;
            return Err(Error::Limit(format!(
                "a clock buffer of {clock_buffer_size} does not fit in a device's 1 GiB of GSan \
                 state; with {threads} threads the largest is {largest}"
            )));
        }
        Ok(shape)
    }

    pub fn threads(self) -> u16 {
        self.sms * self.devices
    }

    pub fn record_size(self) -> usize {
        let clocks = 1 + usize::from(self.clock_buffer_size);
        let size = THREAD_STATE_SIZE + EPOCH_SIZE * usize::from(self.threads()) * clocks;
        size.next_multiple_of(THREAD_STATE_ALIGNMENT)
    }

    pub fn size(self) -> usize {
        GLOBAL_STATE_SIZE + usize::from(self.sms) * self.record_size()
    }

    /// The bytes of a `GlobalState`, less its trailing padding.
    pub fn global_state(self, reserve_base: usize, globals_base: usize, seed: u32) -> Vec<u8> {
        let counts = [
            self.sms,
            self.devices,
            self.threads(),
            self.clock_buffer_size,
        ];
        let mut bytes = Vec::with_capacity(GLOBAL_STATE_SIZE);
        bytes.extend((reserve_base as u64).to_le_bytes());
        bytes.extend((globals_base as u64).to_le_bytes());
        bytes.extend(seed.to_le_bytes());
        bytes.extend(counts.into_iter().flat_map(u16::to_le_bytes));
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_release_is_matched_whole() {
        let release = |version| Layout::of_triton(version).map(|layout| layout.release).ok();
        assert_eq!(release("3.8"), Some("3.8"));
        assert_eq!(release("3.9.0+git1234"), Some("3.9"));
        for unknown in ["3.80.0", "3.10.0", "3.7.1", "13.8.0", "3", ""] {
            assert_eq!(release(unknown), None, "{unknown}");
        }
    }

    #[test]
    fn full_pools_stay_apart_and_inside_the_reservation() {
        for layout in &LAYOUTS {
            let places = layout
                .pools
                .iter()
                .map(|pool| pool.place(0, 0..pool.capacity));
            let mut ranges: Vec<_> = places.flatten().collect();
            ranges.sort_by_key(|range| range.start);
            assert!(ranges.windows(2).all(|pair| pair[0].end <= pair[1].start));
            assert!(ranges.iter().all(|range| range.end <= layout.reserve_size));
        }
    }

    #[test]
    fn the_clock_buffer_that_a_refusal_suggests_is_the_largest() {
        for (sms, devices) in [(132, 1), (132, 31), (128, 32), (147, 7)] {
            let refusal = StateShape::new(sms, devices, u16::MAX).unwrap_err();
            let text = refusal.to_string();
            let largest: u16 = text.rsplit(' ').next().unwrap().parse().unwrap();
            assert!(StateShape::new(sms, devices, largest).is_ok());
            assert!(StateShape::new(sms, devices, largest + 1).is_err());
        }
    }
}
