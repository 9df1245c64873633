//! How much device memory the cached chunks stand for. The driver takes memory in pages, packs
//! small allocations into them, and gives a page back only when all of it is free.

use std::collections::HashSet;
use std::ops::Range;

const PAGE: usize = 2 << 20;

fn end_pages(range: &Range<usize>) -> [usize; 2] {
    [range.start / PAGE, (range.end - 1) / PAGE]
}

/// The bytes that come back if all of `freed` is released while the ranges from `staying` are not.
pub fn released_by(
    freed: impl Iterator<Item = Range<usize>>,
    staying: impl FnOnce() -> Vec<Range<usize>>,
) -> usize {
    let (mut whole, mut shared) = (0, HashSet::new());
    for range in freed {
        let inner = range.start.div_ceil(PAGE)..range.end / PAGE;
        whole += inner.len();
        let ends = end_pages(&range).into_iter();
        shared.extend(ends.filter(|page| !inner.contains(page)));
    }
    if !shared.is_empty() {
        for page in staying().iter().flat_map(end_pages) {
            shared.remove(&page);
        }
    }
    (whole + shared.len()) * PAGE
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_counts_once_and_only_if_nothing_stays_in_it() {
        let freed = [0..512, 512..1024, PAGE..3 * PAGE + 512];
        let released = |staying| released_by(freed.iter().cloned(), || vec![staying]);
        assert_eq!(released(4 * PAGE..5 * PAGE), 4 * PAGE);
        assert_eq!(released(1024..1536), 3 * PAGE);
        assert_eq!(released(3 * PAGE + 512..4 * PAGE), 3 * PAGE);
    }
}
