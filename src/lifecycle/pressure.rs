//! How the caches give way when device memory is short. `unfinished.rs` has the waits for GPU work.

use std::time::{Duration, Instant};

use super::budget::{self, Pause};
use super::owner::{self, Memory, cached_bytes};
use super::unfinished::{self, Unfinished};
use super::{dma_bufs, readings};
use crate::base::config::settings;
use crate::base::error::{Error, Result};
use crate::base::trace::{self, OutOfMemory};
use crate::driver::{Context, Device, devices};
use crate::ipc::neighbours::memory::{self as neighbours, GaveWay};
use crate::ipc::{export, import, ranks};
use crate::registry::{self, State};

/// Peers get this long to let go of freed memory before an allocation fails for want of it.
const PEER_TIMEOUT: Duration = Duration::from_millis(250);

pub fn release_caches_on(device: Device) {
    owner::stores().for_each(|store| store.give_way(device));
}

pub fn release_caches() {
    dma_bufs::close_all();
    owner::stores().for_each(|store| store.shrink(Memory::Host, 0));
    if owner::stores().next().is_some() {
        devices::each()
            .into_iter()
            .flatten()
            .for_each(release_caches_on);
    }
}

/// The program has freed this memory, so the driver must not find it there for the program's call.
pub fn release_if_cached(address: usize) {
    if let Some(entry) = registry::find(address).filter(|entry| entry.state == State::Cached) {
        release_caches_on(entry.location.device);
    }
}

/// From now on, this user's other processes may ask this one to empty its caches on `device`.
pub fn let_neighbours_ask(device: Device) {
    neighbours::join(device, give_way_to_neighbour);
}

fn give_way_to_neighbour(device: Device) -> GaveWay {
    let (pause, before) = (Pause::on(device), cached_bytes(device));
    release_caches_on(device);
    GaveWay {
        has_released: cached_bytes(device) < before,
        _until_served: Box::new(pause),
    }
}

/// What an allocation asks for, as far as that is known.
#[derive(Debug, Clone, Copy, Default)]
pub struct Request {
    /// This is 0 for a call that takes memory without naming a size.
    pub size: usize,
    /// `None` stands for the current context's.
    pub device: Option<Device>,
}

impl Request {
    pub fn of(size: usize, device: Device) -> Request {
        Request {
            size,
            device: Some(device),
        }
    }
}

/// Runs `allocate`, and again after making room if the device was full.
#[inline]
pub fn make_room<T>(request: Request, mut allocate: impl FnMut() -> Result<T>) -> Result<T> {
    let allocated = match allocate() {
        Err(error) if error.is_out_of_memory() => retry_with_room(request, allocate),
        outcome => outcome,
    }?;
    if let Some(device) = request.device {
        budget::note_allocation(device, request.size);
    }
    Ok(allocated)
}

/// Call this when `allocate` has just failed for want of memory.
#[cold]
pub fn retry_with_room<T>(request: Request, allocate: impl FnMut() -> Result<T>) -> Result<T> {
    if !trace::wants_events() {
        return try_remedies(request, allocate);
    }
    let device = request.device.or_else(|| Context::current_device().ok());
    let cached = device.map_or(0, cached_bytes);
    let outcome = try_remedies(request, allocate);
    if outcome.as_ref().is_err_and(Error::is_out_of_memory) {
        trace_failure(request.size, device, cached);
    }
    outcome
}

fn trace_failure(requested: usize, device: Option<Device>, cached: usize) {
    let info = device.and_then(|device| devices::get(device).ok());
    let peers = device.map(export::held_by_peers).unwrap_or_default();
    trace::note_caller();
    let failure = OutOfMemory {
        device: device.map_or(OutOfMemory::NO_DEVICE, |device| device.0),
        stack: 0,
        requested: requested as u64,
        capacity: info.map_or(0, |info| info.total_memory as u64),
        free: device
            .and_then(budget::free_memory)
            .map_or(trace::UNKNOWN, |free| free as u64),
        cached: cached as u64,
        held_by_peers: peers.iter().map(|&(_, bytes)| bytes as u64).sum(),
    };
    trace::record_out_of_memory(failure, device.and_then(readings::neighbours));
}

/// As [`retry_with_room`], where a failure is not yet the program's. The cheapest come first.
pub fn try_remedies<T>(request: Request, mut allocate: impl FnMut() -> Result<T>) -> Result<T> {
    let is_short = |outcome: &Result<T>| outcome.as_ref().is_err_and(Error::is_out_of_memory);
    let device = request.device.or_else(|| Context::current_device().ok());
    let _pause = device.map(Pause::on);
    release_caches();
    import::close_released(Duration::ZERO);
    let mut outcome = allocate();
    let could_fit =
        |&device: &Device| devices::get(device).is_ok_and(|info| request.size < info.total_memory);
    let Some(device) = device.filter(|device| is_short(&outcome) && could_fit(device)) else {
        return outcome;
    };
    // Those who answer cache nothing more until this list goes. Others may begin to cache meanwhile.
    let mut asked = Vec::new();
    while is_short(&outcome) && asked.last().is_none_or(neighbours::Asked::has_gained) {
        asked.push(neighbours::ask_to_release(device, Duration::ZERO));
        release_caches_on(device);
        outcome = allocate();
    }
    let mut retry = |outcome: &mut Result<T>| {
        release_caches_on(device);
        *outcome = allocate();
        !is_short(outcome)
    };
    let began = Instant::now();
    for store in owner::stores() {
        if is_short(&outcome) {
            store.wait_for_work(device, request.size, &mut || retry(&mut outcome));
        }
    }
    // Stock would not have had such mappings, and so would have had the memory that they hold.
    let has_time = began.elapsed() < settings().pool_timeout;
    if is_short(&outcome) && has_time && ranks::has_one_that_adds_mappings() {
        let retry = &mut || retry(&mut outcome);
        unfinished::wait(device, request.size, Unfinished::default, retry);
    }
    if is_short(&outcome) && cached_bytes(device) > 0 {
        retry(&mut outcome);
    }
    let peers_are_done_by = export::last_notice().map(|told| told + PEER_TIMEOUT);
    while is_short(&outcome) && peers_are_done_by.is_some_and(|deadline| Instant::now() < deadline)
    {
        std::thread::sleep(Duration::from_millis(2));
        retry(&mut outcome);
    }
    if is_short(&outcome) {
        name_peers_that_hold_memory(device);
    }
    outcome
}

/// Nothing else would tell the user why memory that the program has freed is missing.
fn name_peers_that_hold_memory(device: Device) {
    let name = |&(pid, bytes): &(u32, usize)| match pid {
        0 => format!("{bytes} bytes by a process in another PID namespace"),
        _ => format!("{bytes} bytes by pid {pid}"),
    };
    let peers: Vec<String> = export::held_by_peers(device).iter().map(name).collect();
    if !peers.is_empty() {
        let peers = peers.join(", ");
        log::warn!(
            "{device} is out of memory, and peers still map what this process has freed: {peers}"
        );
    }
}
