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
pub enum Stage {
    /// The block is not in the table.
    Absent,
    Live,
    Pending,
    Clean,
}

impl Stage {
    #[inline(always)]
    pub fn is_cached(self) -> bool {
        matches!(self, Stage::Pending | Stage::Clean)
    }
}

#[derive(Default)]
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

    /// Gives the place of a new block, which is [`Stage::Absent`] until its first [`Self::change`].
    pub fn place(&mut self, base: usize, size: usize) -> Place {
        if size > LARGEST_SMALL {
            return Place::OwnPages {
                bytes: size.next_multiple_of(PAGE),
            };
        }
        let number = base / PAGE;
        let new = || {
            self.all.insert(Page {
                number,
                ..Page::default()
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

    /// Records that a block at `place` has changed its stage, and updates `total` to match.
    #[inline(always)]
    pub fn change(&mut self, place: Place, from: Stage, to: Stage, total: &mut Footprint) {
        let (was_cached, is_cached) = (from.is_cached(), to.is_cached());
        let index = match place {
            Place::SharedPage { index } => index,
            Place::OwnPages { bytes } => {
                let (before, after) = (
                    usize::from(was_cached) * bytes,
                    usize::from(is_cached) * bytes,
                );
                total.held = total.held + after - before;
                total.releasable = total.releasable + after - before;
                return;
            }
        };
        let page = &mut self.all[index];
        let before = page.footprint();
        self.scattered -= page.scattered_bytes();
        if page.live == 0 {
            page.is_reopened = was_cached;
        }
        page.live = page.live + u32::from(to == Stage::Live) - u32::from(from == Stage::Live);
        page.cached = page.cached + u32::from(is_cached) - u32::from(was_cached);
        self.scattered += page.scattered_bytes();
        total.held = total.held + page.footprint().held - before.held;
        total.releasable = total.releasable + page.footprint().releasable - before.releasable;
        if page.live + page.cached == 0 {
            self.by_number.remove(&self.all.remove(index).number);
        }
    }
}
