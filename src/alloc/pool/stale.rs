//! Keeps a block's message from making its receiver wait for the GPU.
//!
//! Open MPI and UCX map a buffer that shares a page through the driver, and keep that mapping until
//! another buffer comes at its address. Their close then waits for the receiver's kernels, which may
//! wait for that very message. Stock copies stream-ordered memory through the host, with no such wait.
//! So beside these MPIs a block has pages of its own, and none that such a buffer has had. The exports
//! remember the larger buffers that a receiver still maps, and a new block avoids those too.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::base::sync::{Mutex, Rank};
use crate::driver::{LARGEST_SMALL, PAGE};

/// The smallest size at which a block has a page to itself.
pub(super) const OWN_PAGE: usize = LARGEST_SMALL + 1;

/// The numbers of the pages that a receiver may have mapped through the driver.
static PAGES: Mutex<BTreeSet<usize>> = Mutex::new(Rank::Leaf, BTreeSet::new());

/// Notes that Open MPI or UCX has been given a handle of `buffer`, and so may keep its page mapped.
pub fn note_handle(buffer: &Range<usize>) {
    if buffer.len() <= LARGEST_SMALL {
        PAGES.lock().insert(buffer.start / PAGE);
    }
}

/// Whether a receiver may still map a small buffer that lay in one of the pages of `range`.
pub fn may_be_mapped(range: &Range<usize>) -> bool {
    let pages = range.start / PAGE..range.end.div_ceil(PAGE);
    PAGES.lock().range(pages).next().is_some()
}
