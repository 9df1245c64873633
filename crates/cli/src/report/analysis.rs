//! Replays one trace's events, and keeps the blocks that are alive, each device's level and each site's
//! share.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::rc::Rc;

use gpumem_verdict::{Tally, Verdict};
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::growth::Progress;
use super::holders::{AccountIndex, Holders, Holding, Memory, Place};
use super::levels::{Block, DeviceFigures};
use super::mappings::Mappings;
use super::site::Site;
use super::stacks::{NO_STACK, SiteIndex, Stacks};
use super::timeline::Level;
use super::totals::{Ledger, Returned};
use crate::format::{Event, FreeDetail, Operation, Reading, Source};

/// The most blocks that may be in use or cached at one time, and the most mappings.
pub const MAX_BLOCKS: usize = 1_500_000;
/// The most devices in one trace. Pinned memory counts as one.
pub const MAX_DEVICES: usize = 128;
/// Larger sizes count as this, so that no sum over a trace's blocks can overflow.
const MAX_BLOCK_BYTES: u64 = 1 << 43;
const LISTED_BLOCKS: usize = 10;

/// The calls of one allocator in one trace.
#[derive(Debug, Default, Serialize)]
pub struct SourceFigures {
    pub allocations: u64,
    pub hits: u64,
    pub frees: u64,
    pub allocated_bytes: u64,
    pub rounding_waste_bytes: u64,
}

/// The calls that shared memory between processes in one trace.
#[derive(Debug, Default, Serialize)]
pub struct IpcFigures {
    pub exports: u64,
    pub maps: u64,
    pub map_hits: u64,
    pub unmaps: u64,
}

/// A device buffer that is still in use where the trace ends.
#[derive(Debug, Serialize)]
pub struct Unfreed {
    pub address: String,
    pub bytes: u64,
    pub device: i32,
    pub source: &'static str,
    pub allocated_ns: u64,
}

/// The buffers of one line whose messages an MPI copied through the host.
#[derive(Debug, Serialize)]
pub struct Staged {
    #[serde(flatten)]
    pub site: Rc<Site>,
    pub source: &'static str,
    pub buffers: u64,
    pub bytes: u64,
}

/// The results of one trace's replay. The fields that are not skipped are part of `--json`.
#[derive(Debug, Default, Serialize)]
pub struct Figures {
    pub events: u64,
    /// The frees of memory whose allocation is not in the trace.
    pub unmatched_frees: u64,
    /// A low estimate of what the caches saved, or `None` if no miss was timed.
    pub time_saved_ns: Option<i64>,
    pub devices: Vec<DeviceFigures>,
    /// Pinned and registered host memory, if the trace has any.
    pub pinned: Option<DeviceFigures>,
    pub sources: BTreeMap<&'static str, SourceFigures>,
    pub ipc: IpcFigures,
    pub largest_unfreed: Vec<Unfreed>,
    pub launches: u64,
    pub staged: Vec<Staged>,
    #[serde(skip)]
    pub verdict: Verdict,
    /// What each site holds in each place, with the growing first and then the largest.
    #[serde(skip)]
    pub holdings: Vec<Holding>,
    /// The trace's sites, which the timelines' allocations name by index.
    #[serde(skip)]
    pub sites: Vec<Rc<Site>>,
}

/// The state of one trace's replay.
#[derive(Default)]
pub struct Analysis {
    figures: Figures,
    /// The blocks in use or cached, by address. Memory that is mapped several times has one block, at
    /// one of its addresses.
    blocks: FxHashMap<usize, Block>,
    mappings: Mappings,
    places: BTreeMap<Place, DeviceFigures>,
    /// The comparison with the driver's readings, by device.
    ledgers: BTreeMap<i32, Ledger>,
    sources: BTreeMap<Source, SourceFigures>,
    /// The number of buffers that an MPI staged, and their bytes.
    staged: BTreeMap<(SiteIndex, Source), (u64, u64)>,
    /// The sites that have put an allocation into a graph.
    graph_sites: BTreeSet<SiteIndex>,
    tally: Tally,
    holders: Holders,
    pub stacks: Stacks,
    pub progress: Progress,
}

fn place_of(event: &Event) -> Place {
    match event.source {
        Source::Pinned | Source::Registered => Place::PINNED,
        _ => Place::on(event.device),
    }
}

