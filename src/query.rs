//! Pointer queries: from the registry while the interception keeps it true, else from the driver.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::driver::pointer::{self, Location};
use crate::driver::sys::CUDA_ERROR_NOT_PERMITTED;
use crate::error::{Error, Result, invalid};
use crate::intercept::{self, contexts, hooks};
use crate::ipc::exports;
use crate::registry::{self, Entry, Kind, State};
use crate::{frees, startup};

/// CUDA places its own memory on at least this boundary.
const PAGE: usize = 4096;

static DRIVER_QUERIES: AtomicU64 = AtomicU64::new(0);

pub fn driver_queries() -> u64 {
    DRIVER_QUERIES.load(Relaxed)
}

/// The answer that takes no lock, writes nothing and cannot panic, if there is one.
#[inline(always)]
pub fn peek(address: usize) -> Option<Entry> {
    if !intercept::looks_intact() {
        return None;
    }
    registry::peek(address).filter(|entry| entry.state == State::Live)
}

pub fn locate(address: usize) -> Result<Location> {
    if address < PAGE || !has_gpu()? {
        return Ok(Location::UNREGISTERED);
    }
    let located = if intercept::looks_intact() {
        look_up(address).map(|entry| entry.map_or(Location::UNREGISTERED, |entry| entry.location))
    } else {
        intercept::verify();
        DRIVER_QUERIES.fetch_add(1, Relaxed);
        pointer::locate(address)
    };
    // The driver answers nothing inside a stream's host function, where MPICH sends and receives.
    located.or_else(|error| match error.driver_code() {
        Some(CUDA_ERROR_NOT_PERMITTED) if is_readable(address) => Ok(Location::UNREGISTERED),
        _ => Err(error),
    })
}

fn has_gpu() -> Result<bool> {
    match startup::start() {
        Err(Error::NoDevice(_)) => Ok(false),
        started => started.map(|()| true),
    }
}

/// The buffer that holds `address`. Without the interception, this is where a missed free of an
/// exported buffer is noticed.
#[inline]
pub fn buffer(address: usize) -> Result<Option<Entry>> {
    if address < PAGE || !has_gpu()? {
        return Ok(None);
    }
    // A sender decides by this answer whether its handle still holds, so check every entry point.
    if (intercept::looks_intact() && !exports::any()) || intercept::verify() {
        return look_up(address);
    }
    exports::note_unwatched();
    if let Some(entry) = registry::find(address).filter(|entry| entry.kind == Kind::Arena) {
        return Ok(Some(entry).filter(|entry| entry.state != State::Parked));
    }
    DRIVER_QUERIES.fetch_add(1, Relaxed);
    let entry = registry::describe(address)?.map(|described| described.buffer.entry);
    let range = entry
        .as_ref()
        .map_or(address..address.saturating_add(1), |entry| {
            entry.range.clone()
        });
    frees::notice_missed(&range)?;
    Ok(entry)
}

#[inline]
pub fn required_buffer(address: usize) -> Result<Entry> {
    buffer(address)?.ok_or_else(|| invalid!("{address:#x} is not in any live CUDA allocation"))
}

#[inline]
pub fn bounds(address: usize) -> Result<Range<usize>> {
    match hooks::announced(address) {
        Some(range) => Ok(range),
        None => required_buffer(address).map(|entry| entry.range),
    }
}

#[inline]
fn look_up(address: usize) -> Result<Option<Entry>> {
    let asked = registry::moment();
    match registry::find(address) {
        Some(entry) if entry.kind == Kind::Pageable || entry.state == State::Parked => Ok(None),
        Some(entry) if entry.state == State::Live => Ok(Some(entry)),
        Some(_) => ask_driver(address, None),
        None => ask_driver(address, Some(asked)),
    }
}

#[cold]
fn ask_driver(address: usize, learn_as_of: Option<registry::Moment>) -> Result<Option<Entry>> {
    DRIVER_QUERIES.fetch_add(1, Relaxed);
    let described = registry::describe(address)?;
    match (&described, learn_as_of) {
        (Some(described), Some(asked)) if described.can_be_recorded => {
            registry::learn(&described.buffer, asked)
        }
        // Device memory can appear unannounced only in the driver's own, unreadable, address ranges.
        (None, Some(asked)) if is_readable(address) => {
            // A registration may cover part of a page, so only if we saw them all is its page known.
            let around = match contexts::started_late() {
                true => address..address + 1,
                false => address & !(PAGE - 1)..(address | (PAGE - 1)) + 1,
            };
            registry::learn_pageable(address, around, asked);
        }
        _ => {}
    }
    Ok(described.map(|described| described.buffer.entry))
}

fn is_readable(address: usize) -> bool {
    // Moving no waiters only compares the word, and the kernel answers EFAULT where we would crash.
    let (word, operation) = (
        address & !3,
        libc::FUTEX_CMP_REQUEUE | libc::FUTEX_PRIVATE_FLAG,
    );
    // SAFETY: the call writes nothing and wakes nobody, whatever the address.
    let failed = unsafe { libc::syscall(libc::SYS_futex, word, operation, 0, 0usize, word, 0) } < 0;
    !failed || std::io::Error::last_os_error().raw_os_error() == Some(libc::EAGAIN)
}

#[cfg(test)]
mod tests {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};

    use super::*;

    #[test]
    fn reserved_addresses_are_not_readable() {
        // SAFETY: a new mapping at an address of the kernel's choice.
        let reserved = unsafe {
            mmap_anonymous(
                std::ptr::null_mut(),
                PAGE,
                ProtFlags::empty(),
                MapFlags::PRIVATE,
            )
        };
        assert!(!is_readable(reserved.unwrap() as usize));
        assert!(!is_readable(usize::MAX));
        for value in [0u32, 7] {
            assert!(is_readable(&raw const value as usize + 1));
        }
    }
}
