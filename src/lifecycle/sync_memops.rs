//! The memory that has `SYNC_MEMOPS` set, where that attribute must end with the buffer.
//!
//! The driver keeps the attribute until it frees the allocation, so the next owner of a cached block would
//! inherit it. For VMM memory the driver has no such attribute, and gpumem keeps it instead.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use rangemap::RangeMap;

use crate::base::sync::{Mutex, Rank};
use crate::driver::pointer;

/// Who makes synchronous copies and memsets of the memory wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Keeper {
    Driver,
    Gpumem,
}

static SET: Mutex<RangeMap<usize, Keeper>> = Mutex::new(Rank::Leaf, RangeMap::new());
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

/// Records that `range`, which must not be empty, has the attribute.
pub fn begin(range: Range<usize>, keeper: Keeper) {
    IS_IN_USE.store(true, SeqCst);
    SET.lock().insert(range, keeper);
}

#[inline(always)]
pub fn is_kept_by_gpumem(address: usize) -> bool {
    IS_IN_USE.load(SeqCst) && SET.lock().get(&address) == Some(&Keeper::Gpumem)
}

/// Takes the attribute away from `range`.
#[inline(always)]
pub fn end(range: &Range<usize>) {
    #[inline(never)]
    fn end(range: &Range<usize>) {
        let mut set = SET.lock();
        let keeper = set.get(&range.start).copied();
        set.remove(range.clone());
        drop(set);
        if keeper == Some(Keeper::Driver) {
            // The call fails only if the memory has gone, and its attribute with it.
            let _ = pointer::set_sync_memops(range.start, false);
        }
    }
    if IS_IN_USE.load(SeqCst) && !range.is_empty() {
        end(range);
    }
}
