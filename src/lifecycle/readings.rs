//! Writes to the trace what the driver says that this process and its device hold.
//!
//! A report compares these readings with the buffers that it knows. Contexts and modules have no call
//! that names their size, so the calls that may load one are measured. NVML is slow, and is asked only
//! if the device's free memory has changed, and otherwise at intervals that grow with the run.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::base::sync::{Mutex, Rank};
use crate::base::trace::{self, Neighbour, Reading, UNKNOWN};
use crate::base::{logging, process};
use crate::driver::nvml::{Nvml, ProcessInfo};
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Context, Device, Pool, api, devices, graph, sys};
use crate::registry::events::{Operation, Source, Timer};

/// Regular readings may take this long, and one part in this many of the run besides.
const ALLOWANCE: Duration = Duration::from_millis(50);
const PARTS_OF_THE_RUN: u32 = 100;
const MAX_CALLS_WITHOUT_CHANGE: u64 = 1024;
const MAX_KERNELS: usize = 1 << 16;
const LISTED_NEIGHBOURS: usize = 64;

static STARTED: OnceLock<(Option<Nvml>, Instant)> = OnceLock::new();
static POOLS: Mutex<Vec<(Pool, Device)>> = Mutex::new(Rank::Leaf, Vec::new());
/// One bit for each device that has had a reading.
static DEVICES_READ: AtomicU64 = AtomicU64::new(0);
static CALLS_SINCE_CHANGE: Mutex<BTreeMap<usize, u64>> = Mutex::new(Rank::Leaf, BTreeMap::new());
/// What the process held after the last measured call that changed the device's free memory.
static LAST_MEASURED: AtomicU64 = AtomicU64::new(0);
static THREADS_IN_NVML: AtomicUsize = AtomicUsize::new(0);
/// The context of each array, by its handle.
static ARRAYS: Mutex<BTreeMap<usize, Context>> = Mutex::new(Rank::Leaf, BTreeMap::new());
static HAS_GRAPH_MEMORY: AtomicBool = AtomicBool::new(false);

/// Loads NVML if a trace is requested. The caller holds no lock.
pub fn prepare() {
    if trace::is_requested() && STARTED.get().is_none() {
        let _ = STARTED.set((Nvml::start(), Instant::now()));
    }
}

pub fn note_pool(pool: Pool, device: Device) {
    let mut pools = POOLS.lock();
    if !pools.contains(&(pool, device)) {
        pools.push((pool, device));
    }
}

/// Call this before the driver destroys the pool.
pub fn forget_pool(pool: Pool) {
    POOLS.lock().retain(|&(other, _)| other != pool);
}

/// Call this when the program puts an allocation into a graph.
pub fn note_graph_memory() {
    HAS_GRAPH_MEMORY.store(true, Relaxed);
}

pub fn has_graph_memory() -> bool {
    HAS_GRAPH_MEMORY.load(Relaxed)
}

/// Gives the current context's device, and what is in use on it.
fn used_here() -> Option<(Device, u64)> {
    let device = Context::current_device().ok()?;
    let _relaxed = RelaxedCapture::enter().ok()?;
    let (mut free, mut total) = (0, 0);
    api::cuMemGetInfo_v2(&mut free, &mut total).ok()?;
    Some((device, total.saturating_sub(free) as u64))
}

/// Gives this process's bytes on the device, and the other processes there. It does not call CUDA.
/// `has_context` says that the process is certain to be among them.
fn processes(device: Device, has_context: bool) -> Option<(u64, Vec<ProcessInfo>)> {
    static PID_IN_NVML: OnceLock<u32> = OnceLock::new();
    THREADS_IN_NVML.fetch_add(1, Relaxed);
    let _leave = process::OnDrop(|| {
        THREADS_IN_NVML.fetch_sub(1, Relaxed);
    });
    let (nvml, _) = STARTED.get()?;
    let mut all = nvml.as_ref()?.processes(&devices::get(device).ok()?.uuid)?;
    // NVML may give the ids of another PID namespace, but a device's only process is this one.
    if let ([only], true) = (&all[..], has_context) {
        let _ = PID_IN_NVML.set(only.pid);
    }
    let pid = PID_IN_NVML.get().copied().unwrap_or_else(std::process::id);
    let own = all.iter().position(|it| it.pid == pid);
    Some((own.map_or(UNKNOWN, |index| all.remove(index).bytes), all))
}

