//! Replays one trace's events against the blocks that it has seen.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::rc::Rc;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::growth::Progress;
use super::holders::{AccountIndex, Holders, Holding, PeakCount};
use super::reader::Timed;
use super::savings::Savings;
use super::site::Site;
use super::stacks::Stacks;
use super::timeline::{Allocation, Level, Timeline};
use crate::format::{Event, Operation, Source};

/// Blocks in use or cached at one time.
pub const MAX_BLOCKS: usize = 1_500_000;
pub const MAX_DEVICES: usize = 128;
/// Larger sizes count as this, so that no sum over a trace's blocks can overflow.
const MAX_BLOCK_BYTES: u64 = 1 << 43;
const LISTED_BLOCKS: usize = 10;

pub fn source_name(source: Source) -> &'static str {
    match source {
        Source::Nccl => "ncclMemAlloc",
        Source::Malloc => "cudaMalloc",
        Source::Managed => "cudaMallocManaged",
        Source::Pool => "cudaMallocAsync",
        Source::Vmm => "cuMemMap",
        Source::Gsan => "gsanMalloc",
        Source::Ipc => "IPC",
    }
}

#[derive(Debug, Default, Serialize)]
pub struct DeviceFigures {
    pub device: i32,
    pub peak_in_use_bytes: u64,
    pub peak_time_ns: u64,
    pub peak_held_bytes: u64,
    pub peak_rounding_waste_bytes: u64,
    pub unfreed_bytes: u64,
    pub unfreed_blocks: u64,
    pub cached_bytes: u64,
    #[serde(skip)]
    rounding_waste: u64,
    #[serde(skip)]
    peaks: PeakCount,
    #[serde(skip)]
    pub timeline: Timeline,
}

#[derive(Debug, Default, Serialize)]
pub struct SourceFigures {
    pub allocations: u64,
    pub hits: u64,
    pub frees: u64,
    pub allocated_bytes: u64,
    pub rounding_waste_bytes: u64,
}

#[derive(Debug, Default, Serialize)]
pub struct IpcFigures {
    pub exports: u64,
    pub maps: u64,
    pub map_hits: u64,
    pub unmaps: u64,
}

#[derive(Debug, Serialize)]
pub struct Unfreed {
    pub address: String,
    pub bytes: u64,
    pub device: i32,
    pub source: &'static str,
    pub allocated_ns: u64,
}

#[derive(Debug, Default, Serialize)]
pub struct Figures {
    pub events: u64,
    /// Of memory allocated before the trace began.
    pub unmatched_frees: u64,
    pub time_saved_ns: Option<i64>,
    pub devices: Vec<DeviceFigures>,
    pub sources: BTreeMap<&'static str, SourceFigures>,
    pub ipc: IpcFigures,
    pub largest_unfreed: Vec<Unfreed>,
    pub launches: u64,
    #[serde(skip)]
    pub holdings: Vec<Holding>,
    /// The timelines' allocations name these.
    #[serde(skip)]
    pub sites: Vec<Rc<Site>>,
}

#[derive(Clone, Copy)]
struct Block {
    size: u64,
    waste: u64,
    since: u64,
    device: i32,
    source: Source,
    cached: bool,
    /// Whose it is while it is in use.
    account: AccountIndex,
}

#[derive(Default)]
pub struct Analysis {
    figures: Figures,
    blocks: FxHashMap<usize, Block>,
    devices: BTreeMap<i32, DeviceFigures>,
    sources: BTreeMap<Source, SourceFigures>,
    savings: Savings,
    holders: Holders,
    pub stacks: Stacks,
    pub progress: Progress,
}

impl DeviceFigures {
    fn level(&self) -> Level {
        Level {
            in_use: self.unfreed_bytes,
            held: self.unfreed_bytes + self.cached_bytes,
        }
    }

    fn add(&mut self, block: &Block) {
        if block.cached {
            self.cached_bytes += block.size;
        } else {
            self.unfreed_bytes += block.size;
            self.unfreed_blocks += 1;
            self.rounding_waste += block.waste;
        }
    }

    fn subtract(&mut self, block: &Block) {
        if block.cached {
            self.cached_bytes -= block.size;
        } else {
            self.unfreed_bytes -= block.size;
            self.unfreed_blocks -= 1;
            self.rounding_waste -= block.waste;
        }
    }

    fn sample(&mut self, time: u64) -> Level {
        let level = self.level();
        if level.in_use > self.peak_in_use_bytes {
            (self.peak_in_use_bytes, self.peak_time_ns) = (level.in_use, time);
            self.peaks += 1;
        }
        self.peak_held_bytes = self.peak_held_bytes.max(level.held);
        self.peak_rounding_waste_bytes = self.peak_rounding_waste_bytes.max(self.rounding_waste);
        self.timeline.set(time, level);
        level
    }
}

impl Analysis {
    pub fn has_room_for(&self, event: &Event) -> bool {
        (self.blocks.len() < MAX_BLOCKS || self.blocks.contains_key(&event.address))
            && self.has_room_for_device(event.device)
    }

