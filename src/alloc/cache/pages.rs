//! How much device memory the cached blocks stand for. The driver takes memory in pages, packs
//! small allocations into them, and gives a page back only when all of it is free.

use slab::Slab;

use crate::base::sync::{Map, new_map};
use crate::driver::{LARGEST_SMALL, PAGE};

pub const ALIGNMENT: usize = 512;

/// The memory that the driver gives an allocation of `size` bytes.
#[inline(always)]
pub fn bytes_taken(size: usize) -> usize {
    let step = if size > LARGEST_SMALL {
        PAGE
    } else {
        ALIGNMENT
    };
    size.saturating_add(step - 1) & !(step - 1)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Footprint {
    /// The bytes in the pages that hold a cached block.
    pub held: usize,
    /// The part of `held` in pages with no live block, which a release would give back to the device.
    pub releasable: usize,
}

/// Where a block lies.
#[derive(Debug, Clone, Copy)]
pub enum Place {
    OwnPages { bytes: usize },
    SharedPage { index: usize },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Absent,
    Live,
    Cached,
}

struct Page {
    number: usize,
    live: u32,
    cached: u32,
    /// Whether a block was reused while the page had no live one. Stock would have packed it with others.
    is_reopened: bool,
}

impl Page {
    #[inline(always)]
    fn scattered_bytes(&self) -> usize {
        usize::from(self.is_reopened && self.live > 0 && self.cached > 0) * PAGE
    }

    #[inline(always)]
    fn footprint(&self) -> Footprint {
        let held = usize::from(self.cached > 0) * PAGE;
        let releasable = usize::from(self.live == 0) * held;
        Footprint { held, releasable }
    }
}

/// The pages that small blocks share.
pub struct Pages {
    all: Slab<Page>,
    by_number: Map<usize, usize>,
    /// The bytes in the pages that reused blocks keep partly live.
    scattered: usize,
}

impl Pages {
    pub const fn new() -> Pages {
        Pages {
            all: Slab::new(),
            by_number: new_map(),
            scattered: 0,
        }
    }

    /// Gives the place of a new block, which is [`Use::Absent`] until its first [`Self::change`].
    pub fn place(&mut self, base: usize, size: usize) -> Place {
        if size > LARGEST_SMALL {
            return Place::OwnPages {
                bytes: size.next_multiple_of(PAGE),
            };
        }
        let (number, live, cached) = (base / PAGE, 0, 0);
        let new = || {
            self.all.insert(Page {
                number,
                live,
                cached,
                is_reopened: false,
            })
        };
        Place::SharedPage {
            index: *self.by_number.entry(number).or_insert_with(new),
        }
    }

    /// The extra bytes that would be held if a block at `place` were cached.
    #[inline(always)]
    pub fn cost(&self, place: Place) -> usize {
        match place {
            Place::OwnPages { bytes } => bytes,
            Place::SharedPage { index } => PAGE - self.all[index].footprint().held,
        }
    }

    #[inline(always)]
    pub fn scattered(&self) -> usize {
        self.scattered
    }

    /// Whether reusing a block here would keep a page that could otherwise be given back.
    #[inline(always)]
    pub fn would_reopen(&self, place: Place) -> bool {
        matches!(place, Place::SharedPage { index } if self.all[index].live == 0)
    }

    /// Records that a block at `place` has changed its use, and updates `total` to match.
    #[inline(always)]
    pub fn change(&mut self, place: Place, from: Use, to: Use, total: &mut Footprint) {
        let (before, after) = match place {
            Place::OwnPages { bytes } => {
                let footprint = |state| {
                    let held = usize::from(state == Use::Cached) * bytes;
                    Footprint {
                        held,
                        releasable: held,
                    }
                };
                (footprint(from), footprint(to))
            }
            Place::SharedPage { index } => {
                let page = &mut self.all[index];
                let before = page.footprint();
                self.scattered -= page.scattered_bytes();
                if page.live == 0 {
                    page.is_reopened = from == Use::Cached;
                }
                page.live = page.live + u32::from(to == Use::Live) - u32::from(from == Use::Live);
                page.cached =
                    page.cached + u32::from(to == Use::Cached) - u32::from(from == Use::Cached);
                let after = page.footprint();
                self.scattered += page.scattered_bytes();
                if page.live + page.cached == 0 {
                    self.by_number.remove(&self.all.remove(index).number);
                }
                (before, after)
            }
        };
        total.held = total.held + after.held - before.held;
        total.releasable = total.releasable + after.releasable - before.releasable;
    }
}

#[cfg(test)]
mod tests {
    use super::{Use::*, *};

    #[test]
    fn a_page_counts_once_and_is_releasable_only_with_nothing_live_in_it() {
        let (mut pages, mut total) = (Pages::new(), Footprint::default());
        let places =
            [(0, 512), (512, 512), (PAGE, PAGE + 1)].map(|(base, size)| pages.place(base, size));
        places
            .iter()
            .for_each(|&place| pages.change(place, Absent, Live, &mut total));
        let steps = [
            (0, Live, Cached, 1, 0),
            (2, Live, Cached, 3, 2),
            (1, Live, Cached, 3, 3),
            (0, Cached, Live, 3, 2),
            (0, Live, Absent, 3, 3),
            (1, Cached, Absent, 2, 2),
        ];
        for (block, from, to, held, releasable) in steps {
            pages.change(places[block], from, to, &mut total);
            assert_eq!(
                (total.held, total.releasable),
                (held * PAGE, releasable * PAGE)
            );
        }
        assert!(pages.all.is_empty() && pages.by_number.is_empty());
    }
}
