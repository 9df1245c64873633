//! Which VMM and pool memory came from another process. The driver describes it like our own.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::base::sync::{Mutex, Rank};

/// The end of each range, by its start.
static RANGES: Mutex<BTreeMap<usize, usize>> = Mutex::new(Rank::ImportedRanges, BTreeMap::new());

pub fn mark(range: Range<usize>) {
    RANGES.lock().insert(range.start, range.end);
}

/// Unmarks the imports that start in `range`.
pub fn unmark(range: Range<usize>) {
    let ranges = &mut *RANGES.lock();
    while let Some((&start, _)) = ranges.range(range.start..range.end.max(range.start)).next() {
        ranges.remove(&start);
    }
}

pub fn contains(address: usize) -> bool {
    let ranges = RANGES.lock();
    let nearest = ranges.range(..=address).next_back();
    nearest.is_some_and(|(_, &end)| address < end)
}

/// Unmarks the imports for whose start `exists` is false.
pub fn keep_only(exists: impl Fn(usize) -> bool) {
    RANGES.lock().retain(|&start, _| exists(start));
}