    /// Tells `changed` the new level of each device that the event touches.
    pub fn add(
        &mut self,
        &Timed {
            time, ref event, ..
        }: &Timed,
        mut changed: impl FnMut(i32, Level),
    ) {
        self.figures.events += 1;
        self.savings.add(event);
        self.device(event.device);
        if self.count_ipc(event.operation) {
            return;
        }
        // Whatever was at the address has gone, even if the trace missed its free.
        let old = self.blocks.remove(&event.address);
        let new = self.count_call(time, event, old.as_ref());
        if let Some(old) = &old {
            self.subtract(old);
        }
        if let Some(new) = new {
            self.device(new.device).add(&new);
            if !new.cached {
                self.attribute(&new, event.stack);
            }
            self.blocks.insert(event.address, new);
        }
        let (before, after) = (old.map(|block| block.device), new.map(|block| block.device));
        for device in before.filter(|_| before != after).into_iter().chain(after) {
            changed(device, self.device(device).sample(time));
        }
    }

    fn subtract(&mut self, block: &Block) {
        let device = self.device(block.device);
        device.subtract(block);
        let peaks = device.peaks;
        if !block.cached {
            let (bytes, end) = (block.size - block.waste, self.progress.end());
            self.holders.subtract(block.account, bytes, peaks, end);
        }
    }

    fn attribute(&mut self, block: &Block, stack: u32) {
        let (bytes, site) = (block.size - block.waste, self.stacks.site_of(stack));
        let device = self.device(block.device);
        device
            .timeline
            .allocated(block.since, Allocation { bytes, site });
        let (peaks, now) = (device.peaks, self.progress.allocated(block.since));
        self.holders.add(block.account, bytes, peaks, now);
    }

    /// Gives the device a chart even if nothing was ever allocated on it.
    pub fn in_use_on(&mut self, device: i32) -> u64 {
        let has_room = self.has_room_for_device(device);
        if has_room {
            self.device(device).unfreed_bytes
        } else {
            0
        }
    }

    fn has_room_for_device(&self, device: i32) -> bool {
        self.devices.len() < MAX_DEVICES || self.devices.contains_key(&device)
    }

    fn device(&mut self, device: i32) -> &mut DeviceFigures {
        self.devices.entry(device).or_insert_with(|| DeviceFigures {
            device,
            ..Default::default()
        })
    }

    fn count_ipc(&mut self, operation: Operation) -> bool {
        let ipc = &mut self.figures.ipc;
        match operation {
            Operation::Export => ipc.exports += 1,
            Operation::MapMiss | Operation::MapHit => ipc.maps += 1,
            Operation::Unmap => ipc.unmaps += 1,
            _ => return false,
        }
        ipc.map_hits += u64::from(operation == Operation::MapHit);
        true
    }

    /// Gives the block that is at the event's address afterwards.
    fn count_call(&mut self, time: u64, event: &Event, old: Option<&Block>) -> Option<Block> {
        let size = (event.size as u64).min(MAX_BLOCK_BYTES);
        let block = Block {
            size,
            waste: size.saturating_sub(event.requested as u64),
            since: time,
            device: event.device,
            source: event.source,
            cached: false,
            account: AccountIndex::NONE,
        };
        let source = self.sources.entry(event.source).or_default();
        match event.operation {
            Operation::AllocateMiss | Operation::AllocateHit => {
                source.allocations += 1;
                source.hits += u64::from(event.operation == Operation::AllocateHit);
                source.allocated_bytes = source.allocated_bytes.saturating_add(size);
                source.rounding_waste_bytes =
                    source.rounding_waste_bytes.saturating_add(block.waste);
                let site = self.stacks.site_of(event.stack);
                let account = self.holders.account(event.stack, site, event.device);
                Some(Block { account, ..block })
            }
            Operation::Free | Operation::FreeToCache => {
                source.frees += 1;
                self.progress.freed();
                self.figures.unmatched_frees += u64::from(old.is_none());
                let kept = Block {
                    cached: true,
                    ..*old.unwrap_or(&block)
                };
                (event.operation == Operation::FreeToCache).then_some(kept)
            }
            _ => None,
        }
    }

    pub fn finish(mut self, end: u64) -> Figures {
        for device in self.devices.values_mut() {
            device.timeline.extend_to(end);
        }
        self.progress.finish(end);
        let peaks = |device| self.devices[&device].peaks;
        Figures {
            holdings: self.holders.finish(peaks, &self.progress, &self.stacks),
            sites: self.stacks.sites,
            launches: self.progress.launches,
            time_saved_ns: self.savings.nanoseconds(),
            largest_unfreed: largest_unfreed(&self.blocks),
            devices: self.devices.into_values().collect(),
            sources: self
                .sources
                .into_iter()
                .map(|(source, figures)| (source_name(source), figures))
                .collect(),
            ..self.figures
        }
    }
}

fn largest_unfreed(blocks: &FxHashMap<usize, Block>) -> Vec<Unfreed> {
    let mut largest = BinaryHeap::new();
    for (&address, block) in blocks.iter().filter(|(_, block)| !block.cached) {
        largest.push((Reverse(block.size), block.since, address));
        if largest.len() > LISTED_BLOCKS {
            largest.pop();
        }
    }
    let describe = |(Reverse(bytes), allocated_ns, address)| Unfreed {
        address: format!("{address:#x}"),
        bytes,
        device: blocks[&address].device,
        source: source_name(blocks[&address].source),
        allocated_ns,
    };
    largest
        .into_sorted_vec()
        .into_iter()
        .map(describe)
        .collect()
}
