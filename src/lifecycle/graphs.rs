//! Makes room for the memory that a graph's launch will allocate.
//!
//! A retry is no remedy for such a launch. When it fails, driver 580 keeps all the memory that was free, and neither
//! uses that for the next launch nor gives it back at a trim. So the caches give way before any launch that could
//! need more than is free.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeMap;

use super::pressure;
use crate::base::sync::{Mutex, Rank};
use crate::driver::vmm::ADDRESS_STEP;
use crate::driver::{Device, pool};

/// The device of each step of addresses that a graph allocates. The driver gives graphs memory in such steps.
type Steps = RangeMap<usize, Device>;

/// The graphs that allocate, by their handles.
static GRAPHS: Mutex<BTreeMap<usize, Steps>> = Mutex::new(Rank::Leaf, BTreeMap::new());
/// The executable graphs that allocate, by their handles, with their bytes on each device.
static EXECUTABLES: Mutex<BTreeMap<usize, BTreeMap<Device, usize>>> =
    Mutex::new(Rank::Leaf, BTreeMap::new());

pub fn note_allocation(graph: usize, range: &Range<usize>, device: Device) {
    if !range.is_empty() {
        let steps = range.start / ADDRESS_STEP..range.end.div_ceil(ADDRESS_STEP);
        GRAPHS
            .lock()
            .entry(graph)
            .or_default()
            .insert(steps, device);
    }
}

/// Counts the allocations of `child` for `graph`. A child that allocates is moved, and never copied.
pub fn note_child(graph: usize, child: usize) {
    let mut graphs = GRAPHS.lock();
    if let Some(steps) = graphs.remove(&child) {
        graphs.entry(graph).or_default().extend(steps);
    }
}

pub fn forget_graph(graph: usize) {
    GRAPHS.lock().remove(&graph);
}

fn bytes_of(graph: usize) -> BTreeMap<Device, usize> {
    let mut bytes = BTreeMap::new();
    for (steps, &device) in GRAPHS.lock().get(&graph).into_iter().flat_map(Steps::iter) {
        *bytes.entry(device).or_default() += steps.len() * ADDRESS_STEP;
    }
    bytes
}

pub fn note_executable(executable: usize, graph: usize) {
    let bytes = bytes_of(graph);
    match bytes.is_empty() {
        true => forget_executable(executable),
        false => drop(EXECUTABLES.lock().insert(executable, bytes)),
    }
}

pub fn forget_executable(executable: usize) {
    EXECUTABLES.lock().remove(&executable);
}

/// Call this before a call that makes an executable of `graph` and may upload it.
pub fn make_room_for_graph(graph: usize) {
    for (device, bytes) in bytes_of(graph) {
        pressure::make_room_ahead(device, bytes);
    }
}

/// Call this before `executable` is launched or uploaded.
#[inline]
pub fn make_room(executable: usize) {
    let Some(bytes) = EXECUTABLES.lock().get(&executable).cloned() else {
        return;
    };
    for (device, own) in bytes {
        // Graphs share memory while they run one by one, so any launch may take more until the driver has enough for all.
        let all: usize = EXECUTABLES
            .lock()
            .values()
            .filter_map(|it| it.get(&device))
            .sum();
        let reserved = pool::reserved_for_graphs(device).unwrap_or(0) as usize;
        if reserved < all {
            pressure::make_room_ahead(device, own.min(all - reserved));
        }
    }
}