/// Gives the block that `event` describes, in use and with no holder yet.
fn block_of(time: u64, event: &Event) -> Block {
    let size = (event.size as u64).min(MAX_BLOCK_BYTES);
    Block {
        size,
        waste: size.saturating_sub(event.requested as u64),
        since: time,
        place: place_of(event),
        source: event.source,
        cached: false,
        account: AccountIndex::NONE,
        site: NO_STACK,
    }
}

impl Analysis {
    /// Starts a replay. `is_caching` says whether the process ran under `--cache`.
    pub fn new(is_caching: bool) -> Analysis {
        Analysis {
            tally: Tally::new(is_caching),
            ..Analysis::default()
        }
    }

    /// Whether `event` stays within the limits. The caller must stop at the first event that does not.
    pub fn has_room_for(&self, event: &Event) -> bool {
        (self.blocks.len() < MAX_BLOCKS || self.blocks.contains_key(&event.address))
            && (self.mappings.count() < MAX_BLOCKS || event.handle == 0)
            && self.has_room_at(place_of(event))
    }

    /// Replays the next event, and tells `changed` the new level of each place whose memory it changes.
    pub fn add(&mut self, time: u64, event: &Event, changed: impl FnMut(Place, Level)) {
        use Operation::*;
        self.figures.events += 1;
        self.tally.add(event, self.progress.launches);
        match event.operation {
            AllocateMiss | AllocateHit | Free | FreeToCache | Release => {
                self.change_block(time, event, changed)
            }
            Export | MapMiss | MapHit | Unmap => self.count_ipc(event),
            Stage => self.count_staged(event),
            Other => {}
        }
    }

    /// Replays an allocation, a free or a release.
    fn change_block(&mut self, time: u64, event: &Event, mut changed: impl FnMut(Place, Level)) {
        if event.detail == FreeDetail::WithContext
            && let Some(block) = self.blocks.get(&event.address).filter(|it| !it.cached)
        {
            let (peaks, mut so_far) = (self.places[&block.place].peaks, self.progress.clone());
            so_far.finish(time);
            self.holders.judge_now(block.account, peaks, &so_far);
        }
        // Whatever was at the address has gone, even if the trace missed its free.
        let was_alias = self.end_alias(event.address);
        let old = self.remove(time, event.address);
        let new = match event.operation {
            Operation::Release => {
                self.source_of(event, old.as_ref());
                None
            }
            Operation::Free | Operation::FreeToCache => {
                self.figures.unmatched_frees += u64::from(old.is_none() && !was_alias);
                self.count_free(time, event, old)
            }
            _ => self.count_allocation(time, event),
        };
        if let Some(new) = new {
            self.insert(event.address, new);
        }
        let (before, after) = (old.map(|block| block.place), new.map(|block| block.place));
        if let Some(place) = before.filter(|_| before != after) {
            changed(place, self.at(place).sample(time));
        }
        if let Some(place) = after {
            changed(place, self.at(place).sample(time));
        }
    }

    /// Ends any mapping at `address`. Returns whether its memory stays mapped elsewhere, in which case
    /// the memory's block stays too, at another address.
    fn end_alias(&mut self, address: usize) -> bool {
        let Some(other) = self.mappings.remove(address) else {
            return false;
        };
        if let Some(block) = self.blocks.remove(&address) {
            self.blocks.insert(other, block);
        }
        true
    }

    fn insert(&mut self, address: usize, block: Block) {
        let figures = self.at(block.place);
        figures.add(address, &block);
        let peaks = figures.peaks;
        if !block.cached {
            let now = self.progress.allocated(block.since);
            self.holders
                .add(block.account, block.requested(), peaks, now);
        }
        if block.source == Source::Graph {
            self.graph_sites.insert(block.site);
        }
        self.blocks.insert(address, block);
    }

    fn remove(&mut self, time: u64, address: usize) -> Option<Block> {
        let block = self.blocks.remove(&address)?;
        let figures = self.at(block.place);
        figures.subtract(address, &block);
        if !block.cached {
            figures.note_life(&block, time, false);
            let (peaks, end) = (figures.peaks, self.progress.end());
            self.holders
                .subtract(block.account, block.requested(), peaks, end);
        }
        Some(block)
    }

