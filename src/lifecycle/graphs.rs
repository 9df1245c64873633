//! Makes room for the memory that a graph's launch will allocate.
//!
//! A retry is no remedy for such a launch. When it fails, driver 580 keeps all the memory that was free, and neither
//! uses that for the next launch nor gives it back at a trim. So the caches give way before any launch that could
//! need more than is free. Only a launch that would certainly fail also waits for freed memory that peers still map.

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
use crate::ipc::neighbours::memory::{self as neighbours, Asked};

/// What one graph allocates on one device.
#[derive(Clone, Copy)]
struct Need {
    device: Device,
    bytes: usize,
    /// Whether the graph leaves some of that memory allocated.
    has_results: bool,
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
    let need = |(device, (steps, has_results)): (_, (RangeSet<usize>, _))| Need {
        device,
        bytes: steps.iter().map(|steps| steps.len() * ADDRESS_STEP).sum(),
        has_results,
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
    MAY_HAVE_ORPHANS.fetch_or(needs.iter().any(|need| need.has_results), SeqCst);
    ASKED.lock().clear();
}

/// Runs `instantiate`, which may upload a new executable of `graph`, with room for that.
pub fn with_room_for_graph<T>(graph: usize, instantiate: impl FnOnce() -> T) -> T {
    let needs = needs_of(graph);
    let relaxed = RelaxedCapture::enter();
    for need in &needs {
        empty_caches_if_short(need.device, need.bytes);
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
    for need in &needs {
        if empty_caches_if_short(need.device, need.bytes + others) {
            wait_for_room(need.device, need.bytes);
        }
    }
    drop(relaxed);
    let outcome = launch();
    let _relaxed = RelaxedCapture::enter();
    for need in needs.iter().filter(|need| !may_take_more(need.device)) {
        ASKED.lock().remove(&need.device);
    }
    outcome
}

fn reserved(device: Device) -> usize {
    graph::reserved_memory(device).unwrap_or(0) as usize
}

/// Whether a launch could take memory from `device`. Graphs share memory while they run one by one, so any launch
/// could until the driver has enough for all of them.
fn may_take_more(device: Device) -> bool {
    let reserved = reserved(device);
    let executables = EXECUTABLES.lock();
    let here = (executables.values().flatten()).filter(|need| need.device == device);
    MAY_HAVE_ORPHANS.load(SeqCst) || reserved < here.map(|need| need.bytes).sum()
}

/// Has the caches of all processes give way unless `bytes` are known to be free, and says whether they still are not.
fn empty_caches_if_short(device: Device, bytes: usize) -> bool {
    // The driver leaves a last part of a step unused.
    let is_enough = |free: Option<usize>| free >= Some(bytes + ADDRESS_STEP);
    if is_enough(budget::free_memory(device)) {
        return false;
    }
    pressure::release_caches_on(device);
    let mut free = budget::free_memory(device);
    let has_asked = ASKED.lock().get(&device).is_some_and(|it| it.0 == free);
    if !is_enough(free) && !has_asked {
        let asked = neighbours::ask_to_release(device, Duration::ZERO);
        pressure::release_caches_on(device);
        free = budget::free_memory(device);
        ASKED.lock().insert(device, (free, asked));
    }
    !is_enough(free)
}

/// Tries all that a failed allocation would, if `bytes` do not fit even with all of the driver's memory for graphs.
fn wait_for_room(device: Device, bytes: usize) {
    let missing = bytes.saturating_sub(reserved(device));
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
