//! What the driver's 2 MiB pages add to the `cudaMalloc` blocks that lie in them.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

const PAGE: u64 = 2 << 20;

/// The pages of one device that blocks fill only in part.
#[derive(Debug, Default)]
pub struct Pages {
    /// The bytes that blocks cover in each page that no one block fills.
    covered: FxHashMap<u64, u64>,
    /// The bytes of those pages that no block covers.
    pub waste: u64,
}

/// Gives the block's first and last page, each with the block's bytes there, unless it fills the page.
fn partial_pages(address: u64, size: u64) -> impl Iterator<Item = (u64, u64)> {
    let head = size.min(address.wrapping_neg() % PAGE);
    let tail = (size - head) % PAGE;
    let last = address.saturating_add(size - tail) / PAGE;
    [(address / PAGE, head), (last, tail)]
        .into_iter()
        .filter(|&(_, bytes)| bytes > 0)
}

/// Gives the unused bytes of a page of which blocks cover `covered`. The blocks of a trace that missed
/// a free may overlap, and cover more than the page.
fn waste_beside(covered: u64) -> u64 {
    if covered == 0 {
        0
    } else {
        PAGE.saturating_sub(covered)
    }
}

impl Pages {
    /// Counts a new block.
    pub fn add(&mut self, address: u64, size: u64) {
        for (page, bytes) in partial_pages(address, size) {
            let covered = self.covered.entry(page).or_default();
            self.waste = self.waste - waste_beside(*covered) + waste_beside(*covered + bytes);
            *covered += bytes;
        }
    }

    /// Takes away a block, which must have been added with the same address and size.
    pub fn remove(&mut self, address: u64, size: u64) {
        for (page, bytes) in partial_pages(address, size) {
            if let Entry::Occupied(mut entry) = self.covered.entry(page) {
                let covered = *entry.get();
                self.waste = self.waste - waste_beside(covered) + waste_beside(covered - bytes);
                *entry.get_mut() -= bytes;
                if covered == bytes {
                    entry.remove();
                }
            }
        }
    }
}
