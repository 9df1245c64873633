//! Makes a failed allocation wait for freed memory that stock would have had room in, and that GPU work still
//! keeps from the device. The work could itself be waiting for this thread, so each wait has a time limit.

use std::time::{Duration, Instant};

use super::{budget, owner};
use crate::base::config::settings;
use crate::base::sync::{Mutex, Rank};
use crate::driver::Device;
use crate::ipc::neighbours::memory as neighbours;
use crate::ipc::{export, import, ranks};

/// Freed memory that GPU work keeps from the device.
#[derive(Default)]
pub struct Unfinished {
    pub bytes: usize,
    /// A number that changes when the oldest of that work ends.
    pub oldest: Option<u64>,
}

/// What a wait that timed out was waiting for. No call waits for the same thing again.
#[derive(PartialEq)]
enum Awaited {
    Work(u64),
    /// The time at which peers were last told of a free, and the bytes that are mapped.
    Peers(Option<Instant>, usize),
}

/// Has this process and its neighbours close the freed buffers that they map, and gives the bytes that busy GPUs
/// still hold up. Each process holds its launches back for up to `patience`.
fn close_backlogs(device: Device, patience: Duration) -> usize {
    import::close_released(patience);
    let ask = || neighbours::ask_to_release(device, patience).backlog;
    // An owner that has put off its free can make it only after the last close, so it is asked once more.
    match ask().saturating_add(import::backlog()) {
        0 => ask(),
        bytes => bytes,
    }
}

/// Waits for this process's `unfinished` memory, and for the freed memory that any rank still maps. `retry` repeats
/// the allocation of `size` bytes, and says whether that has ended the need.
pub fn wait(
    device: Device,
    size: usize,
    unfinished: impl Fn() -> Unfinished,
    retry: &mut dyn FnMut() -> bool,
) {
    static STALLED: Mutex<Option<Awaited>> = Mutex::new(Rank::Leaf, None);
    let (began, timeout) = (Instant::now(), settings().pool_timeout);
    loop {
        // The queued work may need a later launch, so launches pass between tries that double in length.
        let patience = began.elapsed().min(timeout.saturating_sub(began.elapsed()));
        let backlog = match ranks::has_one_that_adds_mappings() {
            true => close_backlogs(device, patience),
            false => 0,
        };
        let mapped: usize = export::held_by_peers(device).iter().map(|it| it.1).sum();
        let Unfinished { bytes, oldest } = unfinished();
        let coming = bytes.saturating_add(mapped).saturating_add(backlog);
        let free = budget::free_memory(device).unwrap_or(0) + owner::cached_bytes(device);
        if retry() || coming == 0 || size > coming.saturating_add(free) {
            return;
        }
        let peers = Awaited::Peers(export::last_notice(), coming);
        let awaited = Some(oldest.map_or(peers, Awaited::Work));
        if awaited == *STALLED.lock() {
            return;
        }
        if began.elapsed() >= timeout {
            *STALLED.lock() = awaited;
            return log::warn!(
                "{device} is out of memory: the GPU work that holds up freed memory did not end \
                 within GPUMEM_POOL_TIMEOUT ({timeout:?})"
            );
        }
        export::hurry_importers();
        std::thread::sleep(Duration::from_millis(1));
    }
}
