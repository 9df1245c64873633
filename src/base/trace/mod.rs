//! `GPUMEM_TRACE`, a file of each process's events, and `GPUMEM_SUMMARY`, their sum at exit.
//!
//! Each traced event is one `write`. A buffer would lose its contents when the process is killed, and a
//! mapped file answers a full disk with `SIGBUS`. The summary takes no stacks and no readings, and keeps
//! every fast path, so that a site can leave it on.

mod node_file;
mod python;
mod recorder;
mod stacks;
mod summary;
mod writer;

use std::cell::Cell;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::time::{Duration, Instant};

use gpumem_trace_format::Gap;
pub use gpumem_trace_format::{
    Cause, Event, FreeDetail, Neighbour, Operation, OutOfMemory, Reading, Source, UNKNOWN,
};

use crate::base::sync::{Mutex, Rank};
use crate::base::{config, process};
use recorder::{LAUNCHES, Recorder};
pub use summary::{end_context, note_standard_error};

const SETTING: &str = "GPUMEM_TRACE";

/// The bits of [`MODES`].
const TRACING: u8 = 1;
const SUMMARISING: u8 = 2;

static MODES: AtomicU8 = AtomicU8::new(0);
static REQUESTED: OnceLock<Option<(PathBuf, Instant)>> = OnceLock::new();
/// Made by the first record, so that a job's shells and launchers leave no files.
static RECORDER: Mutex<Option<Recorder>> = Mutex::new(Rank::TraceFile, None);

thread_local! {
    /// The stack of the allocation that this thread began last.
    static CALLER: Cell<u32> = const { Cell::new(0) };
    /// The source of this thread's events, where the registry's kind does not tell it.
    static SOURCE: Cell<Option<Source>> = const { Cell::new(None) };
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
    if summary::start() {
        MODES.fetch_or(SUMMARISING, Relaxed);
    }
}

pub fn is_requested() -> bool {
    config::path(SETTING).is_some()
}

fn turn_on() -> bool {
    static STARTED: AtomicBool = AtomicBool::new(false);
    let requested = REQUESTED.get_or_init(|| Some((config::path(SETTING)?, Instant::now())));
    if requested.is_some() && !STARTED.swap(true, Relaxed) {
        MODES.fetch_or(TRACING, Relaxed);
    }
    is_on()
}

/// A gap can be recorded before CUDA is in use, and a child that is forked then may still use it.
fn leave_parents_trace() {
    if process::is_forked_child() {
        return;
    }
    let inherited = RECORDER.lock().take_if(|recorder| recorder.is_inherited());
    for Gap { cause, why } in inherited.map(|it| it.gaps).unwrap_or_default() {
        record_gap(cause, &why);
    }
}

/// Whether a trace is being written.
#[inline]
pub fn is_on() -> bool {
    MODES.load(Relaxed) & TRACING != 0
}

/// Whether a trace or the summary wants the events.
#[inline]
pub fn wants_events() -> bool {
    MODES.load(Relaxed) != 0
}

/// Runs `work`, and records its allocation or free under `source`.
#[inline]
pub fn with_source<T>(source: Source, work: impl FnOnce() -> T) -> T {
    let outer = SOURCE.replace(Some(source));
    let _restore = process::OnDrop(|| SOURCE.set(outer));
    work()
}

fn with_own_source(event: Event) -> Event {
    match SOURCE.get() {
        Some(source) if event.operation != Operation::Release => Event { source, ..event },
        _ => event,
    }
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
    let loaded = stacks::LISTING.list_if_changed();
    let python = python::Interpreter::found();
    with_recorder(|recorder| CALLER.set(recorder.capture_stack(loaded, python)));
}

/// Record an allocation after it is made, and a free before the address can be handed out again.
#[cold]
pub fn record(event: Event) {
    let mut event = with_own_source(event);
    summary::add(&event);
    if event.operation.is_allocation() {
        event.stack = CALLER.get();
    }
    with_recorder(|recorder| recorder.event(event));
}

/// Announces a free that the driver is about to make. It is written by [`end_frees`], with its
/// time, or untimed before another thread's allocation on its device, which may reuse the memory.
#[cold]
pub fn begin_free(event: Event) {
    let event = with_own_source(event);
    summary::begin_free(event);
    with_recorder(|recorder| recorder.begin_free(event));
}

/// Ends the frees that this thread has begun. They took `duration`, or failed if there is none.
#[cold]
pub fn end_frees(duration: Option<Duration>) {
    summary::end_free(duration);
    with_recorder(|recorder| recorder.end_frees(duration));
}

#[cold]
pub fn record_out_of_memory(mut failure: OutOfMemory, neighbours: Option<Vec<Neighbour>>) {
    summary::note_failure();
    failure.stack = CALLER.get();
    if SOURCE.get() == Some(Source::Pinned) {
        failure.device = OutOfMemory::HOST;
    }
    with_recorder(|recorder| recorder.out_of_memory(failure, neighbours));
}

/// Records a reading. With `is_callers`, it names the stack that [`note_caller`] took last.
#[cold]
pub fn record_reading(mut reading: Reading, is_callers: bool) {
    reading.stack = if is_callers { CALLER.get() } else { 0 };
    with_recorder(|recorder| recorder.reading(reading));
}

/// Says why calls are missing. The trace is written even if it will hold nothing else.
/// This may run in a constructor.
#[cold]
pub fn record_gap(cause: Cause, why: &str) {
    summary::note_gap();
    if turn_on() {
        leave_parents_trace();
        let why = why.to_owned();
        with_recorder(|recorder| recorder.gap(Gap { cause, why }));
    }
}

/// Launches show a reader how much work the program did between two allocations.
#[inline]
pub fn count_launch() {
    if wants_events() {
        count_traced_launch();
    }
}

/// Whether `count`, which is not 0, is one of eight evenly spaced numbers in its doubling.
pub fn is_milestone(count: u64) -> bool {
    count.trailing_zeros() + 3 >= count.ilog2()
}

/// Counts a launch, and writes the count now and then, so that a killed process's trace shows how far
/// it came.
#[cold]
fn count_traced_launch() {
    if is_milestone(LAUNCHES.fetch_add(1, Relaxed) + 1) {
        with_recorder(Recorder::launches);
    }
}

fn with_recorder(work: impl FnOnce(&mut Recorder)) {
    if !is_on() || process::is_forked_child() {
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
        recorder.writer.flush()
    });
    if let Err(why) = written {
        MODES.fetch_and(!TRACING, Relaxed);
        *slot = None;
        log::warn!("GPUMEM_TRACE: {why}; tracing is off from here on");
    }
}

/// Whether an exit handler may write to the trace, which it may not if `exit` has interrupted a record.
pub fn can_record_at_exit() -> bool {
    is_on()
        && !process::is_forked_child()
        && process::retry_briefly(|| RECORDER.try_lock()).is_some()
}

/// The file stays open, because later exit handlers and destructors still free memory.
extern "C" fn mark_exit() {
    if can_record_at_exit() {
        with_recorder(Recorder::exit);
    }
}
