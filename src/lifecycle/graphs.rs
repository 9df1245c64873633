//! Makes room for the memory that a graph's launch will allocate.
//!
//! A retry is no remedy for such a launch. When it fails, driver 580 keeps all the memory that was free, and neither
//! uses that for the next launch nor gives it back at a trim. So the caches give way before any launch that is sure to
//! take memory, or could need more than is free. One that does not fit then waits for freed memory that peers map.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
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
use crate::ipc::{export, import};

/// What one graph allocates on one device.
#[derive(Clone, Copy)]
struct Need {
    device: Device,
    bytes: usize,
    /// The most of those bytes that the graph can leave allocated.
    results: usize,
    has_launched: bool,
}

type Needs = SmallVec<[Need; 2]>;

/// What earlier launches have left behind on one device.
#[derive(Default)]
struct History {
    /// The sums of the needs of destroyed graphs, which may still be running, and whose results may still be live.
    destroyed_bytes: usize,
    destroyed_results: usize,
    /// The graph that last took memory, and the driver's memory for graphs after that launch.
    last_launch: Option<(usize, usize)>,
    /// The free bytes when the device was too full, and the neighbours that were asked. Those cache nothing while
    /// they are listed here, so they need no second request while the free bytes stay the same.
    asked: Option<(Option<usize>, Asked)>,
}

/// The executable graphs that allocate, by their handles.
static EXECUTABLES: Mutex<BTreeMap<usize, Needs>> = Mutex::new(Rank::Leaf, BTreeMap::new());
static HISTORIES: Mutex<BTreeMap<Device, History>> = Mutex::new(Rank::Leaf, BTreeMap::new());
/// The bytes of the launches that are under way, which may not have taken their memory yet.
static LAUNCHING: AtomicUsize = AtomicUsize::new(0);

fn with_history<T>(device: Device, use_it: impl FnOnce(&mut History) -> T) -> T {
    use_it(HISTORIES.lock().entry(device).or_default())
}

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
            has_launched: false,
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
    for need in needs {
        with_history(need.device, |history| {
            history.destroyed_bytes = history.destroyed_bytes.saturating_add(need.bytes);
            history.destroyed_results = history.destroyed_results.saturating_add(need.results);
            history.last_launch.take_if(|last| last.0 == handle);
            history.asked = None;
        });
    }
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

/// Runs the launch or the upload of the executable graph `handle`, with room for its memory, and gives its code.
#[inline]
pub fn with_room_for_launch(handle: usize, launch: impl FnOnce() -> i32) -> i32 {
    let Some(mut needs) = EXECUTABLES.lock().get(&handle).cloned() else {
        return launch();
    };
    let relaxed = RelaxedCapture::enter();
    needs.retain(|need| may_take_more(handle, need));
    if needs.is_empty() {
        drop(relaxed);
        return launch();
    }
    let bytes = needs.iter().map(|need| need.bytes).sum();
    let others = LAUNCHING.fetch_add(bytes, SeqCst);
    let _launching = OnDrop(|| _ = LAUNCHING.fetch_sub(bytes, SeqCst));
    let mut until_launched = Vec::new();
    for need in &needs {
        if is_short(need.device, need.bytes + others) {
            let has_gained = empty_caches(need.device);
            wait_for_room(need, has_gained || is_freed_memory_mapped(need.device));
        } else if expects_to_take_more(need) {
            // Other processes may be about to take what is free now.
            until_launched.push(neighbours::ask_all_briefly(need.device));
        }
    }
    drop(relaxed);
    let code = launch();
    let _relaxed = RelaxedCapture::enter();
    for need in &needs {
        note_launch(handle, need, code == sys::CUDA_SUCCESS);
    }
    code
}

