//! Finds out from the stack on whose behalf the driver was called.

use std::ffi::{CStr, c_void};

use super::libraries::Listing;
use super::objects::{self, Library, Object};
use super::sync::{Map, Mutex, Rank};
use super::unwind::Unwinder;

/// A library may call through one other, such as a transport or a wrapper.
const OBJECTS_TO_ASK: usize = 2;
const MAX_FRAMES: usize = 64;

#[derive(Default)]
struct State {
    unwinder: Unwinder,
    /// Whether the function with this call is one of UCX's memory queries.
    is_query: Map<usize, bool>,
}

static LISTING: Listing = Listing::new();
static STATE: Mutex<Option<State>> = Mutex::new(Rank::Leaf, None);

/// Gives the calls beyond gpumem's and CUDA's own, innermost first, each with its object.
fn calls() -> impl Iterator<Item = (usize, Object)> {
    let (loaded, mut frames) = (LISTING.list_if_changed(), Vec::with_capacity(MAX_FRAMES));
    let mut state = STATE.lock();
    let state = state.get_or_insert_default();
    if let Some(libraries) = loaded.and_then(|loaded| LISTING.put_into_use(loaded)) {
        state.unwinder.set_libraries(libraries);
        state.is_query.clear();
    }
    state.unwinder.walk(MAX_FRAMES, &mut frames);
    let libraries = &state.unwinder.libraries;
    let call = |(index, offset): (usize, u64)| libraries[index].bias + offset as usize - 1;
    let calls: Vec<usize> = frames.into_iter().map(call).collect();
    let mut last = None::<Object>;
    let with_object = move |code| {
        let same = last.take().filter(|last| last.addresses.contains(&code));
        // SAFETY: the code is on this thread's stack.
        last = same.or_else(|| unsafe { objects::containing(code) });
        Some((code, last.clone()?))
    };
    let all = calls.into_iter().map_while(with_object);
    all.filter(|(_, object)| object.library != Library::Relay)
}

/// Gives `None` if the stack cannot be read that far.
pub fn identify() -> Option<Library> {
    let (mut found, mut last, mut asked) = (None, 0, 0);
    for (_, object) in calls() {
        found = Some(object.library);
        asked += usize::from(std::mem::replace(&mut last, object.addresses.start) != last);
        if object.library != Library::Other || asked == OBJECTS_TO_ASK {
            break;
        }
    }
    found
}

/// Whether the call comes from the part of UCX that works out what to register with a network card.
pub fn is_ucx_memory_query() -> bool {
    let mut first = None;
    let in_first = |(_, object): &(usize, Object)| {
        *first.get_or_insert(object.addresses.start) == object.addresses.start
    };
    calls().take_while(in_first).any(|(code, _)| {
        let known = STATE
            .lock()
            .get_or_insert_default()
            .is_query
            .get(&code)
            .copied();
        known.unwrap_or_else(|| {
            let is_query = is_in_memory_query(code);
            STATE
                .lock()
                .get_or_insert_default()
                .is_query
                .insert(code, is_query);
            is_query
        })
    })
}

fn is_in_memory_query(code: usize) -> bool {
    // SAFETY: all-zero is a valid `Dl_info`, and a name in it is a C string of a loaded library.
    let name = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(code as *const c_void, &mut info);
        (!info.dli_sname.is_null()).then(|| CStr::from_ptr(info.dli_sname).to_bytes())
    };
    let ends = |end: &str| name.is_some_and(|name| name.ends_with(end.as_bytes()));
    ends("_mem_query") || ends("_detect_memory_type")
}
