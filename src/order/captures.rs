//! Which stream captures are open. Recording or waiting for a whole context would invalidate them.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};

use crate::base::error::Result;
use crate::base::process::{self, OnDrop};
use crate::base::sync::{CachePadded, Mutex, Rank, RwLock};
use crate::driver::stream;
use crate::driver::{Context, StreamRef, sys};
use crate::patch;

struct Capture {
    stream: StreamRef,
    thread: libc::pthread_t,
    context: Option<Context>,
    mode: i32,
    /// The number of captures that had begun with this one.
    number: u64,
}

impl Capture {
    fn is_on(&self, stream: StreamRef) -> bool {
        self.stream == stream
            && (stream.0 != sys::CU_STREAM_PER_THREAD || self.thread == this_thread())
    }
}

struct Captures {
    open: Vec<Capture>,
    beginning: usize,
    begun: u64,
    /// The most captures from before the interception that may still be open, once the driver has been asked.
    missed: Option<u64>,
    /// Contexts older than the interception, in which such a capture could be open.
    maybe_capturing: Vec<Context>,
}

static STATE: Mutex<Captures> = Mutex::new(
    Rank::Captures,
    Captures {
        open: Vec::new(),
        beginning: 0,
        begun: 0,
        missed: None,
        maybe_capturing: Vec::new(),
    },
);
/// This lock is read across a call that no capture may overlap, and written before a capture begins.
static GATE: CachePadded<RwLock<()>> = CachePadded::new(RwLock::new(Rank::CaptureBegin, ()));
/// This lock is written while [`count_missed`] runs gpumem's own captures.
static PROBE: RwLock<()> = RwLock::new(Rank::CaptureProbe, ());
static OPEN: AtomicUsize = AtomicUsize::new(0);
static MAY_HAVE_MISSED_ONE: AtomicBool = AtomicBool::new(false);

fn this_thread() -> libc::pthread_t {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() }
}

fn update<T>(change: impl FnOnce(&mut Captures) -> T) -> T {
    let mut state = STATE.lock();
    let outcome = change(&mut state);
    if state.missed == Some(0) {
        state.maybe_capturing.clear();
    }
    OPEN.store(state.open.len() + state.beginning, SeqCst);
    MAY_HAVE_MISSED_ONE.store(!state.maybe_capturing.is_empty(), SeqCst);
    outcome
}

/// Whether a capture that gpumem has seen is open or beginning.
#[inline]
pub fn any_open() -> bool {
    OPEN.load(SeqCst) > 0
}

/// Whether a capture that began before the interception could still be open.
#[inline]
pub fn may_have_missed_one() -> bool {
    MAY_HAVE_MISSED_ONE.load(SeqCst)
}

/// Runs `call` if no capture can be open, and keeps any from beginning meanwhile. Else gives `None` at once.
#[inline(always)]
pub fn while_none<T>(call: impl FnOnce() -> T) -> Option<T> {
    let _gate = GATE.try_read()?;
    (!any_open() && !may_have_missed_one()).then(call)
}

/// Follows the program's `call`, which begins a capture if it succeeds.
pub fn begin<E>(
    stream: StreamRef,
    mode: i32,
    call: impl FnOnce() -> Result<(), E>,
) -> Result<(), E> {
    let context = stream.context().ok().or_else(|| Context::current().ok()?);
    if stream.0 == sys::CU_STREAM_PER_THREAD {
        thread_local!(static AT_THREAD_EXIT: OnDrop<fn()> = const { OnDrop(end_with_thread) });
        let _ = AT_THREAD_EXIT.try_with(|_| ());
    }
    update(|state| state.beginning += 1);
    drop(GATE.write());
    let began = call();
    update(|state| {
        state.beginning -= 1;
        if began.is_ok() {
            state.begun += 1;
            let thread = this_thread();
            state.open.push(Capture {
                stream,
                thread,
                context,
                mode,
                number: state.begun,
            });
        }
    });
    began
}

