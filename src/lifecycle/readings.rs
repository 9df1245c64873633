//! Writes to the trace what the driver says that this process and its device hold.
//!
//! A report compares these readings with the buffers that it knows. Contexts and modules have no call
//! that names their size, so the calls that may load one are measured. NVML is slow, and is asked only
//! if the device's free memory has changed, and otherwise at intervals that grow with the run.

use std::collections::BTreeSet;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crate::base::sync::{Mutex, Rank};
use crate::base::trace::{self, Neighbour, Reading, UNKNOWN};
use crate::base::{launcher, process};
use crate::driver::nvml::{Nvml, ProcessInfo};
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Context, Device, Pool, api, devices, pool, sys};

/// Regular readings may take this long, and one part in this many of the run besides.
const ALLOWANCE: Duration = Duration::from_millis(50);
const PARTS_OF_THE_RUN: u32 = 100;
const MAX_KERNELS: usize = 1 << 16;
const LISTED_NEIGHBOURS: usize = 64;

static STARTED: OnceLock<(Option<Nvml>, Instant)> = OnceLock::new();
static POOLS: Mutex<Vec<(Pool, Device)>> = Mutex::new(Rank::Leaf, Vec::new());
/// This has a bit for each device that has had a reading.
static DEVICES_READ: AtomicU64 = AtomicU64::new(0);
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

pub fn note_graph_memory() {
    HAS_GRAPH_MEMORY.store(true, Relaxed);
}

/// Gives the current context's device, and what is in use on it.
fn used_here() -> Option<(Device, u64)> {
    let (device, _relaxed) = (
        Context::current_device().ok()?,
        RelaxedCapture::enter().ok()?,
    );
    let (mut free, mut total) = (0, 0);
    api::cuMemGetInfo_v2(&mut free, &mut total).ok()?;
    Some((device, total.saturating_sub(free) as u64))
}

/// Gives this process's bytes on the device, and the other processes there. It does not call CUDA.
/// `has_context` says that the process is certain to be among them.
fn processes(device: Device, has_context: bool) -> Option<(u64, Vec<ProcessInfo>)> {
    static PID_IN_NVML: OnceLock<u32> = OnceLock::new();
    let mut all = STARTED
        .get()?
        .0
        .as_ref()?
        .processes(&devices::get(device).ok()?.uuid)?;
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
        reserved_for_graphs: match HAS_GRAPH_MEMORY.load(Relaxed) {
            true => pool::reserved_for_graphs(device).unwrap_or(0),
            false => 0,
        },
        ..read_nvml(device, used, has_context)
    }
}

/// A call to CUDA could hang the exit, so a process whose pools would have to be asked has no last reading.
extern "C" fn read_at_exit() {
    let has_no_pools = || POOLS.try_lock().is_some_and(|pools| pools.is_empty());
    if trace::can_record_at_exit() && has_no_pools() && !HAS_GRAPH_MEMORY.load(Relaxed) {
        let devices = (0..64).filter(|device| DEVICES_READ.load(Relaxed) >> device & 1 == 1);
        devices.for_each(|device| {
            trace::record_reading(read_nvml(Device(device), None, false), false)
        });
    }
}

/// Counts an allocation or a launch that is about to begin, and takes a reading if one is due.
#[inline(always)]
pub fn count_call() {
    if trace::is_on() {
        count_traced_call();
    }
}

#[cold]
fn count_traced_call() {
    static CALLS: AtomicU64 = AtomicU64::new(0);
    static SPENT_NANOSECONDS: AtomicU64 = AtomicU64::new(0);
    let calls = CALLS.fetch_add(1, Relaxed) + 1;
    if calls == 1 {
        // The runtime has registered its exit handler by now, so this one runs while its context lasts.
        process::at_exit(read_at_exit);
    }
    let is_due = trace::is_milestone(calls);
    let Some((_, started)) = STARTED.get().filter(|_| is_due) else {
        return;
    };
    let (began, spent) = (
        Instant::now(),
        Duration::from_nanos(SPENT_NANOSECONDS.load(Relaxed)),
    );
    if spent <= ALLOWANCE + (began - *started) / PARTS_OF_THE_RUN {
        if let Some((device, used)) = used_here() {
            trace::record_reading(read(device, Some(used), true), false);
        }
        SPENT_NANOSECONDS.fetch_add(began.elapsed().as_nanos() as u64, Relaxed);
    }
}

/// Runs a call in which the driver may take or return memory of its own, as for a module.
#[inline]
pub fn measure<T>(call: impl FnOnce() -> T) -> T {
    let before = trace::is_on().then(used_here).flatten();
    let outcome = call();
    if let Some(before) = before {
        record_change_since(before);
    }
    outcome
}

#[cold]
fn record_change_since((device, before): (Device, u64)) {
    if let Some((_, used)) = used_here().filter(|&now| now.0 == device && now.1 != before) {
        let taken = used.saturating_sub(before);
        trace::note_caller();
        trace::record_reading(
            Reading {
                taken,
                ..read(device, Some(used), true)
            },
            true,
        );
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
        trace::record_reading(
            Reading {
                taken: UNKNOWN,
                ..read(device, None, true)
            },
            true,
        );
    }
}

pub fn note_ended_context(device: Device) {
    if trace::is_on() {
        trace::record_reading(
            Reading {
                ended_context: true,
                ..read(device, None, false)
            },
            false,
        );
    }
}

/// Gives a process's name and its parent.
fn identity(pid: u32) -> Option<(String, String)> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
    Some((
        field("Name:")?.trim().to_owned(),
        field("PPid:")?.to_owned(),
    ))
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
    let rank = launcher::placement().and(identity(std::process::id()));
    let describe = |it: &ProcessInfo| {
        let other = identity(it.pid);
        Neighbour {
            pid: it.pid,
            bytes: it.bytes,
            is_same_job: rank.is_some() && other == rank,
            name: other.unwrap_or_default().0,
        }
    };
    Some(
        others
            .iter()
            .take(LISTED_NEIGHBOURS)
            .map(describe)
            .collect(),
    )
}
