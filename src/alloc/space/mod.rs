//! The range allocator: aligned first fit below a limit, with partial frees.
//!
//! A space stores only its holes (`holes.rs`), so the same calls always give the same offsets. It does only
//! arithmetic, and touches no memory. It does not remember which call took a range, and has no lock.

mod holes;
#[cfg(test)]
mod tests;

use crate::base::error::{Error, Result, invalid};
use holes::{Hole, Holes};

#[derive(Debug)]
pub struct Space {
    limit: u64,
    used: u64,
    holes: Holes,
}

impl Space {
    /// This limit keeps every offset, rounded up to any alignment, within 64 bits.
    const MAX_LIMIT: u64 = i64::MAX as u64;

    pub fn new(limit: u64) -> Result<Space> {
        if !(1..=Space::MAX_LIMIT).contains(&limit) {
            return Err(invalid!("the size {limit} is not between 1 and 2^63 - 1"));
        }
        Ok(Space {
            limit,
            used: 0,
            holes: Holes::new(limit),
        })
    }

    pub fn used(&self) -> u64 {
        self.used
    }

    /// Takes `size` bytes at the lowest multiple of `alignment` where they are free, and gives that offset.
    pub fn allocate(&mut self, size: u64, alignment: u64) -> Result<u64> {
        check_size(size)?;
        check_alignment(alignment)?;
        let offset = self.holes.take(size, alignment).ok_or_else(|| {
            let (free, limit) = (self.limit - self.used, self.limit);
            let longest = self.holes.longest(alignment);
            Error::OutOfMemory(format!(
                "no room for {size} bytes aligned to {alignment}: {free} of {limit} are free, \
                 and at most {longest} fit in one piece"
            ))
        })?;
        self.used += size;
        Ok(offset)
    }

    /// Frees any range that is wholly allocated, whichever calls allocated it.
    pub fn free(&mut self, offset: u64, size: u64) -> Result<()> {
        check_size(size)?;
        let limit = self.limit;
        let end = offset.checked_add(size).filter(|&end| end <= limit);
        let end = end.ok_or_else(|| {
            invalid!("{size} bytes at offset {offset} reach beyond the limit of {limit}")
        })?;
        if !self.holes.add(Hole { start: offset, end }) {
            return Err(invalid!(
                "some of the {size} bytes at offset {offset} are not allocated"
            ));
        }
        self.used -= size;
        Ok(())
    }
}

fn check_size(size: u64) -> Result<()> {
    if size == 0 {
        return Err(invalid!("size is 0"));
    }
    Ok(())
}

pub fn check_alignment(alignment: u64) -> Result<()> {
    if !alignment.is_power_of_two() {
        return Err(invalid!("alignment {alignment} is not a power of two"));
    }
    Ok(())
}
