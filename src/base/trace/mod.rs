//! `GPUMEM_TRACE`: a file for each process, with a record of each allocation, free and mapping.
//!
//! Each event is one `write`. A buffer would lose its contents when the process is killed, and a
//! mapped file answers a full disk with `SIGBUS`.

mod python;
mod recorder;
mod stacks;
mod writer;

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use gpumem_trace_format::Gap;
pub use gpumem_trace_format::{Cause, Event, Operation, OutOfMemory, Source};

use crate::base::sync::{CachePadded, Mutex, Rank};
use crate::base::{config, process};
use recorder::Recorder;

const SETTING: &str = "GPUMEM_TRACE";

static ON: AtomicBool = AtomicBool::new(false);
static REQUESTED: OnceLock<Option<(PathBuf, Instant)>> = OnceLock::new();
/// Made by the first record, so that a job's shells and launchers leave no files.
static RECORDER: Mutex<Option<Recorder>> = Mutex::new(Rank::TraceFile, None);
static LAUNCHES: CachePadded<AtomicU64> = CachePadded(AtomicU64::new(0));

thread_local! {
    /// The stack of the allocation that this thread began last.
    static CALLER: Cell<u32> = const { Cell::new(0) };
}

/// Does all that would wait for a library's constructor, so that no traced call has to.
/// Call this before [`start`], with no lock held.
pub fn prepare() {
    if is_requested() {
        python::Interpreter::find();
    }
}

/// Call this as CUDA comes into use, once forks are watched.
pub fn start() {
    if turn_on() {
        leave_parents_trace();
    }
}

pub fn is_requested() -> bool {
    config::path(SETTING).is_some()
}

fn turn_on() -> bool {
    static STARTED: AtomicBool = AtomicBool::new(false);
    let requested = REQUESTED.get_or_init(|| Some((config::path(SETTING)?, Instant::now())));
    if requested.is_some() && !STARTED.swap(true, Relaxed) {
        ON.store(true, Relaxed);
    }
    is_on()
}

/// A gap can be recorded before CUDA is in use, and a child that is forked then may still use it.
fn leave_parents_trace() {
    if process::is_forked_child() {
        return;
    }
    let inherited = RECORDER.lock().take_if(|recorder| recorder.is_inherited());
    for Gap { cause, why } in inherited.map(Recorder::into_gaps).unwrap_or_default() {
        record_gap(cause, &why);
    }
}

#[inline]
pub fn is_on() -> bool {
    ON.load(Relaxed)
}

/// Takes the stack for the allocation, or the failure, that this thread records next.
#[inline]
pub fn note_caller() {
    if is_on() {
        capture_caller();
    }
}

#[cold]
fn capture_caller() {
    if process::is_forked_child() {
        return;
    }
    let (loaded, python) = (
        stacks::LISTING.list_if_changed(),
        python::Interpreter::found(),
    );
    with_recorder(|recorder| CALLER.set(recorder.capture_stack(loaded, python)));
}

/// Record an allocation after it is made, and a free before the address can be handed out again.
#[cold]
pub fn record(mut event: Event) {
    if event.operation.is_allocation() {
        event.stack = CALLER.get();
    }
    with_recorder(|recorder| recorder.event(event, LAUNCHES.load(Relaxed)));
}

/// Announces a free that the driver is about to make. It is written by [`end_frees`], with its
/// time, or untimed before another thread's allocation on its device, which may reuse the memory.
#[cold]
pub fn begin_free(event: Event) {
    with_recorder(|recorder| recorder.begin_free(event));
}

/// Ends the frees that this thread has begun. They took `duration`, or failed if there is none.
#[cold]
pub fn end_frees(duration: Option<Duration>) {
    with_recorder(|recorder| recorder.end_frees(duration, LAUNCHES.load(Relaxed)));
}

#[cold]
pub fn record_out_of_memory(mut failure: OutOfMemory) {
    failure.stack = CALLER.get();
    with_recorder(|recorder| recorder.out_of_memory(failure, LAUNCHES.load(Relaxed)));
}

/// Says why calls are missing. The trace is written even if it will hold nothing else.
/// This may run in a constructor.
#[cold]
pub fn record_gap(cause: Cause, why: &str) {
    if turn_on() {
        leave_parents_trace();
        let why = why.to_owned();
        with_recorder(|recorder| recorder.gap(Gap { cause, why }));
    }
}

/// Launches show a reader how much work the program did between two allocations.
#[inline]
pub fn count_launch() {
    if is_on() {
        count_traced_launch();
    }
}

/// Eight records for each doubling of the count tell how far a killed process had come.
#[cold]
fn count_traced_launch() {
    let count = LAUNCHES.fetch_add(1, Relaxed) + 1;
    if count.trailing_zeros() + 3 >= count.ilog2() {
        with_recorder(|recorder| recorder.launches(count));
    }
}

fn with_recorder(work: impl FnOnce(&mut Recorder)) {
    if process::is_forked_child() {
        return;
    }
    let mut slot = RECORDER.lock();
    let Some(Some((path, started))) = REQUESTED.get().filter(|_| is_on()) else {
        return;
    };
    let opened = match &mut *slot {
        Some(recorder) => Ok(recorder),
        None => Recorder::create(path, *started).map(|recorder| {
            process::at_exit(mark_exit);
            slot.insert(recorder)
        }),
    };
    let written = opened.and_then(|recorder| {
        work(recorder);
        recorder.flush()
    });
    if let Err(why) = written {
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
        if let Some(mut slot) = RECORDER.try_lock() {
            if let Some(recorder) = slot.as_mut().filter(|recorder| !recorder.is_inherited()) {
                recorder.exit(LAUNCHES.load(Relaxed));
                if let Err(why) = recorder.flush() {
                    ON.store(false, Relaxed);
                    log::warn!("GPUMEM_TRACE: {why}");
                }
            }
            return;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
}
