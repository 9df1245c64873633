//! The one registry of the process's GPU memory: address to buffer. Reads take no lock.
//!
//! It is a cache of the driver's answers. Where it has no record, callers ask the driver, so to
//! forget is always safe; to insert is to evict whatever was recorded at those addresses.

mod describe;
mod entry;
pub mod imported;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::VecDeque;
use std::ops::Range;

pub use describe::{Description, describe, merge_adjacent, segments};
pub use entry::{Buffer, Entry, Kind, State};
pub use tree::{CAPACITY, overlap};

use crate::driver::Context;
use crate::driver::pointer::Location;
use crate::sync::ShortMutex;
use tree::{RecordId, Tree, Writer};

/// Remembered host addresses; beyond this the registry starts over with them.
const MAX_PAGEABLE: usize = 1 << 16;
/// A write takes well under this many spins, unless its thread was descheduled.
const READ_ATTEMPTS: usize = 200;
const MAX_JUST_FREED: usize = 64;

static TREE: Tree = Tree::new();
static BOOKS: ShortMutex<Books> = ShortMutex::new(Books {
    writer: Writer::new(),
    details: Vec::new(),
    pageable: Vec::new(),
    last_claim: 0,
    just_freed: VecDeque::new(),
});

struct Books {
    writer: Writer,
    /// By record id.
    details: Vec<Option<Details>>,
    pageable: Vec<usize>,
    last_claim: u32,
    /// Identities: a whole free can come between the driver's description and another thread's claim.
    just_freed: VecDeque<u64>,
}

/// The part of a record that only writers need.
#[derive(Clone, Copy)]
struct Details {
    context: Option<Context>,
    identity: u64,
    claim: u32,
}

impl Books {
    fn insert(&mut self, buffer: &Buffer) -> Option<RecordId> {
        let id = match TREE.find(&self.writer, buffer.entry.range.start) {
            Some((id, old)) if old.range == buffer.entry.range && buffer.entry.fits() => {
                TREE.retag(&mut self.writer, id, &buffer.entry);
                TREE.touch(&mut self.writer);
                id
            }
            _ => {
                self.forget(&buffer.entry.range);
                TREE.insert(&mut self.writer, &buffer.entry)?
            }
        };
        let index = id.0 as usize;
        if self.details.len() <= index {
            self.details.resize(index + 1, None);
        }
        self.details[index] = Some(Details {
            context: buffer.context,
            identity: buffer.identity,
            claim: 0,
        });
        Some(id)
    }

    fn remove(&mut self, id: RecordId) {
        TREE.remove(&mut self.writer, id);
        self.details[id.0 as usize] = None;
    }

    fn forget(&mut self, range: &Range<usize>) {
        let mut rest = range.clone();
        while let Some(id) = TREE.first_in(&self.writer, &rest) {
            rest.start = TREE.entry(id).range.end;
            self.remove(id);
        }
    }

    fn forget_pageable(&mut self) {
        while let Some(address) = self.pageable.pop() {
            match TREE.find(&self.writer, address) {
                Some((id, entry)) if entry.kind == Kind::Pageable => self.remove(id),
                _ => {}
            }
        }
    }

    fn buffer(&self, id: RecordId) -> Option<Buffer> {
        let details = self.details[id.0 as usize]?;
        Some(Buffer {
            entry: TREE.entry(id),
            context: details.context,
            identity: details.identity,
        })
    }

    fn buffers(&self) -> impl Iterator<Item = (RecordId, Buffer)> {
        let ids = (0..self.details.len() as u32).map(RecordId);
        ids.filter_map(|id| Some((id, self.buffer(id)?)))
    }

    fn claim(&mut self, id: Option<RecordId>, mut buffer: Buffer) -> Claim {
        self.last_claim = self.last_claim.checked_add(1).unwrap_or(1);
        buffer.entry.state = State::Leaving;
        if let Some(id) = id {
            TREE.retag(&mut self.writer, id, &buffer.entry);
            if let Some(details) = &mut self.details[id.0 as usize] {
                details.claim = self.last_claim;
            }
        }
        Claim {
            buffer,
            id,
            number: self.last_claim,
        }
    }
}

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
        if let Some((id, _)) = TREE.find(&books.writer, address)
            && let Some(Buffer {
                entry,
                context: None,
                ..
            }) = books.buffer(id)
            && matches!(entry.kind, Kind::Vmm | Kind::Foreign | Kind::Pinned)
        {
            books.remove(id);
        }
    }
    books.forget(&range);
    TREE.touch(&mut books.writer);
}

