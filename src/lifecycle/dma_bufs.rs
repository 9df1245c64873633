//! The dma-bufs that are kept open, so that exporting the same memory again costs only a `dup`.
//!
//! A dma-buf holds its memory, so the free sequence closes it before that memory goes.

use std::collections::VecDeque;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use crate::base::process::PrivateFd;
use crate::base::sync::{Mutex, Rank};
use crate::registry::overlap;

/// At most this many dma-bufs stay open. A halo exchange with 26 neighbours has 52 buffers.
const MAX_KEPT: usize = 64;

/// What was exported.
#[derive(PartialEq, Eq)]
pub struct DmaBufKey {
    pub range: Range<usize>,
    pub flags: u64,
    pub driver_id: u64,
}

struct Kept {
    key: DmaBufKey,
    /// The range from its buffer's base on, since a recycled block may be freed as a smaller buffer.
    extent: Range<usize>,
    fd: PrivateFd,
}

/// The open dma-bufs, oldest first.
static KEPT: Mutex<VecDeque<Kept>> = Mutex::new(Rank::Leaf, VecDeque::new());
static IS_IN_USE: AtomicBool = AtomicBool::new(false);

#[inline(always)]
pub fn is_in_use() -> bool {
    IS_IN_USE.load(SeqCst)
}

pub fn duplicate(key: &DmaBufKey) -> Option<OwnedFd> {
    let kept = KEPT.lock();
    let found = kept.iter().rfind(|it| it.key == *key)?;
    found.fd.get().ok()?.try_clone_to_owned().ok()
}

/// Keeps a duplicate of `fd`. `base` is the start of the buffer in which the key's range starts.
pub fn keep(key: DmaBufKey, base: usize, fd: BorrowedFd) {
    let Ok(fd) = fd.try_clone_to_owned().map(PrivateFd::new) else {
        return;
    };
    IS_IN_USE.store(true, SeqCst);
    let (extent, mut kept) = (base..key.range.end, KEPT.lock());
    kept.push_back(Kept { key, extent, fd });
    let oldest = (kept.len() > MAX_KEPT).then(|| kept.pop_front());
    drop(kept);
    drop(oldest);
}

/// Closes the kept dma-bufs of the buffers in `range`.
#[inline(always)]
pub fn close(range: &Range<usize>) {
    #[inline(never)]
    fn close(range: &Range<usize>) {
        // They close under the lock, so that no other thread's free goes on while one still holds its memory.
        KEPT.lock().retain(|it| !overlap(&it.extent, range));
    }
    if is_in_use() {
        close(range);
    }
}

pub fn close_all() {
    close(&(0..usize::MAX));
}
