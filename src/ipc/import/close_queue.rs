//! The mappings that have ended and wait to be closed.

use std::time::Instant;

use super::memory::ImportedMemory;

pub struct Ended {
    pub memory: ImportedMemory,
    pub since: Instant,
}

pub struct CloseQueue {
    /// `cudaMalloc` mappings are kept apart, because they may have to wait long. The oldest is first.
    malloc: Vec<Ended>,
    malloc_bytes: usize,
    others: Vec<Ended>,
}

impl CloseQueue {
    pub const fn new() -> CloseQueue {
        CloseQueue {
            malloc: Vec::new(),
            malloc_bytes: 0,
            others: Vec::new(),
        }
    }

    pub fn push(&mut self, memory: ImportedMemory) {
        let list = match memory.is_malloc() {
            true => {
                self.malloc_bytes += memory.range.len();
                &mut self.malloc
            }
            false => &mut self.others,
        };
        list.push(Ended {
            memory,
            since: Instant::now(),
        });
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.malloc.len() + self.others.len()
    }

    pub fn malloc(&self) -> &[Ended] {
        &self.malloc
    }

    #[inline]
    pub fn malloc_bytes(&self) -> usize {
        self.malloc_bytes
    }

    /// Takes out at most `limit` of the chosen `cudaMalloc` mappings.
    pub fn take_malloc(
        &mut self,
        limit: usize,
        chosen: impl Fn(&ImportedMemory) -> bool,
    ) -> Vec<Ended> {
        let taken = self.malloc.extract_if(.., |ended| chosen(&ended.memory));
        let taken: Vec<Ended> = taken.take(limit).collect();
        let sizes = taken.iter().map(|ended| ended.memory.range.len());
        self.malloc_bytes -= sizes.sum::<usize>();
        taken
    }

    pub fn take_others(&mut self, chosen: impl Fn(&ImportedMemory) -> bool) -> Vec<Ended> {
        let taken = self.others.extract_if(.., |ended| chosen(&ended.memory));
        taken.collect()
    }
}
