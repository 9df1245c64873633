//! Device addresses, which are inaccessible host mappings. So they fault on the CPU, and nothing else can
//! land on them.

use super::free_list::FreeList;
use gpumem_sim_common::settings::PAGE;
use gpumem_sim_common::status::*;
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use std::collections::BTreeMap;

/// Addresses come from the system in pieces of at least this size.
const CHUNK: usize = 1 << 30;
/// A larger range has a piece to itself, which goes back to the system with it.
const LARGEST_SHARED: usize = 64 << 30;

/// The entry of a map of `start -> value` whose range holds `address`.
pub fn containing<T>(
    ranges: &BTreeMap<usize, T>,
    address: usize,
    size: impl Fn(&T) -> usize,
) -> Option<(usize, &T)> {
    let (&start, value) = ranges.range(..=address).next_back()?;
    (address - start < size(value)).then_some((start, value))
}

#[derive(Default)]
pub struct Space {
    free: FreeList,
    chunks: BTreeMap<usize, usize>,
}

impl Space {
    /// Takes whole pages, at `hint` if that is free.
    pub fn take(&mut self, size: usize, alignment: usize, hint: usize) -> Status<usize> {
        let size = size.checked_next_multiple_of(PAGE).ok_or(OUT_OF_MEMORY)?;
        let alignment = alignment.max(PAGE);
        if hint != 0 && hint.is_multiple_of(alignment) {
            if self.free.take_at(hint, size) {
                return Ok(hint);
            }
            match map(hint, size, ProtFlags::empty()) {
                Ok(start) if start == hint => {
                    self.chunks.insert(start, size);
                    return Ok(start);
                }
                Ok(elsewhere) => unmap(elsewhere, size),
                Err(_) => {}
            }
        }
        if let Some(start) = self.free.take(size, alignment) {
            return Ok(start);
        }
        let length = size.max(CHUNK);
        let padded = length.checked_add(alignment).ok_or(OUT_OF_MEMORY)?;
        let mapped = map(0, padded, ProtFlags::empty())?;
        let start = mapped.next_multiple_of(alignment);
        unmap(mapped, start - mapped);
        unmap(start + length, mapped + alignment - start);
        self.chunks.insert(start, length);
        self.free.give(start + size, length - size, |_| true);
        Ok(start)
    }

    pub fn give(&mut self, start: usize, size: usize) {
        let size = size.next_multiple_of(PAGE);
        if size > LARGEST_SHARED && self.chunks.get(&start) == Some(&size) {
            self.chunks.remove(&start);
            unmap(start, size);
        } else {
            self.free.give(start, size, |_| true);
        }
    }

    pub fn owns(&self, address: usize) -> bool {
        containing(&self.chunks, address, |&size| size).is_some()
    }

    /// Gives a taken range fresh pages with this protection.
    pub fn remap(&self, start: usize, size: usize, protection: ProtFlags) -> Status {
        assert!(self.owns(start));
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE | MapFlags::FIXED;
        // SAFETY: the range is device address space, which holds no Rust object.
        let mapped = unsafe { mmap_anonymous(start as *mut _, size, protection, flags) };
        mapped.map(drop).map_err(|_| OUT_OF_MEMORY)
    }
}

pub fn map(hint: usize, size: usize, protection: ProtFlags) -> Status<usize> {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: without `FIXED`, no existing mapping is replaced.
    let mapped = unsafe { mmap_anonymous(hint as *mut _, size, protection, flags) };
    mapped
        .map(|start| start as usize)
        .map_err(|_| OUT_OF_MEMORY)
}

/// Unmaps a range, which must have come from [`map`].
pub fn unmap(start: usize, size: usize) {
    // SAFETY: the range came from `map`, and holds no Rust object. Only an empty one fails.
    let _ = unsafe { munmap(start as *mut _, size) };
}