fn note_launch(handle: usize, need: &Need, has_succeeded: bool) {
    if let Some(needs) = EXECUTABLES.lock().get_mut(&handle) {
        (needs.iter_mut()).for_each(|need| need.has_launched |= has_succeeded);
    }
    let (device, reserved) = (need.device, reserved(need.device));
    let has_asked = with_history(device, |history| {
        history.last_launch = has_succeeded.then_some((handle, reserved));
        history.asked.is_some()
    });
    // The neighbours stay paused while graphs that take turns would have to ask them again and again.
    let has_others = live_sum(device, |need| need.bytes) > need.bytes;
    let may_grow = reserved < need.bytes || (has_others && reserved < all_bytes(device));
    if has_asked && !(may_grow && is_short(device, need.bytes)) {
        with_history(device, |history| history.asked = None);
    }
}

fn reserved(device: Device) -> usize {
    graph::reserved_memory(device).unwrap_or(0) as usize
}

/// Sums `part` of the needs of the graphs on `device` that have not been destroyed.
fn live_sum(device: Device, part: fn(&Need) -> usize) -> usize {
    let executables = EXECUTABLES.lock();
    let here = (executables.values().flatten()).filter(|need| need.device == device);
    here.map(part).sum()
}

/// The most that all graphs on `device`, destroyed or not, can have at once.
fn all_bytes(device: Device) -> usize {
    let destroyed = with_history(device, |history| history.destroyed_bytes);
    destroyed.saturating_add(live_sum(device, |need| need.bytes))
}

/// Whether a launch could take memory from the device. Graphs share memory while they run one by one, so any launch
/// could until the driver has enough for all of them. A graph keeps its memory until another is launched, or a trim.
fn may_take_more(handle: usize, need: &Need) -> bool {
    let reserved = reserved(need.device);
    let is_repeat = with_history(need.device, |it| it.last_launch == Some((handle, reserved)));
    reserved < need.bytes || (!is_repeat && reserved < all_bytes(need.device))
}

/// Whether the driver's memory for graphs is too little. A first launch does not count on what others' results may fill.
fn expects_to_take_more(need: &Need) -> bool {
    let least = match need.has_launched {
        true => need.bytes,
        false => need.bytes - need.results + live_sum(need.device, |need| need.results),
    };
    reserved(need.device) < least
}

/// Whether `bytes` are not known to be free. The driver leaves a last part of a step unused.
fn is_short(device: Device, bytes: usize) -> bool {
    budget::free_memory(device) < Some(bytes + ADDRESS_STEP)
}

/// Has the caches of all processes on `device` give way, and says whether a neighbour has just released something.
fn empty_caches(device: Device) -> bool {
    pressure::release_caches_on(device);
    let free = budget::free_memory(device);
    let is_unchanged = |it: &mut History| it.asked.as_ref().is_some_and(|asked| asked.0 == free);
    // A process with no context on the device cannot read its free bytes, and so asks each time.
    if free.is_some() && with_history(device, is_unchanged) {
        return false;
    }
    let asked = neighbours::ask_to_release(device, Duration::ZERO);
    import::close_released(Duration::ZERO);
    pressure::release_caches_on(device);
    let (free, has_gained) = (budget::free_memory(device), asked.has_gained());
    with_history(device, |history| history.asked = Some((free, asked)));
    has_gained
}

/// Whether this process or a neighbour still maps memory that its owner has freed.
fn is_freed_memory_mapped(device: Device) -> bool {
    let by_neighbours = |it: &mut History| it.asked.as_ref().is_some_and(|it| it.1.backlog > 0);
    !export::held_by_peers(device).is_empty()
        || import::backlog() > 0
        || with_history(device, by_neighbours)
}

/// Tries all that a failed allocation would, if `need` does not fit even with the driver's memory for graphs.
fn wait_for_room(need: &Need, may_be_mapped: bool) {
    let (device, mut reusable) = (need.device, reserved(need.device));
    // Other graphs' results may fill that memory. The doubt is worth a wait only while freed memory may be mapped.
    if may_be_mapped {
        let live = live_sum(device, |need| need.results).saturating_sub(need.results);
        let destroyed = with_history(device, |history| history.destroyed_results);
        reusable = reusable.saturating_sub(live).saturating_sub(destroyed);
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
