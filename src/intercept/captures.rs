//! Which stream captures are open. Recording or waiting for a whole context would invalidate them.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::*};
use std::sync::{PoisonError, RwLock};

use crate::driver::stream::{self, Stream, StreamRef};
use crate::driver::{Context, sys};
use crate::error::Result;
use crate::sync::{Apart, Mutex, unless_busy};

struct Capture {
    stream: StreamRef,
    thread: libc::pthread_t,
    context: Option<Context>,
    mode: i32,
}

impl Capture {
    fn is_on(&self, stream: StreamRef) -> bool {
        self.stream == stream
            && (stream.0 != sys::CU_STREAM_PER_THREAD || self.thread == this_thread())
    }
}

/// Captures from before the interception.
enum History {
    NotAsked,
    /// At most this many may still be open.
    AtMost(u64),
}

struct State {
    open: Vec<Capture>,
    beginning: usize,
    begun: u64,
    history: History,
    /// Contexts older than the interception, in which such a capture could be open.
    suspects: Vec<Context>,
}

static STATE: Mutex<State> = Mutex::new(State {
    open: Vec::new(),
    beginning: 0,
    begun: 0,
    history: History::NotAsked,
    suspects: Vec::new(),
});
/// Read across a call that a capture must not overlap; written to begin one.
static GATE: Apart<RwLock<()>> = Apart(RwLock::new(()));
/// Written during [`count_hidden`].
static PROBE: RwLock<()> = RwLock::new(());
static OPEN: AtomicUsize = AtomicUsize::new(0);
static MAY_BE_HIDDEN: AtomicBool = AtomicBool::new(false);

fn this_thread() -> libc::pthread_t {
    // SAFETY: `pthread_self` has no preconditions.
    unsafe { libc::pthread_self() }
}

fn update<T>(change: impl FnOnce(&mut State) -> T) -> T {
    let mut state = STATE.lock();
    let outcome = change(&mut state);
    if matches!(state.history, History::AtMost(0)) {
        state.suspects.clear();
    }
    OPEN.store(state.open.len() + state.beginning, SeqCst);
    MAY_BE_HIDDEN.store(!state.suspects.is_empty(), SeqCst);
    outcome
}

#[inline]
pub fn any_open() -> bool {
    OPEN.load(SeqCst) > 0
}

/// Whether a capture that began before the interception could still be open.
#[inline]
pub fn may_be_hidden() -> bool {
    MAY_BE_HIDDEN.load(SeqCst)
}

/// Runs `call` if no capture is open, and keeps any from beginning meanwhile. Never waits.
#[inline(always)]
pub fn while_none<T>(call: impl FnOnce() -> T) -> Option<T> {
    let _gate = unless_busy(GATE.try_read())?;
    (!any_open() && !may_be_hidden()).then(call)
}

/// Follows the program's `call`, which says whether it began a capture.
pub fn begin(stream: StreamRef, mode: i32, call: impl FnOnce() -> bool) {
    let context = Context::current().ok().flatten();
    update(|state| state.beginning += 1);
    drop(GATE.write().unwrap_or_else(PoisonError::into_inner));
    let began = call();
    update(|state| {
        state.beginning -= 1;
        if began {
            state.begun += 1;
            let thread = this_thread();
            state.open.push(Capture {
                stream,
                thread,
                context,
                mode,
            });
        }
    });
}

/// `stream` had a capture, and has it no longer.
pub fn ended(stream: StreamRef) {
    update(
        |state| match state.open.iter().position(|capture| capture.is_on(stream)) {
            Some(index) => drop(state.open.remove(index)),
            None => {
                if let History::AtMost(count) = &mut state.history {
                    *count = count.saturating_sub(1);
                }
            }
        },
    );
}

pub fn is_known_on(stream: StreamRef) -> bool {
    any_open()
        && STATE
            .lock()
            .open
            .iter()
            .any(|capture| capture.is_on(stream))
}

pub fn suspect(context: Context) {
    update(|state| state.suspects.push(context));
}

/// A synchronisation of `context` succeeded, which it cannot during a capture.
pub fn acquit(context: Context) {
    update(|state| state.suspects.retain(|&suspect| suspect != context));
}

pub fn context_ended(context: Context) {
    acquit(context);
    update(|state| {
        state
            .open
            .retain(|capture| capture.context != Some(context))
    });
}

/// Counts the captures from before the interception. The driver numbers captures and graphs from 1,
/// so the id of an empty capture of ours shows how many we missed; it is usually none.
pub fn count_hidden(ours: &Stream) -> Result<()> {
    let Some(_probing) = unless_busy(PROBE.try_write()) else {
        return Ok(());
    };
    update(|state| {
        if matches!(state.history, History::NotAsked) && state.beginning == 0 {
            let (first, second) = (ours.next_capture_id()?, ours.next_capture_id()?);
            let missed = first
                .checked_sub(state.begun + 1)
                .filter(|_| second > first);
            state.history = History::AtMost(missed.unwrap_or(u64::MAX));
        }
        Ok(())
    })
}

/// Runs the program's synchronisation of a context, which our own capture would make fail.
pub fn outside_probe<T>(call: impl FnOnce() -> T) -> T {
    let _guard = super::contexts::started_late().then(|| PROBE.read());
    call()
}

pub fn is_history_unasked() -> bool {
    may_be_hidden() && matches!(STATE.lock().history, History::NotAsked)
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
