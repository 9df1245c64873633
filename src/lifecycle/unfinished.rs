//! Makes a failed allocation wait for freed memory that stock would have had room in, and that GPU work still
//! keeps from the device. The work could itself be waiting for this thread, so each wait has a time limit.

use std::time::{Duration, Instant};

use super::{budget, owner};
use crate::base::config::settings;
use crate::base::sync::{Mutex, Rank};
use crate::driver::Device;
use crate::ipc::neighbours::memory as neighbours;
use crate::ipc::{export, import};

/// Freed memory that GPU work keeps from the device.
pub struct Unfinished {
    pub bytes: usize,
    /// A number that changes when the oldest of that work ends, if the work is this process's own.
    pub oldest: Option<u64>,
}

/// What a wait that timed out was waiting for. No call waits for the same thing again.
#[derive(PartialEq)]
enum Awaited {
    Work(u64),
    /// The time at which peers were last told of a free, and the bytes that are mapped.
    Peers(Option<Instant>, usize),
}

/// As [`wait`], for the freed buffers that this process and its neighbours will unmap once their GPUs are idle.
pub fn wait_for_closes(device: Device, size: usize, retry: &mut dyn FnMut() -> bool) {
    let close = |waited| {
        import::close_released(waited);
        let ask = || neighbours::ask_to_release(device, waited).backlog;
        // An owner that has put off its free can make it only after the last close, so it is asked once more.
        let bytes = match ask().saturating_add(import::backlog()) {
            0 => ask(),
            bytes => bytes,
        };
        Unfinished {
            bytes,
            oldest: None,
        }
    };
    wait(device, size, close, retry);
}

/// Waits for what is `unfinished`, which is told how long the wait has lasted, and for what a peer still maps.
/// `retry` repeats the allocation of `size` bytes, and says whether that has ended the need.
pub fn wait(
    device: Device,
    size: usize,
    unfinished: impl Fn(Duration) -> Unfinished,
    retry: &mut dyn FnMut() -> bool,
) {
    static STALLED: Mutex<Option<Awaited>> = Mutex::new(Rank::Leaf, None);
    let (began, timeout) = (Instant::now(), settings().pool_timeout);
    loop {
        let mapped: usize = export::held_by_peers(device).iter().map(|it| it.1).sum();
        let Unfinished { bytes, oldest } = unfinished(began.elapsed());
        let coming = bytes.saturating_add(mapped);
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
