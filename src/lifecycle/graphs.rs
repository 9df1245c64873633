//! Makes room for the memory that a graph's launch will allocate.
//!
//! A retry is no remedy for such a launch. When it fails, driver 580 keeps all the memory that was free, and neither
//! uses that for the next launch nor gives it back at a trim. So the caches give way before any launch that could
//! need more than is free. A graph's bytes count on every device in use, since a pool can place them on any.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rangemap::RangeSet;

use super::{budget, pressure};
use crate::base::process::OnDrop;
use crate::base::sync::{Mutex, Rank};
use crate::driver::stream::RelaxedCapture;
use crate::driver::vmm::ADDRESS_STEP;
use crate::driver::{Device, devices, pool};
use crate::ipc::neighbours::memory::{self as neighbours, Asked};
use crate::order::contexts;

#[derive(Default)]
struct Graph {
    /// The steps of addresses that the graph allocates. The driver gives graphs memory in such steps.
    steps: RangeSet<usize>,
    /// The addresses of the allocations that the graph does not free.
    results: BTreeSet<usize>,
}

#[derive(Clone, Copy)]
struct Executable {
    bytes: usize,
    has_results: bool,
}

/// The graphs and the executable graphs that allocate, by their handles.
static GRAPHS: Mutex<BTreeMap<usize, Graph>> = Mutex::new(Rank::Leaf, BTreeMap::new());
static EXECUTABLES: Mutex<BTreeMap<usize, Executable>> = Mutex::new(Rank::Leaf, BTreeMap::new());
/// Whether the result of a destroyed graph may still have some of the driver's memory for graphs.
static MAY_HAVE_ORPHANS: AtomicBool = AtomicBool::new(false);
/// The bytes of the launches that are under way, which may not have taken their memory yet.
static LAUNCHING: AtomicUsize = AtomicUsize::new(0);
/// For each device that was too full, its free bytes then and the neighbours that were asked. Those cache nothing
/// until a graph is destroyed, so they need no second request while the free bytes stay the same.
static ASKED: Mutex<BTreeMap<Device, (usize, Asked)>> = Mutex::new(Rank::Leaf, BTreeMap::new());

pub fn note_allocation(graph: usize, range: &Range<usize>) {
    if !range.is_empty() {
        let mut graphs = GRAPHS.lock();
        let Graph { steps, results } = graphs.entry(graph).or_default();
        steps.insert(range.start / ADDRESS_STEP..range.end.div_ceil(ADDRESS_STEP));
        results.insert(range.start);
    }
}

pub fn note_free(graph: usize, address: usize) {
    if let Some(graph) = GRAPHS.lock().get_mut(&graph) {
        graph.results.remove(&address);
    }
}

/// Counts the allocations of `child` for `graph`. A child that allocates is moved, and never copied.
pub fn note_child(graph: usize, child: usize) {
    let mut graphs = GRAPHS.lock();
    if let Some(child) = graphs.remove(&child) {
        let graph = graphs.entry(graph).or_default();
        graph.steps.extend(child.steps);
        graph.results.extend(child.results);
    }
}

pub fn forget_graph(graph: usize) {
    GRAPHS.lock().remove(&graph);
}

fn executable_of(graph: usize) -> Option<Executable> {
    let graphs = GRAPHS.lock();
    let Graph { steps, results } = graphs.get(&graph)?;
    Some(Executable {
        bytes: steps.iter().map(|steps| steps.len() * ADDRESS_STEP).sum(),
        has_results: !results.is_empty(),
    })
}

pub fn note_executable(handle: usize, graph: usize) {
    forget_executable(handle);
    if let Some(executable) = executable_of(graph) {
        EXECUTABLES.lock().insert(handle, executable);
    }
}

pub fn forget_executable(handle: usize) {
    let Some(executable) = EXECUTABLES.lock().remove(&handle) else {
        return;
    };
    MAY_HAVE_ORPHANS.fetch_or(executable.has_results, SeqCst);
    ASKED.lock().clear();
}

/// Runs `instantiate`, which may upload a new executable of `graph`, with room for that.
pub fn with_room_for_graph<T>(graph: usize, instantiate: impl FnOnce() -> T) -> T {
    match executable_of(graph) {
        Some(Executable { bytes, .. }) => with_room(bytes, usize::MAX, instantiate),
        None => instantiate(),
    }
}

/// Runs the launch or the upload of the executable graph `handle`, with room for its memory.
#[inline]
pub fn with_room_for_launch<T>(handle: usize, launch: impl FnOnce() -> T) -> T {
    let executables = EXECUTABLES.lock();
    let Some(&Executable { bytes, .. }) = executables.get(&handle) else {
        drop(executables);
        return launch();
    };
    // Graphs share memory while they run one by one, so any launch may take more until the driver has enough for all.
    let enough = match MAY_HAVE_ORPHANS.load(SeqCst) {
        true => usize::MAX,
        false => executables.values().map(|it| it.bytes).sum(),
    };
    drop(executables);
    with_room(bytes, enough, launch)
}

/// Makes room for `bytes` on each device where the driver has less than `enough` for graphs, and then runs `call`.
fn with_room<T>(bytes: usize, enough: usize, call: impl FnOnce() -> T) -> T {
    let needed = LAUNCHING.fetch_add(bytes, SeqCst) + bytes;
    let _launching = OnDrop(|| _ = LAUNCHING.fetch_sub(bytes, SeqCst));
    let relaxed = RelaxedCapture::enter();
    for device in devices::each().into_iter().flatten() {
        let is_in_use = contexts::first(|known| known.device == device).is_some();
        if is_in_use && pool::reserved_for_graphs(device).unwrap_or(0) < enough as u64 {
            make_room(device, needed);
        }
    }
    drop(relaxed);
    call()
}

fn make_room(device: Device, bytes: usize) {
    // The driver leaves a last part of a step unused.
    let too_little = || budget::free_memory(device).filter(|&free| free < bytes + ADDRESS_STEP);
    if too_little().is_none() {
        return;
    }
    pressure::release_caches_on(device);
    let Some(free) = too_little() else {
        return;
    };
    if ASKED
        .lock()
        .get(&device)
        .is_some_and(|asked| asked.0 == free)
    {
        return;
    }
    let asked = neighbours::ask_to_release(device, Duration::ZERO);
    pressure::release_caches_on(device);
    let free = budget::free_memory(device).unwrap_or(0);
    ASKED.lock().insert(device, (free, asked));
}
