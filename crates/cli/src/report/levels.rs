//! The level of one place's memory as its blocks come and go, with its peaks and its chart.

use serde::Serialize;

use super::holders::{AccountIndex, PeakCount, Place};
use super::pages::Pages;
use super::stacks::SiteIndex;
use super::timeline::{Allocation, Level, Timeline};
use super::totals::{Known, Totals};
use crate::format::Source;

/// A buffer that is in use, or that the program has freed and a cache keeps.
#[derive(Clone, Copy)]
pub struct Block {
    /// The size in bytes, after rounding.
    pub size: u64,
    /// The part of `size` that rounding added.
    pub waste: u64,
    /// The time of the allocation.
    pub since: u64,
    pub place: Place,
    pub source: Source,
    pub cached: bool,
    /// The account that the block counts in while it is in use.
    pub account: AccountIndex,
    pub site: SiteIndex,
}

/// The level and the peaks of one place. The fields that are not skipped are part of `--json`.
#[derive(Debug, Default, Serialize)]
pub struct DeviceFigures {
    pub device: i32,
    pub peak_in_use_bytes: u64,
    pub peak_time_ns: u64,
    /// The peak of the buffers in use together with the cached blocks.
    pub peak_held_bytes: u64,
    pub peak_rounding_waste_bytes: u64,
    /// The peak of the rounding waste together with what the driver's pages add.
    pub peak_waste_with_pages_bytes: u64,
    /// What is in use now, and after the replay what was never freed.
    pub unfreed_bytes: u64,
    pub unfreed_blocks: u64,
    pub cached_bytes: u64,
    /// The driver's highest reading; `None` if the trace has no reading of the device.
    pub totals: Option<Totals>,
    /// The memory that no call explains, if it was still growing when the trace ended.
    pub growing_unexplained_bytes: Option<u64>,
    #[serde(skip)]
    pub peaks: PeakCount,
    #[serde(skip)]
    pub timeline: Timeline,
    #[serde(skip)]
    rounding_waste: u64,
    #[serde(skip)]
    pages: Pages,
    #[serde(skip)]
    managed_in_use: u64,
    #[serde(skip)]
    managed_cached: u64,
    #[serde(skip)]
    in_graphs: u64,
    #[serde(skip)]
    in_pools: u64,
}

impl Block {
    /// Gives the size that the program asked for.
    pub fn requested(&self) -> u64 {
        self.size - self.waste
    }
}

impl DeviceFigures {
    pub fn new(device: i32) -> DeviceFigures {
        DeviceFigures {
            device,
            ..DeviceFigures::default()
        }
    }

    /// Applies `change` to each sum that `block` is a part of.
    fn change(&mut self, block: &Block, change: impl Fn(&mut u64, u64)) {
        if block.cached {
            change(&mut self.cached_bytes, block.size);
        } else {
            change(&mut self.unfreed_bytes, block.size);
            change(&mut self.unfreed_blocks, 1);
            change(&mut self.rounding_waste, block.waste);
        }
        match block.source {
            Source::Managed if block.cached => change(&mut self.managed_cached, block.size),
            Source::Managed => change(&mut self.managed_in_use, block.size),
            Source::Graph if !block.cached => change(&mut self.in_graphs, block.size),
            Source::Pool => change(&mut self.in_pools, block.size),
            _ => {}
        }
    }

    /// Counts a new block. The peaks change only at the next [`Self::sample`].
    pub fn add(&mut self, address: usize, block: &Block) {
        self.change(block, |sum, part| *sum += part);
        if block.source.when_freed() == Source::Malloc {
            self.pages.add(address as u64, block.size);
        }
    }

    /// Takes away a block, which must be as it was when it was added.
    pub fn subtract(&mut self, address: usize, block: &Block) {
        self.change(block, |sum, part| *sum -= part);
        if block.source.when_freed() == Source::Malloc {
            self.pages.remove(address as u64, block.size);
        }
    }

    /// Tells the chart that a block which was in use has lived until `time`.
    pub fn note_life(&mut self, block: &Block, time: u64, is_unfreed: bool) {
        let nanoseconds = time - block.since;
        let weight = u128::from(block.size) * u128::from(nanoseconds.max(1));
        let allocation = Allocation {
            is_unfreed,
            weight,
            nanoseconds,
            site: block.site,
        };
        self.timeline.allocated(block.since, allocation);
    }

    /// Records the current level in the peaks and the chart, and gives that level.
    pub fn sample(&mut self, time: u64) -> Level {
        let level = Level {
            in_use: self.unfreed_bytes,
            held: self.unfreed_bytes + self.cached_bytes,
        };
        if level.in_use > self.peak_in_use_bytes {
            (self.peak_in_use_bytes, self.peak_time_ns) = (level.in_use, time);
            self.peaks += 1;
        }
        self.peak_held_bytes = self.peak_held_bytes.max(level.held);
        self.peak_rounding_waste_bytes = self.peak_rounding_waste_bytes.max(self.rounding_waste);
        let with_pages = self.rounding_waste + self.pages.waste;
        self.peak_waste_with_pages_bytes = self.peak_waste_with_pages_bytes.max(with_pages);
        self.timeline.set(time, level);
        level
    }

    /// Gives what the trace explains of the driver's figure. That leaves out managed memory, which the
    /// driver counts for no process.
    pub fn known(&self, pool_calls: u64) -> Known {
        Known {
            buffers: self.unfreed_bytes - self.managed_in_use,
            cached: self.cached_bytes - self.managed_cached,
            page_waste: self.pages.waste,
            in_graphs: self.in_graphs,
            in_pools: self.in_pools,
            pool_calls,
        }
    }
}
