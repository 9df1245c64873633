//! The one registry of the process's GPU memory: address to buffer. Reads take no lock.
//!
//! It is a cache of the driver's answers. Where it has no record, callers ask the driver, so to
//! forget is always safe; to insert is to evict whatever was recorded at those addresses.

mod books;
mod claim;
mod describe;
mod entry;
pub mod imported;
mod pools;
#[cfg(test)]
mod tests;
mod tree;

use std::ops::Range;

use books::{BOOKS, TREE};
pub use claim::{Claim, Claimed, claim_described, claim_recorded, departing};
pub use describe::{Description, describe, merge_adjacent, segments};
pub use entry::{Buffer, Entry, Kind, State};
pub use pools::CAPACITY;
use pools::RecordId;
pub use tree::overlap;

use crate::driver::pointer::Location;

/// Remembered host addresses; beyond this the registry starts over with them.
const MAX_PAGEABLE: usize = 1 << 16;
/// A write takes well under this many spins, unless its thread was descheduled.
const READ_ATTEMPTS: usize = 200;

/// One attempt to read; `None` also if a writer was at work.
#[inline(always)]
pub fn peek(address: usize) -> Option<Entry> {
    TREE.read(address).ok().flatten()
}

pub fn find(address: usize) -> Option<Entry> {
    for _ in 0..READ_ATTEMPTS {
        match TREE.read(address) {
            Ok(found) => return found,
            Err(_) => std::hint::spin_loop(),
        }
    }
    TREE.find(&BOOKS.lock().writer, address)
        .map(|(_, entry)| entry)
}

/// Records a buffer that has just come to exist. False if the registry cannot hold it.
#[inline(always)]
pub fn insert(buffer: &Buffer) -> bool {
    let mut books = BOOKS.lock();
    let recorded = books.insert(buffer).is_some();
    if !recorded {
        TREE.touch(&mut books.writer);
    }
    recorded
}

/// Take one before asking the driver, and pass it along with the answer.
#[derive(Debug, Clone, Copy)]
pub struct Moment(u64);

pub fn moment() -> Moment {
    Moment(TREE.version())
}

/// Records a driver's answer, unless memory has come or gone since it was asked. Never waits.
pub fn learn(buffer: &Buffer, asked: Moment) {
    if let Some(mut books) = BOOKS.try_lock().filter(|_| TREE.version() == asked.0) {
        books.insert(buffer);
    }
}

/// As [`learn`], for an address that CUDA does not know. `around` is recorded if nothing else is
/// known in it, and otherwise the one address.
pub fn learn_pageable(address: usize, around: Range<usize>, asked: Moment) {
    let Some(mut books) = BOOKS.try_lock().filter(|_| TREE.version() == asked.0) else {
        return;
    };
    if books.pageable.len() >= MAX_PAGEABLE {
        books.forget_pageable();
    }
    let range = match TREE.first_in(&books.writer, &around) {
        None => around,
        Some(_) => address..address.saturating_add(1),
    };
    if books
        .insert(&Buffer::new(range, Location::UNREGISTERED, Kind::Pageable))
        .is_some()
    {
        books.pageable.push(address);
    }
}

pub fn forget(range: Range<usize>) {
    let mut books = BOOKS.lock();
    books.forget(&range);
    TREE.touch(&mut books.writer);
}

/// For a map or unmap in `range`, which also changes the bounds of the runs beside it.
pub fn forget_with_adjacent_runs(range: Range<usize>) {
    let mut books = BOOKS.lock();
    for address in [range.start.saturating_sub(1), range.end] {
        if let Some((id, buffer)) = books.find(address)
            && buffer.context.is_none()
            && matches!(buffer.entry.kind, Kind::Vmm | Kind::Foreign | Kind::Pinned)
        {
            books.remove(id);
        }
    }
    books.forget(&range);
    TREE.touch(&mut books.writer);
}

/// For when device memory may appear at an address that nobody tells us.
pub fn forget_pageable() {
    let mut books = BOOKS.lock();
    books.forget_pageable();
    TREE.touch(&mut books.writer);
}

/// For when memory that is not the process's own may go at an address that nobody tells us.
pub fn forget_foreign() {
    forget_where(|buffer| buffer.entry.kind == Kind::Foreign && buffer.entry.state == State::Live);
}

/// Looks at every record: for rare events only.
pub fn forget_where(doomed: impl Fn(&Buffer) -> bool) {
    let mut books = BOOKS.lock();
    let ids: Vec<RecordId> = books
        .buffers()
        .filter(|(_, b)| doomed(b))
        .map(|(id, _)| id)
        .collect();
    ids.into_iter().for_each(|id| books.remove(id));
    TREE.touch(&mut books.writer);
}

/// Looks at every record: for rare events only.
pub fn select(wanted: impl Fn(&Buffer) -> bool) -> Vec<Buffer> {
    let books = BOOKS.lock();
    books
        .buffers()
        .map(|(_, buffer)| buffer)
        .filter(wanted)
        .collect()
}

#[inline(always)]
pub fn set_state(base: usize, state: State) {
    let mut books = BOOKS.lock();
    if let Some((id, _)) = TREE.find(&books.writer, base) {
        TREE.set_state(&mut books.writer, id, state);
    }
}

pub fn len() -> usize {
    BOOKS.lock().len()
}
