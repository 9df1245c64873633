//! Finds out from the stack on whose behalf the driver was called.

use std::ffi::{CStr, c_void};
use std::ops::ControlFlow::{self, Break, Continue};

use super::libraries::Listing;
use super::objects::{self, Library};
use super::sync::{Map, Mutex, Rank};
use super::unwind::{Frame, Unwinder};

/// A library may call through one other, such as a transport or a wrapper.
const OBJECTS_TO_ASK: usize = 2;
const MAX_FRAMES: usize = 64;
/// UCX's detection reaches the driver through six functions in 1.22, where none is inlined.
const DETECTION_FRAMES: usize = 8;

/// The functions of UCX that are told apart.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Function {
    MemoryQuery,
    Detection,
    Other,
}

#[derive(Default)]
struct State {
    unwinder: Unwinder,
    /// The kind of each of the unwinder's libraries that has been on a stack.
    kinds: Vec<Option<Library>>,
    /// The function that each of these calls is in.
    functions: Map<usize, Function>,
}

static LISTING: Listing = Listing::new();
static STATE: Mutex<Option<State>> = Mutex::new(Rank::Caller, None);

/// Shows `visit` the frames beyond gpumem's and CUDA's own, innermost first. An MPI comes here for
/// each message, so the stack is read only as far as `visit` needs.
fn walk(mut visit: impl FnMut(Frame, Library) -> ControlFlow<()>) {
    let loaded = LISTING.list_if_changed();
    let mut state = STATE.lock();
    let state = state.get_or_insert_default();
    if let Some(libraries) = loaded.and_then(|loaded| LISTING.put_into_use(loaded)) {
        state.kinds = vec![None; libraries.len()];
        state.unwinder.set_libraries(libraries);
        state.functions.clear();
    }
    state.unwinder.walk(MAX_FRAMES, |frame| {
        let kind = &mut state.kinds[frame.library];
        // SAFETY: the code is on this thread's stack.
        *kind = kind.or_else(|| unsafe { objects::library_at(frame.call) });
        match *kind {
            None => Break(()),
            Some(Library::Relay) => Continue(()),
            Some(kind) => visit(frame, kind),
        }
    });
}

/// Gives `None` if the stack cannot be read that far.
pub fn identify() -> Option<Library> {
    let (mut found, mut last, mut asked) = (None, None, 0);
    walk(|frame, kind| {
        found = Some(kind);
        asked += usize::from(last.replace(frame.library) != Some(frame.library));
        match kind == Library::Other && asked < OBJECTS_TO_ASK {
            true => Continue(()),
            false => Break(()),
        }
    });
    found
}

/// Whether the call comes from the part of UCX that works out what to register with a network card.
pub fn is_ucx_memory_query() -> bool {
    let mut first = None;
    is_within(Function::MemoryQuery, |frame| {
        *first.get_or_insert(frame.library) == frame.library
    })
}

/// Whether UCX is only finding out what kind of memory an address has.
pub fn is_ucx_detection() -> bool {
    let mut frames = 0;
    is_within(Function::Detection, |_| {
        frames += 1;
        frames <= DETECTION_FRAMES
    })
}

/// It looks at the frames for as long as `is_near` accepts them.
fn is_within(wanted: Function, mut is_near: impl FnMut(Frame) -> bool) -> bool {
    let mut calls = Vec::new();
    walk(|frame, _| {
        if !is_near(frame) {
            return Break(());
        }
        calls.push(frame.call);
        Continue(())
    });
    // `dladdr` takes the loader's lock, so it is called under none of ours.
    calls.into_iter().any(|code| {
        let known = (STATE.lock().as_ref()).and_then(|state| state.functions.get(&code).copied());
        let function = known.unwrap_or_else(|| {
            let function = function_at(code);
            let mut state = STATE.lock();
            state
                .get_or_insert_default()
                .functions
                .insert(code, function);
            function
        });
        function == wanted
    })
}

fn function_at(code: usize) -> Function {
    // SAFETY: all-zero is a valid `Dl_info`, and a name in it is a C string of a loaded library.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(code as *const c_void, &mut info);
        (!info.dli_sname.is_null()).then(|| CStr::from_ptr(info.dli_sname).to_bytes())
    };
    let ends = |end: &str| name.is_some_and(|name| name.ends_with(end.as_bytes()));
    match ends("ucp_memory_detect_slowpath") {
        true => Function::Detection,
        false if ends("_mem_query") || ends("_detect_memory_type") => Function::MemoryQuery,
        false => Function::Other,
    }
}
