//! `GPUMEM_TRACE`: a file for each process, with a record of each allocation, free and mapping.
//!
//! Each record is one `write`. A buffer would lose its contents when the process is killed, and a
//! mapped file answers a full disk with `SIGBUS`.

pub mod format;
mod writer;

use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

pub use format::{Event, Operation, Source};

use crate::sync::Mutex;
use crate::{config, process};
use writer::Writer;

static ON: AtomicBool = AtomicBool::new(false);
static REQUESTED: OnceLock<Option<(PathBuf, Instant)>> = OnceLock::new();
/// Opened by the first event, so that a job's shells and launchers leave no files.
static WRITER: Mutex<Option<Writer>> = Mutex::new(None);

pub fn start() {
    static STARTED: AtomicBool = AtomicBool::new(false);
    let requested = REQUESTED.get_or_init(|| Some((config::path("GPUMEM_TRACE")?, Instant::now())));
    if requested.is_some() && !STARTED.swap(true, Relaxed) {
        ON.store(true, Relaxed);
    }
}

#[inline]
pub fn is_on() -> bool {
    ON.load(Relaxed)
}

/// Record an allocation after it is made, and a free before the address can be handed out again.
#[inline]
pub fn record(event: Event) {
    if is_on() {
        append(&event);
    }
}

#[cold]
fn append(event: &Event) {
    process::watch_forks();
    if process::is_forked_child() {
        return;
    }
    let mut slot = WRITER.lock();
    let Some(Some((path, started))) = REQUESTED.get().filter(|_| is_on()) else {
        return;
    };
    let opened = match &mut *slot {
        Some(writer) => Ok(writer),
        None => Writer::create(path, *started).map(|writer| {
            process::at_exit(mark_exit);
            slot.insert(writer)
        }),
    };
    if let Err(why) = opened.and_then(|writer| writer.event(event)) {
        ON.store(false, Relaxed);
        *slot = None;
        log::warn!("GPUMEM_TRACE: {why}; tracing is off from here on");
    }
}

/// The file stays open, because later exit handlers and destructors still free memory.
extern "C" fn mark_exit() {
    if process::is_forked_child() {
        return;
    }
    // Bounded: `exit` may come from a signal handler that interrupted the lock's holder.
    for _ in 0..2000 {
        if let Some(mut slot) = WRITER.try_lock() {
            if let Some(Err(why)) = slot.as_mut().map(Writer::exit) {
                ON.store(false, Relaxed);
                log::warn!("GPUMEM_TRACE: {why}");
            }
            return;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
}
