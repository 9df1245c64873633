//! Makes room for the memory that a graph's launch will allocate. `graph_needs.rs` says how much that is.
//!
//! A retry is no remedy for such a launch. When it fails, driver 580 keeps all the memory that was free, and neither
//! uses that for the next launch nor gives it back at a trim. So the caches give way before any launch that could
//! need more than is free. One that does not fit then waits for freed memory that peers map.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use super::budget;
use super::graph_needs::{Graph, Need};
use super::pressure::{self, Request};
use crate::base::error::Error;
use crate::base::process::OnDrop;
use crate::base::sync::{Mutex, Rank};
use crate::driver::stream::RelaxedCapture;
use crate::driver::vmm::ADDRESS_STEP;
use crate::driver::{Device, StreamRef, graph, sys};
use crate::ipc::neighbours::launchers;
use crate::ipc::neighbours::memory::{self as neighbours, Asked};

/// What earlier launches have left behind on one device.
#[derive(Default)]
struct History {
    has_joined_launchers: bool,
    /// The sum of the needs of destroyed graphs, which may still be running, and whose results may still be live.
    destroyed_bytes: usize,
    /// The graph that last took memory, and the driver's memory for graphs after that launch.
    last_launch: Option<(usize, usize)>,
    /// The free bytes when the device was too full, and the neighbours that were asked. Those cache nothing while
    /// they are listed here, so they need no second request while the free bytes stay the same.
    asked: Option<(Option<usize>, Asked)>,
}

/// The executable graphs that allocate or free, by their handles.
static EXECUTABLES: Mutex<BTreeMap<usize, Arc<Graph>>> = Mutex::new(Rank::Leaf, BTreeMap::new());
static HISTORIES: Mutex<BTreeMap<Device, History>> = Mutex::new(Rank::Leaf, BTreeMap::new());
/// The bytes of the launches that are under way, which may not have taken their memory yet.
static LAUNCHING: AtomicUsize = AtomicUsize::new(0);

fn with_history<T>(device: Device, use_it: impl FnOnce(&mut History) -> T) -> T {
    use_it(HISTORIES.lock().entry(device).or_default())
}

/// Records that the executable graph `handle` was made or updated from `graph`.
pub fn note_executable(handle: usize, graph: usize) {
    forget_executable(handle);
    let Some(graph) = Graph::read(graph) else {
        return;
    };
    for &Need { device, .. } in &graph.needs {
        if !with_history(device, |it| {
            std::mem::replace(&mut it.has_joined_launchers, true)
        }) {
            launchers::join(device);
        }
    }
    EXECUTABLES.lock().insert(handle, Arc::new(graph));
}

pub fn forget_executable(handle: usize) {
    let Some(graph) = EXECUTABLES.lock().remove(&handle) else {
        return;
    };
    for need in &graph.needs {
        with_history(need.device, |history| {
            history.destroyed_bytes = history.destroyed_bytes.saturating_add(need.bytes);
            history.last_launch.take_if(|last| last.0 == handle);
            history.asked = None;
        });
    }
}

/// Runs `instantiate`, which may upload a new executable of `graph`, with room for that.
pub fn with_room_for_graph<T>(graph: usize, instantiate: impl FnOnce() -> T) -> T {
    let needs = Graph::read(graph).map(|it| it.needs).unwrap_or_default();
    let relaxed = RelaxedCapture::enter();
    for need in needs.iter().filter(|it| is_short(it.device, it.bytes)) {
        empty_caches(need.device);
    }
    drop(relaxed);
    instantiate()
}

/// Runs the launch of the executable graph `handle`, with room for its memory, and gives its code.
#[inline]
pub fn with_room_for_launch(handle: usize, stream: StreamRef, launch: impl FnOnce() -> i32) -> i32 {
    let Some(graph) = EXECUTABLES.lock().get(&handle).cloned() else {
        return launch();
    };
    let code = with_room(handle, &graph, stream, launch);
    if code == sys::CUDA_SUCCESS {
        graph.note_launch(stream);
    }
    code
}

/// As [`with_room_for_launch`], for an upload, which takes the memory and leaves no result.
pub fn with_room_for_upload(handle: usize, stream: StreamRef, upload: impl FnOnce() -> i32) -> i32 {
    let Some(graph) = EXECUTABLES.lock().get(&handle).cloned() else {
        return upload();
    };
    with_room(handle, &graph, stream, upload)
}