fn unused_in_pools(device: Device) -> u64 {
    let unused = |pool: Pool| {
        let reserved = pool
            .attribute(sys::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
            .ok()?;
        reserved.checked_sub(pool.attribute(sys::CU_MEMPOOL_ATTR_USED_MEM_CURRENT).ok()?)
    };
    let pools = POOLS.lock();
    let here = pools.iter().filter(|&&(_, other)| other == device);
    here.filter_map(|&(pool, _)| unused(pool)).sum()
}

/// Where CUDA has not said what is `used` on the device, the sum of NVML's processes stands for it.
fn read_nvml(device: Device, used: Option<u64>, has_context: bool) -> Reading {
    let (process, others) = processes(device, has_context).unwrap_or((UNKNOWN, Vec::new()));
    let listed = others
        .iter()
        .map(|it| it.bytes)
        .fold(process, u64::saturating_add);
    Reading {
        device: device.0,
        capacity: devices::get(device).map_or(0, |info| info.total_memory as u64),
        used: used.unwrap_or(listed),
        process,
        ..Reading::default()
    }
}

fn read(device: Device, used: Option<u64>, has_context: bool) -> Reading {
    let _relaxed = RelaxedCapture::enter();
    DEVICES_READ.fetch_or(1 << (device.0 % 64), Relaxed);
    Reading {
        unused_in_pools: unused_in_pools(device),
        reserved_for_graphs: match has_graph_memory() {
            true => graph::reserved_memory(device).unwrap_or(UNKNOWN),
            false => 0,
        },
        ..read_nvml(device, used, has_context)
    }
}

fn devices_read() -> impl Iterator<Item = Device> {
    let all = DEVICES_READ.load(Relaxed);
    (0..64).filter(move |bit| all >> bit & 1 == 1).map(Device)
}

/// Asks only NVML, because a call to CUDA could hang the exit. What the pools hold is therefore unknown.
extern "C" fn read_at_exit() {
    // The exit may come from a signal handler that has interrupted NVML.
    if THREADS_IN_NVML.load(Relaxed) != 0 || !trace::can_record_at_exit() {
        return;
    }
    let has_pools = POOLS.try_lock().is_none_or(|pools| !pools.is_empty());
    for device in devices_read() {
        let mut reading = read_nvml(device, None, false);
        if has_pools || has_graph_memory() {
            (reading.unused_in_pools, reading.reserved_for_graphs) = (UNKNOWN, UNKNOWN);
        }
        trace::record_reading(reading, false);
    }
}

/// Runs an allocation of `size` bytes or a launch, and then takes a reading if one is due.
#[inline(always)]
pub fn after<T>(size: usize, call: impl FnOnce() -> T) -> T {
    let outcome = call();
    if trace::is_on() {
        count_call(size);
    }
    outcome
}

#[cold]
fn count_call(size: usize) {
    static CALLS: AtomicU64 = AtomicU64::new(0);
    static LARGEST: AtomicUsize = AtomicUsize::new(0);
    static SPENT_NANOSECONDS: AtomicU64 = AtomicU64::new(0);
    let calls = CALLS.fetch_add(1, Relaxed) + 1;
    if calls == 1 {
        // The runtime has registered its exit handler by now, so this one runs while its context lasts.
        process::at_exit(read_at_exit);
    }
    // An allocation that is much larger than any before it is likely to make the peak.
    let is_largest = size - size / 8 > LARGEST.load(Relaxed);
    if is_largest {
        LARGEST.store(size, Relaxed);
    }
    let is_due = is_largest || trace::is_milestone(calls);
    let Some((_, started)) = STARTED.get().filter(|_| is_due) else {
        return;
    };
    let began = Instant::now();
    let spent = Duration::from_nanos(SPENT_NANOSECONDS.load(Relaxed));
    if spent <= ALLOWANCE + (began - *started) / PARTS_OF_THE_RUN
        && let Some((current, used)) = used_here()
    {
        trace::record_reading(read(current, Some(used), true), false);
        for device in devices_read().filter(|&device| device != current) {
            trace::record_reading(read(device, None, false), false);
        }
        SPENT_NANOSECONDS.fetch_add(began.elapsed().as_nanos() as u64, Relaxed);
    }
}

/// Runs a call in which the driver may take or return memory of its own, as for a module. Calls with the
/// same `entry_point` are measured only now and then once many in a row have changed nothing.
#[inline]
pub fn measure<T>(entry_point: usize, call: impl FnOnce() -> T) -> T {
    let before = (trace::is_on() && is_worth_measuring(entry_point)).then(used_here);
    let outcome = call();
    if let Some(Some(before)) = before {
        record_change_since(entry_point, before);
    }
    outcome
}

#[cold]
fn is_worth_measuring(entry_point: usize) -> bool {
    let mut all = CALLS_SINCE_CHANGE.lock();
    let calls = all.entry(entry_point).or_default();
    *calls += 1;
    *calls <= MAX_CALLS_WITHOUT_CHANGE || trace::is_milestone(*calls)
}

#[cold]
fn record_change_since(entry_point: usize, (device, before): (Device, u64)) {
    if let Some((_, used)) = used_here().filter(|&now| now.0 == device && now.1 != before) {
        let (taken, reading) = (used.saturating_sub(before), read(device, Some(used), true));
        // A change that is another process's must not keep the measuring going.
        if LAST_MEASURED.swap(reading.process, Relaxed) != reading.process {
            CALLS_SINCE_CHANGE.lock().remove(&entry_point);
        }
        trace::note_caller();
        trace::record_reading(Reading { taken, ..reading }, true);
    }
}

/// Whether a traced process launches this kernel or graph for the first time, which may load it.
#[inline]
pub fn is_first_launch(handle: usize) -> bool {
    static LAUNCHED: Mutex<BTreeSet<usize>> = Mutex::new(Rank::Leaf, BTreeSet::new());
    trace::is_on() && {
        let mut launched = LAUNCHED.lock();
        launched.len() < MAX_KERNELS && launched.insert(handle)
    }
}

pub fn note_new_context(device: Device) {
    if trace::is_on() {
        trace::note_caller();
        let mut reading = read(device, None, true);
        reading.taken = UNKNOWN;
        trace::record_reading(reading, true);
    }
}

/// Notes an array of the current context, or with `None` its end.
pub fn note_array(array: usize, context: Option<Context>) {
    if trace::is_on() {
        match context {
            Some(context) => ARRAYS.lock().insert(array, context),
            None => ARRAYS.lock().remove(&array),
        };
    }
}

/// Records the frees of the arrays that have ended with their contexts.
pub fn end_arrays_of(contexts: &[Context]) {
    let mut arrays = ARRAYS.lock();
    arrays.retain(|&array, context| {
        let (has_ended, range) = (contexts.contains(context), array..array);
        if has_ended {
            Timer::UNTIMED.record(Operation::Free, Source::Array, Device(-1), &range, 0);
        }
        !has_ended
    });
}

/// Tells the summary and the trace that a context has ended. Call this after the frees of its buffers.
pub fn note_ended_context(device: Device) {
    trace::end_context();
    if trace::is_on() {
        let mut reading = read(device, None, false);
        reading.ended_context = true;
        trace::record_reading(reading, false);
    }
}

/// Gives a process's name and its parent.
fn name_and_parent(pid: u32) -> Option<(String, u32)> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let field = |name| {
        status
            .lines()
            .find_map(|line| Some(line.strip_prefix(name)?.trim()))
    };
    Some((field("Name:")?.to_owned(), field("PPid:")?.parse().ok()?))
}

