//! Chunks that no pool reserves any more, and that are kept because they will be asked for again.

use std::ops::{Range, RangeInclusive};

use crate::alloc::cache::Demand;
use crate::base::clock::Time;
use crate::base::sync::{Map, new_map};
use crate::driver::{Context, Device};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Backing {
    /// From `cuMemAlloc`, with the driver's buffer id.
    Plain(Context, u64),
    /// A reset is under way, and its blocks will get other memory at the same addresses.
    Moving(Context, u64),
    /// It has outlived a reset as VMM memory.
    Carried,
}

/// One allocation of the driver's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Memory {
    pub range: Range<usize>,
    pub device: Device,
    pub backing: Backing,
}

pub struct Spares {
    /// Oldest first, each with the time since when it is spare.
    all: Vec<(Memory, Time)>,
    /// The starts of those that must not be reused, because peers have been told to let go.
    spent: Vec<usize>,
    bytes: Map<Device, usize>,
    demand: Map<Device, Demand>,
}

impl Spares {
    pub const fn new() -> Spares {
        Spares {
            all: Vec::new(),
            spent: Vec::new(),
            bytes: new_map(),
            demand: new_map(),
        }
    }

    pub fn bytes(&self, device: Device) -> usize {
        self.bytes.get(&device).copied().unwrap_or(0)
    }

    pub fn total_bytes(&self) -> usize {
        self.bytes.values().sum()
    }

    pub fn demand(&mut self, device: Device) -> &mut Demand {
        self.demand.entry(device).or_default()
    }

    pub fn oldest(&self) -> Option<Time> {
        self.all.first().map(|&(_, since)| since)
    }

    pub fn put(&mut self, memory: Memory, now: Time) {
        *self.bytes.entry(memory.device).or_default() += memory.range.len();
        self.all.push((memory, now));
    }

    pub fn set_spent(&mut self, memory: &Memory, is_spent: bool) {
        self.spent.retain(|&start| start != memory.range.start);
        self.spent.extend(is_spent.then_some(memory.range.start));
    }

    /// Takes the newest of the smallest.
    pub fn take(&mut self, device: Device, sizes: &RangeInclusive<usize>) -> Option<Memory> {
        let fits = |(_, (memory, _)): &(_, &(Memory, _))| {
            let is_plain = matches!(memory.backing, Backing::Plain(..));
            let is_usable = is_plain && !self.spent.contains(&memory.range.start);
            is_usable && memory.device == device && sizes.contains(&memory.range.len())
        };
        let fitting = self.all.iter().enumerate().rev().filter(fits);
        let (at, _) = fitting.min_by_key(|(_, (memory, _))| memory.range.len())?;
        let (memory, _) = self.all.remove(at);
        let size = memory.range.len();
        *self.bytes.entry(device).or_default() -= size;
        self.demand(device).note_hit(size);
        Some(memory)
    }

    /// `is_chosen` is asked oldest first, with the bytes that are still spare on that device.
    pub fn remove(&mut self, is_chosen: impl Fn(&Memory, Time, usize) -> bool) -> Vec<Memory> {
        let chosen = self.all.extract_if(.., |(memory, since)| {
            let bytes = self.bytes.entry(memory.device).or_default();
            let goes = is_chosen(memory, *since, *bytes);
            *bytes -= if goes { memory.range.len() } else { 0 };
            goes
        });
        chosen.map(|(memory, _)| memory).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spent_chunk_is_not_taken_but_can_be_released() {
        let memory = Memory {
            range: 0x1000..0x2000,
            device: Device(0),
            backing: Backing::Plain(Context(1), 1),
        };
        let mut spares = Spares::new();
        spares.put(memory.clone(), Time(1));
        spares.set_spent(&memory, true);
        assert_eq!(spares.take(Device(0), &(0x1000..=0x1000)), None);
        assert_eq!(spares.remove(|_, _, _| true), std::slice::from_ref(&memory));

        spares.set_spent(&memory, false);
        spares.put(memory.clone(), Time(2));
        assert_eq!(spares.take(Device(0), &(0x1000..=0x1000)), Some(memory));
    }
}
