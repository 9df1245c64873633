//! The program's VMM handles that matter: those it imported, and those it retained from an owner.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::records::{buffer_at, mark_exposed};
use crate::base::sync::{Mutex, Rank};

struct Handles {
    imported: BTreeSet<u64>,
    /// A handle and its buffer's base, once for each reference that the program holds.
    retained: Vec<(u64, usize)>,
}

static HANDLES: Mutex<Handles> = Mutex::new(
    Rank::ImportedRanges,
    Handles {
        imported: BTreeSet::new(),
        retained: Vec::new(),
    },
);
static ANY_RETAINED: AtomicBool = AtomicBool::new(false);

pub fn note_imported(handle: u64) {
    HANDLES.lock().imported.insert(handle);
}

pub fn is_imported(handle: u64) -> bool {
    HANDLES.lock().imported.contains(&handle)
}

/// MPI libraries retain and release a handle only to classify a pointer, which exposes nothing.
pub fn note_retained(handle: u64, address: usize) {
    if let Some(buffer) = buffer_at(address).filter(|buffer| buffer.ownership.is_some()) {
        let mut handles = HANDLES.lock();
        handles.retained.push((handle, buffer.entry.range.start));
        ANY_RETAINED.store(true, SeqCst);
    }
}

pub fn note_released(handle: u64) {
    let Handles { imported, retained } = &mut *HANDLES.lock();
    imported.remove(&handle);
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

/// The program is mapping, exporting or binding the handles for which `is_used` holds.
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