/// Whether `pid` is a rank of this job: it runs the same program, and has the same parent or
/// grandparent.
fn is_same_job(pid: u32) -> Option<bool> {
    let ((name, parent), (own_name, own_parent)) =
        (name_and_parent(pid)?, name_and_parent(std::process::id())?);
    let grandparent = |parent| Some(name_and_parent(parent)?.1).filter(|&it| it > 1);
    let are_cousins = || grandparent(parent).is_some_and(|it| Some(it) == grandparent(own_parent));
    Some(logging::rank().is_some() && name == own_name && (parent == own_parent || are_cousins()))
}

/// Lists the other processes that have memory on the device, the largest first.
pub fn neighbours(device: Device) -> Option<Vec<Neighbour>> {
    let has_context = Context::current_device() == Ok(device);
    let (own, mut others) = processes(device, has_context)?;
    // A list that does not tell which process is this one would name it among the others.
    if own == UNKNOWN && has_context {
        return None;
    }
    others.retain(|it| it.bytes != 0 && it.bytes != UNKNOWN);
    others.sort_by_key(|it| std::cmp::Reverse(it.bytes));
    others.truncate(LISTED_NEIGHBOURS);
    let describe = |it: &ProcessInfo| Neighbour {
        pid: it.pid,
        bytes: it.bytes,
        is_same_job: is_same_job(it.pid) == Some(true),
        name: name_and_parent(it.pid).unwrap_or_default().0,
    };
    Some(others.iter().map(describe).collect())
}
