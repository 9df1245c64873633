//! The program's VMM handles that matter: those it imported, those to which gpumem added a handle
//! type, and those it retained from an owner.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::records::{buffer_at, mark_exposed};
use crate::base::sync::{Mutex, Rank};

/// How a handle differs from one that the program has created as it asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Imported,
    TypeAdded,
}

struct Handles {
    /// Each handle's origin, and the number of references to it that the program holds.
    origins: BTreeMap<u64, (Origin, u64)>,
    /// A handle and its buffer's base, once for each reference that the program holds.
    retained: Vec<(u64, usize)>,
}

static HANDLES: Mutex<Handles> = Mutex::new(
    Rank::ImportedRanges,
    Handles {
        origins: BTreeMap::new(),
        retained: Vec::new(),
    },
);
static ANY_RETAINED: AtomicBool = AtomicBool::new(false);

/// Counts one more reference of the program's to `handle`, which has that `origin`.
pub fn note_origin(handle: u64, origin: Origin) {
    HANDLES
        .lock()
        .origins
        .entry(handle)
        .or_insert((origin, 0))
        .1 += 1;
}

pub fn origin_of(handle: u64) -> Option<Origin> {
    HANDLES
        .lock()
        .origins
        .get(&handle)
        .map(|&(origin, _)| origin)
}

/// Notes a retained handle of an owner's buffer. That exposes nothing: MPIs do it to classify a pointer.
pub fn note_retained(handle: u64, address: usize) {
    if let Some(buffer) = buffer_at(address).filter(|buffer| buffer.ownership.is_some()) {
        let mut handles = HANDLES.lock();
        handles.retained.push((handle, buffer.entry.range.start));
        ANY_RETAINED.store(true, SeqCst);
    }
}

pub fn note_released(handle: u64) {
    let Handles { origins, retained } = &mut *HANDLES.lock();
    match origins.get_mut(&handle) {
        Some((_, references)) if *references > 1 => *references -= 1,
        _ => _ = origins.remove(&handle),
    }
    if let Some(index) = retained.iter().rposition(|&(other, _)| other == handle) {
        retained.swap_remove(index);
        ANY_RETAINED.store(!retained.is_empty(), SeqCst);
    }
}

/// Whether the program can still reach the buffer at `base` by its handle.
#[inline]
pub fn is_retained(base: usize) -> bool {
    ANY_RETAINED.load(SeqCst)
        && HANDLES
            .lock()
            .retained
            .iter()
            .any(|&(_, other)| other == base)
}

/// Marks as exposed the buffers whose retained handles the program maps, exports or binds, by `is_used`.
pub fn expose_retained(is_used: impl Fn(u64) -> bool) {
    let handles = HANDLES.lock();
    for &(_, base) in handles
        .retained
        .iter()
        .filter(|&&(handle, _)| is_used(handle))
    {
        mark_exposed(base..base + 1);
    }
}
