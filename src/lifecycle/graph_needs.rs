//! What a graph allocates, and which results of graphs are live. A result is an allocation that its graph does not free.
//!
//! The driver gives graphs memory in steps of addresses, which allocations may share, so sizes are counted in steps.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;

use super::readings;
use crate::base::sync::{Mutex, Rank};
use crate::driver::vmm::ADDRESS_STEP;
use crate::driver::{Device, graph};

/// The numbers of the steps that an allocation touches, with its device.
type Steps = (Device, Range<usize>);

/// The results that have been launched and not yet freed, by their addresses. They outlive their graphs.
static LIVE_RESULTS: Mutex<BTreeMap<usize, Steps>> = Mutex::new(Rank::Leaf, BTreeMap::new());

/// What one graph allocates on one device.
pub struct Need {
    pub device: Device,
    pub bytes: usize,
    steps: RangeSet<usize>,
}

impl Need {
    /// Gives the bytes of the driver's memory for graphs that live results keep from this graph.
    pub fn results_of_others(&self) -> usize {
        let live = LIVE_RESULTS.lock();
        let here = live.values().filter(|it| it.0 == self.device);
        let mut steps: RangeSet<usize> = here.map(|it| it.1.clone()).collect();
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
    results: Vec<(usize, Steps)>,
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
                results.push((range.start, (device, steps)));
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
    pub fn note_launch(&self) {
        let mut live = LIVE_RESULTS.lock();
        (self.frees.iter()).for_each(|address| _ = live.remove(address));
        live.extend(self.results.iter().cloned());
    }
}

/// Records that the program frees `address`, which may be a graph's result.
#[inline]
pub fn note_free(address: usize) {
    if readings::has_graph_memory() {
        LIVE_RESULTS.lock().remove(&address);
    }
}