/// A thread's default stream ends with it, and so does any capture there.
fn end_with_thread() {
    let stream = StreamRef(sys::CU_STREAM_PER_THREAD);
    if !process::is_forked_child() {
        update(|state| state.open.retain(|capture| !capture.is_on(stream)));
    }
}

/// Runs the program's `call`, which synchronises a context. That cannot succeed during a capture, so a
/// success ends the context's captures whose end went unseen.
#[inline]
pub fn synchronize<E>(
    context: impl FnOnce() -> Option<Context>,
    call: impl FnOnce() -> Result<(), E>,
) -> Result<(), E> {
    let begun = any_open().then(|| STATE.lock().begun);
    // Our own capture would make the call fail.
    let probe = patch::has_missed_calls().then(|| PROBE.read());
    call()?;
    drop(probe);
    if (begun.is_some() || may_have_missed_one())
        && let Some(context) = context()
    {
        forget_in(context, begun.unwrap_or(0));
    }
    Ok(())
}

/// Notes that the capture on `stream` has ended. An unknown one counts as one from before the interception.
pub fn ended(stream: StreamRef) {
    update(|state| {
        match state.open.iter().position(|capture| capture.is_on(stream)) {
            Some(index) => drop(state.open.remove(index)),
            None => state.missed = state.missed.map(|count| count.saturating_sub(1)),
        };
    });
}

/// Whether `stream` is being captured. The driver is asked only if some capture may be open.
#[inline]
pub fn is_capturing(stream: StreamRef) -> bool {
    (any_open() || may_have_missed_one()) && stream.is_capturing() == Ok(true)
}

pub fn is_known_on(stream: StreamRef) -> bool {
    any_open()
        && STATE
            .lock()
            .open
            .iter()
            .any(|capture| capture.is_on(stream))
}

/// Notes a context from before the interception, which has no fence until its captures are ruled out.
pub fn mark_maybe_capturing(context: Context) {
    update(|state| state.maybe_capturing.push(context));
}

fn forget_in(context: Context, up_to_number: u64) {
    update(|state| {
        state.maybe_capturing.retain(|&other| other != context);
        state
            .open
            .retain(|capture| capture.context != Some(context) || capture.number > up_to_number);
    });
}

pub fn context_ended(context: Context) {
    forget_in(context, u64::MAX);
}

/// Counts the captures from before the interception. The driver numbers captures and graphs from 1,
/// so the id of an empty capture of ours shows how many we missed; it is usually none.
pub fn count_missed(ours: StreamRef) -> Result<()> {
    let Some(_probing) = PROBE.try_write() else {
        return Ok(());
    };
    update(|state| {
        if state.missed.is_none() && state.beginning == 0 {
            let (first, second) = (ours.next_capture_id()?, ours.next_capture_id()?);
            let missed = first
                .checked_sub(state.begun + 1)
                .filter(|_| second > first);
            state.missed = Some(missed.unwrap_or(u64::MAX));
        }
        Ok(())
    })
}

/// Whether [`count_missed`] is needed, and has not yet succeeded.
pub fn is_history_unasked() -> bool {
    may_have_missed_one() && STATE.lock().missed.is_none()
}

/// Whether the driver will refuse this thread a call such as `cuMemFree` because of a capture.
#[inline]
pub fn forbids_unsafe_calls() -> bool {
    let (global, relaxed) = (
        sys::CU_STREAM_CAPTURE_MODE_GLOBAL,
        sys::CU_STREAM_CAPTURE_MODE_RELAXED,
    );
    any_open()
        && stream::thread_capture_mode().is_ok_and(|mode| {
            let forbids = |capture: &Capture| match capture.thread == this_thread() {
                true => mode != relaxed && capture.mode != relaxed,
                false => mode == global && capture.mode == global,
            };
            STATE.lock().open.iter().any(forbids)
        })
}
