//! How large a request's chunk is.

use std::ops::RangeInclusive;

use super::slack::GRANULE;
use crate::driver::PAGE;

/// Requests share a chunk of about this part of what their pool reserves, up to a granule.
const SHARED_CHUNK_DIVISOR: usize = 32;
/// Such a granule takes one more request if its last page would waste this part of their sum.
const TAIL_DIVISOR: usize = 16;

/// From the best size to the largest that the `room` for slack allows.
/// A whole number of such requests fits, so that a program with few sizes wastes little.
pub fn chunk_sizes(size: usize, reserved: usize, room: usize) -> RangeInclusive<usize> {
    let whole_pages = |count: usize| (count * size).next_multiple_of(PAGE);
    if size > GRANULE {
        return whole_pages(1)..=whole_pages(1).saturating_add(room);
    }
    let part = (reserved / SHARED_CHUNK_DIVISOR).clamp(PAGE, GRANULE);
    let count = ((1 << part.ilog2()) / size).max(1);
    let is_wasteful = whole_pages(count) - count * size > count * size / TAIL_DIVISOR;
    let best = whole_pages(count + usize::from(part == GRANULE && is_wasteful));
    best..=best
}

#[cfg(test)]
mod tests {
    use super::super::slack::ChunkSlack;
    use super::*;

    #[test]
    fn a_large_pools_new_chunk_has_a_small_tail_and_no_slack() {
        for size in (512..80 << 20).step_by(61 * 512) {
            let chunk = *chunk_sizes(size, 1 << 30, 0).end();
            assert!(chunk % size <= chunk / 17, "{size}");
            assert_eq!(ChunkSlack::default().more(size, chunk, true), 0, "{size}");
        }
    }
}