/// Runs `release`, which ends the memory in `range`. Nothing is learned there meanwhile, and a
/// buffer that another thread is given at the same address straight after keeps its record.
pub fn departing<T>(range: Range<usize>, release: impl FnOnce() -> T) -> T {
    let buffer = Buffer::new(range, Location::UNREGISTERED, Kind::Foreign);
    let claim = {
        let mut books = BOOKS.lock();
        let id = books.insert(&buffer);
        books.claim(id, buffer)
    };
    let outcome = release();
    claim.settle(true);
    outcome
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

pub fn set_state(base: usize, state: State) {
    let mut books = BOOKS.lock();
    if let Some((id, entry)) = TREE.find(&books.writer, base) {
        TREE.retag(&mut books.writer, id, &Entry { state, ..entry });
    }
}

pub fn len() -> usize {
    BOOKS.lock().writer.records()
}

/// The sole right to announce one buffer's free. Dropped unsettled, it leaves the buffer
/// [`State::Leaving`] until other memory takes its place.
#[must_use]
pub struct Claim {
    pub buffer: Buffer,
    id: Option<RecordId>,
    number: u32,
}

pub enum Claimed {
    Won(Claim),
    /// The address is recorded, but is not the base of a live buffer.
    Refused,
    Unknown,
}

/// Claims the recorded buffer that starts at `base`.
pub fn claim_recorded(base: usize) -> Claimed {
    let mut books = BOOKS.lock();
    let found = TREE.find(&books.writer, base);
    match found.and_then(|(id, _)| Some((id, books.buffer(id)?))) {
        None => Claimed::Unknown,
        Some((_, buffer)) if buffer.entry.kind == Kind::Pageable => Claimed::Unknown,
        Some((id, buffer))
            if buffer.entry.range.start == base && buffer.entry.state == State::Live =>
        {
            Claimed::Won(books.claim(Some(id), buffer))
        }
        Some(_) => Claimed::Refused,
    }
}

/// Claims a buffer that the driver has just described, unless its free has already begun.
pub fn claim_described(buffer: Buffer) -> Option<Claim> {
    let mut books = BOOKS.lock();
    if books.just_freed.contains(&buffer.identity) {
        return None;
    }
    let recorded = TREE.find(&books.writer, buffer.entry.range.start);
    if let Some(recorded) = recorded.and_then(|(id, _)| books.buffer(id))
        && recorded.entry.state == State::Leaving
        && recorded.identity == buffer.identity
    {
        return None;
    }
    let id = books.insert(&buffer);
    Some(books.claim(id, buffer))
}

impl Claim {
    /// Forgets the buffer if it is gone, and makes it live again if its free failed.
    pub fn settle(self, gone: bool) {
        let stays = !gone && self.buffer.entry.kind != Kind::Graph;
        self.finish(stays.then_some(State::Live));
    }

    /// A cache keeps the buffer.
    pub fn park(self) {
        self.finish(Some(State::Parked));
    }

    fn finish(self, state: Option<State>) {
        let mut books = BOOKS.lock();
        let Buffer {
            entry, identity, ..
        } = &self.buffer;
        if state.is_none()
            && *identity != 0
            && matches!(
                entry.kind,
                Kind::Plain | Kind::Managed | Kind::Pooled | Kind::Vmm
            )
        {
            books.just_freed.truncate(MAX_JUST_FREED - 1);
            books.just_freed.push_front(*identity);
        }
        // Once the driver has freed it, another thread's buffer may have taken the record's place.
        let is_ours =
            |id: &RecordId| books.details[id.0 as usize].is_some_and(|d| d.claim == self.number);
        match (self.id.filter(is_ours), state) {
            (Some(id), Some(state)) => TREE.retag(
                &mut books.writer,
                id,
                &Entry {
                    state,
                    ..self.buffer.entry
                },
            ),
            (Some(id), None) => books.remove(id),
            (None, _) => TREE.touch(&mut books.writer),
        }
    }
}
