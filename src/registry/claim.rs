//! Claiming a buffer, so that exactly one thread announces its free.

use std::ops::Range;

use super::books::{BOOKS, Books, TREE};
use super::pools::RecordId;
use super::{Buffer, Kind, State};
use crate::driver::pointer::Location;

const MAX_JUST_FREED: usize = 64;

/// The sole right to announce one buffer's free. Dropped unsettled, it leaves the buffer
/// [`State::Leaving`] until other memory takes its place.
#[must_use]
pub struct Claim {
    pub buffer: Buffer,
    id: Option<RecordId>,
    number: u32,
    was_recorded: bool,
}

pub enum Claimed {
    Won(Claim),
    /// The address is recorded, but is not the base of a live buffer.
    Refused,
    Unknown,
}

/// Claims the recorded buffer that starts at `base`. Its record gets `identity` if it has none.
#[inline(always)]
pub fn claim_recorded(base: usize, identity: u64) -> Claimed {
    let mut books = BOOKS.lock();
    match books.find(base) {
        None => Claimed::Unknown,
        Some((_, buffer)) if buffer.entry.kind == Kind::Pageable => Claimed::Unknown,
        Some((id, mut buffer))
            if buffer.entry.range.start == base && buffer.entry.state == State::Live =>
        {
            if buffer.identity == 0 {
                (buffer.identity, books.details(id).identity) = (identity, identity);
            }
            Claimed::Won(Claim::new(&mut books, Some(id), buffer))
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
    if let Some((_, recorded)) = books.find(buffer.entry.range.start)
        && recorded.entry.state == State::Leaving
        && recorded.identity == buffer.identity
    {
        return None;
    }
    let id = books.insert(&buffer);
    Some(Claim {
        was_recorded: false,
        ..Claim::new(&mut books, id, buffer)
    })
}

/// Runs `release`, which ends the memory in `range`. Nothing is learned there meanwhile, and a
/// buffer that another thread is given at the same address straight after keeps its record.
pub fn departing<T>(range: Range<usize>, release: impl FnOnce() -> T) -> T {
    let claim = claim_whatever_is_in(range);
    let outcome = release();
    claim.settle(true);
    outcome
}

fn claim_whatever_is_in(range: Range<usize>) -> Claim {
    let buffer = Buffer::new(range, Location::UNREGISTERED, Kind::Foreign);
    let mut books = BOOKS.lock();
    let id = books.insert(&buffer);
    Claim::new(&mut books, id, buffer)
}

impl Claim {
    #[inline(always)]
    fn new(books: &mut Books, id: Option<RecordId>, mut buffer: Buffer) -> Claim {
        let number = books.last_claim.checked_add(1).unwrap_or(1);
        books.last_claim = number;
        buffer.entry.state = State::Leaving;
        if let Some(id) = id {
            TREE.set_state(&mut books.writer, id, State::Leaving);
            books.details(id).claim = number;
        }
        Claim {
            buffer,
            id,
            number,
            was_recorded: true,
        }
    }

    /// Forgets the buffer if it is gone. If its free failed, the registry is left as it was: a buffer
    /// that only the driver vouched for may have gone by another thread's free.
    #[inline(always)]
    pub fn settle(self, gone: bool) {
        if !gone && self.was_recorded {
            return self.stay(State::Live);
        }
        let mut books = BOOKS.lock();
        if gone && self.buffer.identity != 0 {
            remember_freed(&mut books, self.buffer.entry.kind, self.buffer.identity);
        }
        match self.record(&mut books) {
            Some(id) => books.hide(id),
            None => TREE.touch(&mut books.writer),
        }
    }

    /// A cache keeps the buffer.
    pub fn park(self) {
        self.stay(State::Parked);
    }

    #[inline(always)]
    fn stay(self, state: State) {
        let mut books = BOOKS.lock();
        match self.record(&mut books) {
            Some(id) => TREE.set_state(&mut books.writer, id, state),
            None => TREE.touch(&mut books.writer),
        }
    }

    /// Once the driver has freed the buffer, another thread's may have taken the record's place.
    #[inline(always)]
    fn record(&self, books: &mut Books) -> Option<RecordId> {
        self.id.filter(|&id| books.details(id).claim == self.number)
    }
}

#[inline(never)]
fn remember_freed(books: &mut Books, kind: Kind, identity: u64) {
    if matches!(kind, Kind::Plain | Kind::Managed | Kind::Pooled | Kind::Vmm) {
        books.just_freed.truncate(MAX_JUST_FREED - 1);
        books.just_freed.push_front(identity);
    }
}
