//! Which VMM and pool memory came from another process. The driver describes it like our own.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::sync::Mutex;

/// Start to end.
static RANGES: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

pub fn mark(range: Range<usize>) {
    RANGES.lock().insert(range.start, range.end);
}

/// Unmarks the imports that start in `range`.
pub fn unmark(range: Range<usize>) {
    let mut ranges = RANGES.lock();
    while let Some((&start, _)) = ranges.range(range.start..range.end.max(range.start)).next() {
        ranges.remove(&start);
    }
}

pub fn contains(address: usize) -> bool {
    let ranges = RANGES.lock();
    ranges
        .range(..=address)
        .next_back()
        .is_some_and(|(_, &end)| address < end)
}

/// Unmarks the imports for whose start `exists` is false.
pub fn keep_only(exists: impl Fn(usize) -> bool) {
    RANGES.lock().retain(|&start, _| exists(start));
}
