//! The background thread: it ends the waiting of freed chunks, and releases those that are idle.

use std::time::{Duration, Instant};

use super::{BOOKS, Chunk, RELEASING, fence_device};
use crate::chore::{Chore, Next};
use crate::config::settings;
use crate::driver::Device;
use crate::error::Result;
use crate::intercept::contexts::{self, Pin};
use crate::intercept::{fence, launches};

/// The program's launches wait for this many releases at most.
const RELEASES_AT_ONCE: usize = 8;
/// Lets them in before the next releases.
const PAUSE: Duration = Duration::from_micros(200);

pub static CHORE: Chore = Chore::new("gpumem-malloc", tend, false);

fn tend() -> Next {
    let Some(pin) = contexts::pin() else {
        return Next::Poll;
    };
    let devices = BOOKS.lock().devices();
    let round = |device| {
        tend_device(&pin, device).unwrap_or_else(|_| {
            BOOKS.lock().leave_to_next_free(device);
            Next::WhenRequested
        })
    };
    let rounds = devices.into_iter().map(round);
    rounds.min().unwrap_or(Next::WhenRequested)
}

/// Fails where it cannot be told whether the device is idle.
fn tend_device(pin: &Pin, device: Device) -> Result<Next> {
    let next_round = || BOOKS.lock().next_round(device, settings().cache_idle);
    match next_round() {
        Next::Now if release_some(pin, device)? => {
            Ok(next_round().max(Next::At(Instant::now() + PAUSE)))
        }
        Next::Now => Ok(Next::Poll),
        Next::Poll => is_quiet(pin, device).map(|_| next_round()),
        later => Ok(later),
    }
}

/// Also ends the waiting of the chunks that it can.
fn is_quiet(pin: &Pin, device: Device) -> Result<bool> {
    let now = fence::now();
    let passed = fence_device(pin, device, now)?;
    BOOKS.lock().promote(device, passed);
    Ok(now < passed)
}

/// False if the device is at work, when a release could deadlock it: see [`launches`].
fn release_some(pin: &Pin, device: Device) -> Result<bool> {
    let _releasing = RELEASING.lock();
    let Some(_held_back) = launches::hold_back() else {
        return Ok(false);
    };
    if !is_quiet(pin, device)? {
        return Ok(false);
    }
    let doomed = BOOKS
        .lock()
        .take_idle(device, settings().cache_idle, RELEASES_AT_ONCE);
    doomed.into_iter().for_each(Chunk::release);
    Ok(true)
}
