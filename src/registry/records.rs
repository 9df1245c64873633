//! Reading, adding and forgetting records.

use std::ops::Range;

use super::entry::{Buffer, Entry, Kind, State};
use super::pools::{CAPACITY, RecordId};
use super::writer::{TREE, WRITER};
use crate::base::error::Error;

/// A write takes well under this many spins, unless its thread was descheduled.
const READ_ATTEMPTS: usize = if cfg!(loom) { 1 } else { 200 };

/// As [`find`], but never takes the lock, and so gives `None` also if a writer was at work.
#[inline(always)]
pub fn peek(address: usize) -> Option<Entry> {
    TREE.read(address).ok().flatten()
}

/// Gives a number that changes whenever memory comes or goes.
#[inline(always)]
pub fn version() -> u64 {
    TREE.version()
}

/// Gives the entry that holds `address`, in any state. Takes the lock only if a writer stays at work.
pub fn find(address: usize) -> Option<Entry> {
    for _ in 0..READ_ATTEMPTS {
        match TREE.read(address) {
            Ok(found) => return found,
            Err(_) => std::hint::spin_loop(),
        }
    }
    TREE.find(&WRITER.lock().tree, address)
        .map(|(_, entry)| entry)
}

/// Gives the whole record that holds `address`. Unlike [`find`], this always takes the lock.
pub fn buffer_at(address: usize) -> Option<Buffer> {
    WRITER.lock().find(address).map(|(_, buffer)| buffer)
}

/// The registry has no room for a buffer, or its address is beyond the tree.
#[derive(Debug)]
pub struct Full;

impl From<Full> for Error {
    fn from(_: Full) -> Error {
        Error::Limit(format!(
            "the registry is full: it holds at most {CAPACITY} buffers"
        ))
    }
}

/// Records a buffer that has just come to exist, or that a cache has given a new owner.
#[inline(always)]
pub fn insert(buffer: &Buffer) -> Result<(), Full> {
    let mut writer = WRITER.lock();
    if writer.insert(buffer).is_none() {
        TREE.touch(&mut writer.tree);
        return Err(Full);
    }
    Ok(())
}

/// Bars the buffers in `range` from reuse, because they can be reached in a way that gpumem cannot order.
pub fn mark_exposed(mut range: Range<usize>) {
    let mut writer = WRITER.lock();
    while let Some(id) = TREE.first_in(&writer.tree, &range) {
        writer.details(id).is_exposed = true;
        range.start = TREE.range(id).end;
    }
}

/// Drops every record that overlaps `range`. No owner or free hook is told.
pub fn forget(range: Range<usize>) {
    let mut writer = WRITER.lock();
    writer.forget(&range);
    TREE.touch(&mut writer.tree);
}

/// As [`forget`], and drops the runs beside `range` too, whose bounds a map or unmap there changes.
pub fn forget_with_adjacent_runs(range: Range<usize>) {
    let mut writer = WRITER.lock();
    for address in [range.start.saturating_sub(1), range.end] {
        if let Some((id, buffer)) = writer.find(address)
            && buffer.context.is_none()
            && buffer.ownership.is_none()
            && matches!(buffer.entry.kind, Kind::Vmm | Kind::Foreign | Kind::Pinned)
        {
            writer.remove(id);
        }
    }
    writer.forget(&range);
    TREE.touch(&mut writer.tree);
}

/// Forgets all host addresses. Call this when device memory may appear at an address that nobody tells us.
pub fn forget_pageable() {
    let mut writer = WRITER.lock();
    writer.forget_pageable();
    TREE.touch(&mut writer.tree);
}

/// Forgets imported memory and modules' variables. Call this when some of them may go with no address given.
pub fn forget_foreign() {
    forget_where(|it| {
        it.entry.kind == Kind::Foreign && it.entry.state == State::Live && it.ownership.is_none()
    });
}

/// Drops each record that `is_gone`. This looks at every record, so it is for rare events.
pub fn forget_where(is_gone: impl Fn(&Buffer) -> bool) {
    let mut writer = WRITER.lock();
    let ids: Vec<RecordId> = writer
        .buffers()
        .filter(|(_, b)| is_gone(b))
        .map(|(id, _)| id)
        .collect();
    ids.into_iter().for_each(|id| writer.remove(id));
    TREE.touch(&mut writer.tree);
}

pub fn len() -> usize {
    WRITER.lock().len()
}
