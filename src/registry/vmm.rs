//! What the driver cannot say about the program's own VMM memory: which reservations belong
//! together, what is mapped in one, and where gpumem added a handle type.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeMap;

use crate::base::sync::{Mutex, Rank};

/// Whose choice a segment's handle types were.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum HandleTypes {
    AsAsked,
    /// The program asked for none, so the memory must look that way to all but gpumem.
    Added,
}

struct Layout {
    mapped: RangeMap<usize, HandleTypes>,
    /// The end of each reservation that the program placed at an address of its choice, by its start.
    placed: BTreeMap<usize, usize>,
}

static LAYOUT: Mutex<Layout> = Mutex::new(
    Rank::ImportedRanges,
    Layout {
        mapped: RangeMap::new(),
        placed: BTreeMap::new(),
    },
);

pub fn note_placed(reservation: Range<usize>) {
    LAYOUT
        .lock()
        .placed
        .insert(reservation.start, reservation.end);
}

pub fn note_unreserved(start: usize) {
    LAYOUT.lock().placed.remove(&start);
}

/// Whether a buffer may go on from one reservation into the next at `boundary`. Reservations often touch by
/// chance, so one of the two must have been placed there by the program.
pub fn is_joined_at(boundary: usize) -> bool {
    let layout = LAYOUT.lock();
    let before = layout.placed.range(..boundary).next_back();
    layout.placed.contains_key(&boundary) || before.is_some_and(|(_, &end)| end == boundary)
}

/// Widens `reservation` by a byte at each end where it is joined to another.
pub fn reach_of(reservation: Range<usize>) -> Range<usize> {
    let Range { start, end } = reservation;
    start - usize::from(is_joined_at(start))..end + usize::from(is_joined_at(end))
}

/// Records that the program has mapped `range`, which must not be empty.
pub fn note_mapped(range: Range<usize>, types: HandleTypes) {
    LAYOUT.lock().mapped.insert(range, types);
}

pub fn note_unmapped(range: Range<usize>) {
    if !range.is_empty() {
        LAYOUT.lock().mapped.remove(range);
    }
}

pub fn has_memory_in(range: &Range<usize>) -> bool {
    !range.is_empty() && LAYOUT.lock().mapped.overlaps(range)
}

pub fn has_added_type(address: usize) -> bool {
    LAYOUT.lock().mapped.get(&address) == Some(&HandleTypes::Added)
}
