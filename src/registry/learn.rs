//! Records the driver's answers about addresses that the registry did not know.

use std::ops::Range;

use super::entry::{Buffer, Entry, Kind, State};
use super::records::find;
use super::writer::{RegistryWriter, TREE, WRITER};
use crate::base::error::Result;
use crate::driver::pointer::Location;

/// Once this many host addresses are remembered, the registry forgets them all and starts again.
const MAX_PAGEABLE: usize = 1 << 16;

/// What the driver says of an address, and for how long that holds.
pub enum Answer {
    /// The answer holds for all of the buffer, until a call that we intercept.
    Buffer(Buffer),
    /// CUDA knows nothing in this range, until a call that we intercept.
    HostMemory(Range<usize>),
    /// The answer may change with no call, so it is not recorded.
    ForNow(Option<Entry>),
}

/// The program's buffer that holds `address`, from the registry or else from `ask`.
#[inline]
pub fn find_or_learn(
    address: usize,
    ask: impl FnOnce() -> Result<Answer>,
) -> Result<Option<Entry>> {
    let version = TREE.version();
    match find(address) {
        Some(entry) if entry.kind == Kind::Pageable || entry.state == State::Cached => Ok(None),
        Some(entry) if entry.state == State::Live => Ok(Some(entry)),
        Some(_) => Ok(learn(address, ask()?, None)),
        None => Ok(learn(address, ask()?, Some(version))),
    }
}

/// Gives the entry in `answer`, and records the answer only if no memory has come or gone since `version`.
#[cold]
fn learn(address: usize, answer: Answer, version: Option<u64>) -> Option<Entry> {
    let is_current = || version == Some(TREE.version());
    match answer {
        Answer::Buffer(buffer) => {
            let mut writer = WRITER.lock();
            // The driver knows an owner's block at its full size, and the program only at its own.
            if let Some((_, owned)) = writer.find(buffer.entry.range.start)
                && owned.ownership.is_some()
                && owned.entry.state != State::Freeing
            {
                let is_inside =
                    owned.entry.state == State::Live && owned.entry.range.contains(&address);
                return is_inside.then_some(owned.entry);
            }
            if is_current() {
                writer.insert(&buffer);
            }
            Some(buffer.entry)
        }
        Answer::HostMemory(around) => {
            if let Some(mut writer) = WRITER.try_lock().filter(|_| is_current()) {
                insert_pageable(&mut writer, address, around);
            }
            None
        }
        Answer::ForNow(entry) => entry,
    }
}

/// Records `around` if nothing else is known in it, and otherwise the one address.
fn insert_pageable(writer: &mut RegistryWriter, address: usize, around: Range<usize>) {
    if writer.pageable.len() >= MAX_PAGEABLE {
        writer.forget_pageable();
    }
    let range = match TREE.first_in(&writer.tree, &around) {
        None => around,
        Some(_) => address..address.saturating_add(1),
    };
    let buffer = Buffer::new(range, Location::UNREGISTERED, Kind::Pageable);
    if writer.insert(&buffer).is_some() {
        writer.pageable.push(address);
    }
}
