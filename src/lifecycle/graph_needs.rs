//! What a graph allocates, and which results of graphs are live. A result is an allocation that its graph does not free.
//!
//! The driver gives graphs memory in steps of addresses, which allocations may share, so sizes are counted in steps.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rangemap::RangeSet;

use super::readings;
use crate::base::sync::{Mutex, Rank};
use crate::driver::vmm::ADDRESS_STEP;
use crate::driver::{Device, StreamRef, graph};

#[derive(Clone)]
struct GraphResult {
    device: Device,
    /// The numbers of the steps that the allocation touches.
    steps: Range<usize>,
    /// The stream in which its free is queued. Until that free has run, only this stream can reuse the memory.
    freed_in: Option<StreamRef>,
}

/// The results that have been launched and not yet freed, by their addresses. They outlive their graphs.
static LIVE_RESULTS: Mutex<BTreeMap<usize, GraphResult>> = Mutex::new(Rank::Leaf, BTreeMap::new());
static HAS_QUEUED_FREES: AtomicBool = AtomicBool::new(false);

/// What one graph allocates on one device.
pub struct Need {
    pub device: Device,
    pub bytes: usize,
    steps: RangeSet<usize>,
}

impl Need {
    /// Gives the bytes of the driver's memory for graphs that live results keep from this graph's launch in `stream`.
    pub fn results_of_others(&self, stream: StreamRef) -> usize {
        let live = LIVE_RESULTS.lock();
        let here = live
            .values()
            .filter(|it| it.device == self.device && it.freed_in != Some(stream));
        let mut steps: RangeSet<usize> = here.map(|it| it.steps.clone()).collect();
        self.steps.iter().for_each(|own| steps.remove(own.clone()));
        bytes_of(&steps)
    }
}

fn bytes_of(steps: &RangeSet<usize>) -> usize {
    steps.iter().map(|run| run.len() * ADDRESS_STEP).sum()
}

/// A graph's effect on memory.
pub struct Graph {
    pub needs: Vec<Need>,
    results: Vec<(usize, GraphResult)>,
    /// The addresses of other graphs' results that this one frees.
    frees: Vec<usize>,
}

impl Graph {
    /// Reads the nodes of `graph`, and gives `None` if it neither allocates nor frees.
    pub fn read(graph: usize) -> Option<Graph> {
        let nodes = readings::has_graph_memory().then(|| graph::memory_nodes(graph).ok())??;
        // A graph may allocate again at an address that it has freed, so each free counts once.
        let mut frees_left = BTreeMap::<usize, isize>::new();
        for address in nodes.freed_addresses {
            *frees_left.entry(address).or_default() += 1;
        }
        let (mut by_device, mut results) = (BTreeMap::<Device, RangeSet<usize>>::new(), Vec::new());
        for (device, range) in nodes.allocations.into_iter().filter(|it| !it.1.is_empty()) {
            let steps = range.start / ADDRESS_STEP..range.end.div_ceil(ADDRESS_STEP);
            by_device.entry(device).or_default().insert(steps.clone());
            let left = frees_left.entry(range.start).or_default();
            *left -= 1;
            if *left < 0 {
                let result = GraphResult {
                    device,
                    steps,
                    freed_in: None,
                };
                results.push((range.start, result));
            }
        }
        let need = |(device, steps)| Need {
            device,
            bytes: bytes_of(&steps),
            steps,
        };
        let unmatched = frees_left.iter().filter(|it| *it.1 > 0);
        (!frees_left.is_empty()).then(|| Graph {
            needs: by_device.into_iter().map(need).collect(),
            results,
            frees: unmatched.map(|it| *it.0).collect(),
        })
    }

    /// Records the results that a launch of this graph has made and freed.
    pub fn note_launch(&self, stream: StreamRef) {
        (self.frees.iter()).for_each(|&address| note_queued_free(address, stream));
        LIVE_RESULTS.lock().extend(self.results.iter().cloned());
    }
}

/// Records that the program has freed `address`, which may be a graph's result.
#[inline]
pub fn note_free(address: usize) {
    if readings::has_graph_memory() {
        LIVE_RESULTS.lock().remove(&address);
    }
}

/// As [`note_free`], for a free in the order of `stream`.
#[inline]
pub fn note_queued_free(address: usize, stream: StreamRef) {
    if readings::has_graph_memory()
        && let Some(result) = LIVE_RESULTS.lock().get_mut(&address)
    {
        result.freed_in = Some(stream);
        HAS_QUEUED_FREES.store(true, Relaxed);
    }
}

/// Records that the program has waited for `stream`, or for all streams if that is `None`.
#[inline]
pub fn note_wait(stream: Option<StreamRef>) {
    if HAS_QUEUED_FREES.load(Relaxed) {
        let mut live = LIVE_RESULTS.lock();
        live.retain(|_, it| it.freed_in.is_none() || (stream.is_some() && it.freed_in != stream));
        HAS_QUEUED_FREES.store(live.values().any(|it| it.freed_in.is_some()), Relaxed);
    }
}
