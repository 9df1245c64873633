//! Makes room for the memory that a graph's launch will allocate.
//!
//! A retry is no remedy for such a launch. When it fails, driver 580 keeps all the memory that was free, and neither
//! uses that for the next launch nor gives it back at a trim. So the caches give way before any launch that is sure to
//! take memory, or could need more than is free. One that does not fit then waits for freed memory that peers map.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use rangemap::RangeSet;
use smallvec::SmallVec;

use super::pressure::{self, Request};
use super::{budget, readings};
use crate::base::error::Error;
use crate::base::process::OnDrop;
use crate::base::sync::{Mutex, Rank};
use crate::driver::stream::RelaxedCapture;
use crate::driver::vmm::ADDRESS_STEP;
use crate::driver::{Device, graph, sys};
use crate::ipc::export;
use crate::ipc::neighbours::memory::{self as neighbours, Asked};

/// What one graph allocates on one device.
#[derive(Clone, Copy)]
struct Need {
    device: Device,
    bytes: usize,
    /// The most of those bytes that the graph can leave allocated.
    results: usize,
}

type Needs = SmallVec<[Need; 2]>;

/// The executable graphs that allocate, by their handles.
static EXECUTABLES: Mutex<BTreeMap<usize, Needs>> = Mutex::new(Rank::Leaf, BTreeMap::new());
/// Whether the result of a destroyed graph may still have some of the driver's memory for graphs.
static MAY_HAVE_ORPHANS: AtomicBool = AtomicBool::new(false);
/// The bytes of the launches that are under way, which may not have taken their memory yet.
static LAUNCHING: AtomicUsize = AtomicUsize::new(0);
/// For each device that was too full, its free bytes then and the neighbours that were asked. Those cache nothing
/// while they are listed here, so they need no second request while the free bytes stay the same.
static ASKED: Mutex<BTreeMap<Device, (Option<usize>, Asked)>> =
    Mutex::new(Rank::Leaf, BTreeMap::new());

fn needs_of(graph: usize) -> Needs {
    if !readings::has_graph_memory() {
        return Needs::new();
    }
    let nodes = graph::memory_nodes(graph).unwrap_or_default();
    // A graph may allocate again at an address that it has freed, so each free counts once.
    let mut frees = BTreeMap::<usize, isize>::new();
    for address in nodes.freed_addresses {
        *frees.entry(address).or_default() += 1;
    }
    // The driver gives graphs memory in steps of addresses, which allocations may share.
    let mut by_device = BTreeMap::<Device, (RangeSet<usize>, bool)>::new();
    for (device, range) in nodes.allocations.iter().filter(|it| !it.1.is_empty()) {
        let (steps, has_results) = by_device.entry(*device).or_default();
        steps.insert(range.start / ADDRESS_STEP..range.end.div_ceil(ADDRESS_STEP));
        let frees_left = frees.entry(range.start).or_default();
        *frees_left -= 1;
        *has_results |= *frees_left < 0;
    }
    let need = |(device, (steps, has_results)): (_, (RangeSet<usize>, _))| {
        let bytes = steps.iter().map(|steps| steps.len() * ADDRESS_STEP).sum();
        let results = if has_results { bytes } else { 0 };
        Need {
            device,
            bytes,
            results,
        }
    };
    by_device.into_iter().map(need).collect()
}

/// Records that the executable graph `handle` was made or updated from `graph`.
pub fn note_executable(handle: usize, graph: usize) {
    forget_executable(handle);
    let needs = needs_of(graph);
    if !needs.is_empty() {
        EXECUTABLES.lock().insert(handle, needs);
    }
}

pub fn forget_executable(handle: usize) {
    let Some(needs) = EXECUTABLES.lock().remove(&handle) else {
        return;
    };
    MAY_HAVE_ORPHANS.fetch_or(needs.iter().any(|need| need.results > 0), SeqCst);
    ASKED.lock().clear();
}

