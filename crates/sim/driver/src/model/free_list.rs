//! Unused address ranges, handed out by best fit, so that a freed range is the next one reused.

use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct FreeList {
    by_start: BTreeMap<usize, usize>,
    by_size: BTreeSet<(usize, usize)>,
}

impl FreeList {
    pub fn take(&mut self, size: usize, alignment: usize) -> Option<usize> {
        let start = self
            .by_size
            .range((size, 0)..)
            .find_map(|&(length, start)| {
                let aligned = start.checked_next_multiple_of(alignment)?;
                (aligned - start <= length - size).then_some(aligned)
            })?;
        self.take_at(start, size).then_some(start)
    }

    /// Takes exactly this range, if all of it is free.
    pub fn take_at(&mut self, start: usize, size: usize) -> bool {
        let Some((&hole, &length)) = self.by_start.range(..=start).next_back() else {
            return false;
        };
        let Some(after) = (hole + length).checked_sub(start.saturating_add(size)) else {
            return false;
        };
        self.remove(hole);
        self.insert(hole, start - hole);
        self.insert(start + size, after);
        true
    }

    /// Frees a range, and merges it with a neighbour wherever `may_join` accepts their border.
    pub fn give(&mut self, mut start: usize, size: usize, may_join: impl Fn(usize) -> bool) {
        let mut end = start + size;
        if may_join(end) {
            end += self.remove(end);
        }
        if let Some((&before, &length)) = self.by_start.range(..start).next_back()
            && before + length == start
            && may_join(start)
        {
            start -= self.remove(before);
        }
        self.insert(start, end - start);
    }

    fn insert(&mut self, start: usize, size: usize) {
        if size > 0 {
            self.by_start.insert(start, size);
            self.by_size.insert((size, start));
        }
    }

    fn remove(&mut self, start: usize) -> usize {
        let size = self.by_start.remove(&start).unwrap_or(0);
        self.by_size.remove(&(size, start));
        size
    }
}