    fn count_staged(&mut self, event: &Event) {
        let of_block = self
            .blocks
            .get(&event.address)
            .map_or(NO_STACK, |it| it.site);
        let site = self.mappings.site_at(event.address).unwrap_or(of_block);
        let (buffers, bytes) = self.staged.entry((site, event.source)).or_default();
        *buffers += 1;
        *bytes = bytes.saturating_add(event.size as u64);
    }

    /// Compares a reading with the blocks so far, and charges the driver's own memory to the call that
    /// took it.
    pub fn read(&mut self, time: u64, reading: &Reading) {
        if reading.ended_context {
            self.tally.end_context();
        }
        let place = Place::on(reading.device);
        if !self.has_room_at(place) {
            return;
        }
        let pool_calls = self.pool_calls();
        let (known, now) = (self.at(place).known(pool_calls), self.progress.at(time));
        let ledger = self.ledgers.entry(reading.device).or_default();
        let change = ledger.read(time, now, reading, &known);
        let peaks = self.places[&place].peaks;
        for Returned {
            account,
            bytes,
            is_whole,
        } in change.returned
        {
            match is_whole {
                true => self.holders.subtract(account, bytes, peaks, now),
                false => self.holders.shrink(account, bytes, peaks),
            }
        }
        if change.taken > 0 {
            let (site, memory) = (self.stacks.site_of(reading.stack), Memory::Driver);
            let account = self
                .holders
                .account(reading.stack, site, Place { memory, ..place });
            self.holders.add(account, change.taken, peaks, now);
            ledger.charge(account, change.taken);
        }
    }

    /// Counts the calls so far in which the driver may have reserved memory for a pool or for graphs.
    fn pool_calls(&self) -> u64 {
        let misses = |source| {
            self.sources
                .get(&source)
                .map_or(0, |it| it.allocations - it.hits)
        };
        let allocations = misses(Source::Pool) + misses(Source::Graph);
        if self.graph_sites.is_empty() {
            return allocations;
        }
        allocations.saturating_add(self.progress.launches)
    }

    /// Gives the bytes in use on `device`, and lists that device even if nothing was ever allocated on
    /// it.
    pub fn in_use_on(&mut self, device: i32) -> u64 {
        if !self.has_room_at(Place::on(device)) {
            return 0;
        }
        self.at(Place::on(device)).unfreed_bytes
    }

    /// Gives what was in use on the device at the process's first reading, beyond its own buffers.
    pub fn in_use_at_first(&self, device: i32) -> Option<u64> {
        self.ledgers.get(&device)?.others_at_first
    }

    fn has_room_at(&self, place: Place) -> bool {
        self.places.len() < MAX_DEVICES || self.places.contains_key(&place)
    }

    /// Gives the figures of `place`, and lists that place if it is new.
    fn at(&mut self, place: Place) -> &mut DeviceFigures {
        self.places
            .entry(place)
            .or_insert_with(|| DeviceFigures::new(place.device))
    }

    fn count_ipc(&mut self, event: &Event) {
        let ipc = &mut self.figures.ipc;
        match event.operation {
            Operation::Export => ipc.exports += 1,
            Operation::Unmap => ipc.unmaps += 1,
            _ => ipc.maps += 1,
        }
        ipc.map_hits += u64::from(event.operation == Operation::MapHit);
        // A device on which the process only maps its peers' memory is listed too.
        self.at(place_of(event));
    }

    /// Gives the figures that a free or a release counts in, and lists that allocator if it is new. The
    /// free of a pitched block, or of a graph's, may not know its source, so the `freed` block decides.
    fn source_of(&mut self, event: &Event, freed: Option<&Block>) -> &mut SourceFigures {
        let source = freed.map_or(event.source, |block| block.source);
        self.sources.entry(source).or_default()
    }

    /// Gives the allocation's new block, or `None` if it maps memory that already has a block.
    fn count_allocation(&mut self, time: u64, event: &Event) -> Option<Block> {
        let mut block = block_of(time, event);
        let source = self.sources.entry(event.source).or_default();
        source.allocations += 1;
        source.hits += u64::from(event.operation == Operation::AllocateHit);
        source.allocated_bytes = source.allocated_bytes.saturating_add(block.size);
        source.rounding_waste_bytes = source.rounding_waste_bytes.saturating_add(block.waste);
        block.site = self.stacks.site_of(event.stack);
        if self.mappings.add(event, block.site) {
            self.progress.allocated(time);
            return None;
        }
        block.account = self.holders.account(event.stack, block.site, block.place);
        Some(block)
    }