/// Runs `instantiate`, which may upload a new executable of `graph`, with room for that.
pub fn with_room_for_graph<T>(graph: usize, instantiate: impl FnOnce() -> T) -> T {
    let needs = needs_of(graph);
    let relaxed = RelaxedCapture::enter();
    for need in needs.iter().filter(|it| is_short(it.device, it.bytes)) {
        empty_caches(need.device);
    }
    drop(relaxed);
    instantiate()
}

/// Runs the launch or the upload of the executable graph `handle`, with room for its memory.
#[inline]
pub fn with_room_for_launch<T>(handle: usize, launch: impl FnOnce() -> T) -> T {
    let Some(mut needs) = EXECUTABLES.lock().get(&handle).cloned() else {
        return launch();
    };
    let relaxed = RelaxedCapture::enter();
    needs.retain(|need| may_take_more(need.device));
    if needs.is_empty() {
        drop(relaxed);
        return launch();
    }
    let bytes = needs.iter().map(|need| need.bytes).sum();
    let others = LAUNCHING.fetch_add(bytes, SeqCst);
    let _launching = OnDrop(|| _ = LAUNCHING.fetch_sub(bytes, SeqCst));
    for need @ &Need { device, bytes, .. } in &needs {
        // Other processes may be about to take what is free now, so a launch that is sure to take memory does not rely on it.
        if reserved(device) < bytes || is_short(device, bytes + others) {
            empty_caches(device);
            wait_for_room(need);
        }
    }
    drop(relaxed);
    let outcome = launch();
    let _relaxed = RelaxedCapture::enter();
    for &Need { device, bytes, .. } in &needs {
        let has_asked = ASKED.lock().contains_key(&device);
        if has_asked && !(may_take_more(device) && is_short(device, bytes)) {
            ASKED.lock().remove(&device);
        }
    }
    outcome
}

fn reserved(device: Device) -> usize {
    graph::reserved_memory(device).unwrap_or(0) as usize
}

/// Sums `part` of the needs of all graphs on `device`. The sum has no bound once a destroyed graph has left a result.
fn sum_of_all(device: Device, part: fn(&Need) -> usize) -> usize {
    if MAY_HAVE_ORPHANS.load(SeqCst) {
        return usize::MAX;
    }
    let executables = EXECUTABLES.lock();
    let here = (executables.values().flatten()).filter(|need| need.device == device);
    here.map(part).sum()
}

/// Whether a launch could take memory from `device`. Graphs share memory while they run one by one, so any launch
/// could until the driver has enough for all of them.
fn may_take_more(device: Device) -> bool {
    reserved(device) < sum_of_all(device, |need| need.bytes)
}

/// Whether `bytes` are not known to be free. The driver leaves a last part of a step unused.
fn is_short(device: Device, bytes: usize) -> bool {
    budget::free_memory(device) < Some(bytes + ADDRESS_STEP)
}

/// Has the caches of all processes on `device` give way.
fn empty_caches(device: Device) {
    pressure::release_caches_on(device);
    let free = budget::free_memory(device);
    if ASKED.lock().get(&device).is_some_and(|it| it.0 == free) {
        return;
    }
    let asked = neighbours::ask_to_release(device, Duration::ZERO);
    pressure::release_caches_on(device);
    let free = budget::free_memory(device);
    ASKED.lock().insert(device, (free, asked));
}

/// Tries all that a failed allocation would, if `need` does not fit even with the driver's memory for graphs.
fn wait_for_room(need: &Need) {
    let (device, mut reusable) = (need.device, reserved(need.device));
    // Other graphs' results may fill that memory. The doubt is worth a wait only while peers hold freed memory.
    if !export::held_by_peers(device).is_empty() {
        let others = sum_of_all(device, |need| need.results).saturating_sub(need.results);
        reusable = reusable.saturating_sub(others);
    }
    let missing = need.bytes.saturating_sub(reusable);
    let fits = || match budget::free_memory(device) {
        Some(free) if free < missing => Err(Error::Driver {
            call: "cuGraphLaunch",
            code: sys::CUDA_ERROR_OUT_OF_MEMORY,
        }),
        _ => Ok(()),
    };
    if missing > 0 && fits().is_err() {
        // The launch itself reports a failure.
        let _ = pressure::try_remedies(Request::of(missing, device), fits);
    }
}