fn with_room(
    handle: usize,
    graph: &Graph,
    stream: StreamRef,
    take_memory: impl FnOnce() -> i32,
) -> i32 {
    let relaxed = RelaxedCapture::enter();
    let needs: Vec<&Need> = (graph.needs.iter().filter(|it| may_take_more(handle, it))).collect();
    let bytes = needs.iter().map(|need| need.bytes).sum();
    let others = LAUNCHING.fetch_add(bytes, SeqCst);
    let _launching = OnDrop(|| _ = LAUNCHING.fetch_sub(bytes, SeqCst));
    needs
        .iter()
        .for_each(|need| make_room(need, stream, others));
    drop(relaxed);
    let code = take_memory();
    let _relaxed = (!needs.is_empty()).then(RelaxedCapture::enter);
    for need in needs {
        let launch = (code == sys::CUDA_SUCCESS).then(|| (handle, reserved(need.device)));
        with_history(need.device, |history| history.last_launch = launch);
    }
    graph.needs.iter().for_each(let_neighbours_cache_if_room);
    code
}

/// Makes room for `need`, beside the `others` bytes that this process's other launches are taking.
fn make_room(need: &Need, stream: StreamRef, others: usize) {
    let reusable = reserved(need.device).saturating_sub(need.results_of_others(stream));
    let missing = need.bytes.saturating_sub(reusable);
    // Neighbours may launch at the same moment. If each counts its own need for them all, the largest sees any shortage.
    let processes = match missing {
        0 => 1,
        _ => launchers::count(need.device),
    };
    if is_short(need.device, (need.bytes + others) * processes) {
        empty_caches(need.device);
        wait_for_room(need.device, missing);
    }
}

/// Ends the neighbours' pause, unless graphs that take turns would have to ask them again and again.
fn let_neighbours_cache_if_room(need: &Need) {
    let device = need.device;
    if with_history(device, |history| history.asked.is_none()) {
        return;
    }
    let _relaxed = RelaxedCapture::enter();
    let (reserved, has_others) = (reserved(device), live_bytes(device) > need.bytes);
    let may_grow = reserved < need.bytes || (has_others && reserved < all_bytes(device));
    if !(may_grow && is_short(device, need.bytes)) {
        with_history(device, |history| history.asked = None);
    }
}

fn reserved(device: Device) -> usize {
    graph::reserved_memory(device).unwrap_or(0) as usize
}

/// Sums the needs of the graphs on `device` that have not been destroyed.
fn live_bytes(device: Device) -> usize {
    let executables = EXECUTABLES.lock();
    let needs = executables.values().flat_map(|graph| &graph.needs);
    let here = needs.filter(|need| need.device == device);
    here.map(|need| need.bytes).sum()
}

/// The most that all graphs on `device`, destroyed or not, can have at once.
fn all_bytes(device: Device) -> usize {
    let destroyed = with_history(device, |history| history.destroyed_bytes);
    destroyed.saturating_add(live_bytes(device))
}

/// Whether a launch could take memory from the device. Graphs share memory while they run one by one, so any launch
/// could until the driver has enough for all of them. A graph keeps its memory until another is launched, or a trim.
fn may_take_more(handle: usize, need: &Need) -> bool {
    let reserved = reserved(need.device);
    let is_repeat = with_history(need.device, |it| it.last_launch == Some((handle, reserved)));
    reserved < need.bytes || (!is_repeat && reserved < all_bytes(need.device))
}

/// Whether `bytes` are not known to be free. The driver leaves a last part of a step unused.
fn is_short(device: Device, bytes: usize) -> bool {
    budget::free_memory(device) < Some(bytes + ADDRESS_STEP)
}

/// Has the caches of all processes on `device` give way.
fn empty_caches(device: Device) {
    pressure::release_caches_on(device);
    let free = budget::free_memory(device);
    let is_unchanged = |it: &mut History| it.asked.as_ref().is_some_and(|asked| asked.0 == free);
    // A process with no context on the device cannot read its free bytes, and so asks each time.
    if free.is_some() && with_history(device, is_unchanged) {
        return;
    }
    let asked = neighbours::ask_to_release(device, Duration::ZERO);
    pressure::release_caches_on(device);
    let free = budget::free_memory(device);
    with_history(device, |history| history.asked = Some((free, asked)));
}

/// Tries all that a failed allocation would, if `missing` bytes are not free.
fn wait_for_room(device: Device, missing: usize) {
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