    /// Gives the block that a cache keeps after the free, if one does.
    fn count_free(&mut self, time: u64, event: &Event, freed: Option<Block>) -> Option<Block> {
        self.source_of(event, freed.as_ref()).frees += 1;
        self.progress.freed();
        if event.operation != Operation::FreeToCache {
            return None;
        }
        let mut block = freed.unwrap_or_else(|| block_of(time, event));
        block.cached = true;
        Some(block)
    }

    /// Ends the replay at time `end`, and gives its results.
    pub fn finish(mut self, end: u64) -> Figures {
        self.progress.finish(end);
        self.finish_places(end);
        let holdings = self.take_holdings();
        Figures {
            holdings,
            staged: self.list_staged(),
            sites: self.stacks.sites,
            launches: self.progress.launches,
            time_saved_ns: self.tally.saved_nanoseconds(),
            verdict: self.tally.verdict(end),
            largest_unfreed: largest_unfreed(&self.blocks),
            pinned: self.places.remove(&Place::PINNED),
            devices: self.places.into_values().collect(),
            sources: self
                .sources
                .into_iter()
                .map(|(source, figures)| (source.name(), figures))
                .collect(),
            ..self.figures
        }
    }

    /// Draws each chart to the end, with the blocks that were never freed, and gives each device its totals.
    fn finish_places(&mut self, end: u64) {
        for figures in self.places.values_mut() {
            figures.timeline.extend_to(end);
        }
        for block in self.blocks.values().filter(|block| !block.cached) {
            if let Some(figures) = self.places.get_mut(&block.place) {
                figures.note_life(block, end, true);
            }
        }
        for (&device, ledger) in &self.ledgers {
            if let Some(figures) = self.places.get_mut(&Place::on(device)) {
                figures.growing_unexplained_bytes = ledger.growing(&self.progress);
                figures.totals = ledger.highest.clone();
            }
        }
    }

    fn take_holdings(&mut self) -> Vec<Holding> {
        // The driver's own memory is counted at the peak of the buffers beside it.
        let peaks = |place: Place| match place.memory {
            Memory::Driver => self.places[&Place::on(place.device)].peaks,
            _ => self.places[&place].peaks,
        };
        let holders = std::mem::take(&mut self.holders);
        let mut holdings = holders.finish(peaks, &self.progress, &self.stacks);
        // Graphs that are never launched take no memory, however many the program captures.
        if self.ledgers.values().any(|ledger| ledger.lacks_graphs) {
            for &site in &self.graph_sites {
                let site = &self.stacks.sites[site as usize];
                let of_site = holdings.iter_mut().filter(|it| it.site == *site);
                of_site.for_each(|holding| holding.grown = 0);
            }
        }
        holdings
    }

    fn list_staged(&self) -> Vec<Staged> {
        let mut list = Vec::new();
        for (&(site, source), &(buffers, bytes)) in &self.staged {
            list.push(Staged {
                site: self.stacks.sites[site as usize].clone(),
                source: source.name(),
                buffers,
                bytes,
            });
        }
        list
    }
}

fn largest_unfreed(blocks: &FxHashMap<usize, Block>) -> Vec<Unfreed> {
    let is_listed = |(_, block): &(&usize, &Block)| !block.cached && block.place != Place::PINNED;
    let mut largest = BinaryHeap::new();
    for (&address, block) in blocks.iter().filter(is_listed) {
        largest.push((Reverse(block.size), block.since, address));
        if largest.len() > LISTED_BLOCKS {
            largest.pop();
        }
    }
    let describe = |(Reverse(bytes), allocated_ns, address)| Unfreed {
        address: format!("{address:#x}"),
        bytes,
        device: blocks[&address].place.device,
        source: blocks[&address].source.name(),
        allocated_ns,
    };
    largest
        .into_sorted_vec()
        .into_iter()
        .map(describe)
        .collect()
}
