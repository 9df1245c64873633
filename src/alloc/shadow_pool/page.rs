//! One allocation from the CUDA pool, divided into equal slots.
//!
//! A free slot may still have work pending on the stream that freed it, or that made the page. That
//! stream may take it at once. Others take it only after the work has ended, rather than wait for
//! it: a wait between unrelated streams can deadlock kernels that poll, as NCCL's do.

use crate::base::error::Result;
use crate::driver::StreamRef;
use crate::driver::stream::Event;

const PAGE_SIZE: usize = 64 << 10;
const LARGEST_SHARED: usize = 128 << 10;
/// A page grows to hold this many slots, so that one memset can serve several objects.
const MIN_SLOTS: usize = 4;
const MIN_SLOT: usize = 16;

/// One of the program's streams, with its id.
#[derive(Debug, Clone, Copy)]
pub struct NamedStream {
    pub stream: StreamRef,
    pub id: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    pub slot_size: usize,
    slots: usize,
}

impl Layout {
    /// Gives the page for `size`. A small size is rounded up to four significant bits; a large one is alone.
    pub fn for_object(size: usize) -> Layout {
        if size > LARGEST_SHARED {
            return Layout {
                slot_size: size,
                slots: 1,
            };
        }
        let slot_size = size.next_multiple_of(MIN_SLOT.max((1 << size.ilog2()) / 8));
        let slots = (PAGE_SIZE / slot_size).clamp(MIN_SLOTS, u64::BITS as usize);
        Layout { slot_size, slots }
    }

    pub fn bytes(self) -> usize {
        self.slot_size * self.slots
    }

    fn all_slots(self) -> u64 {
        u64::MAX >> (u64::BITS as usize - self.slots)
    }
}

/// The end of one stream's work on some free slots.
#[derive(Debug)]
struct Fence {
    stream_id: u64,
    event: Event,
    slots: u64,
}

/// A page and its slots. `free`, `dirty` and a fence's `slots` have one bit for each slot.
#[derive(Debug)]
pub struct Page {
    pub base: usize,
    pub layout: Layout,
    /// The number of the last use of the page, which the table sets.
    pub turn: u64,
    free: u64,
    dirty: u64,
    /// Each stream has at most one fence.
    fences: Vec<Fence>,
}

impl Page {
    /// Zeroes the memory at `base`, just allocated on `lane`, and takes its first slot.
    pub fn new(base: usize, layout: Layout, lane: NamedStream) -> Result<Page> {
        lane.stream.zero(base, layout.bytes())?;
        let mut page = Page {
            base,
            layout,
            turn: 0,
            free: 0,
            dirty: 1,
            fences: Vec::new(),
        };
        if layout.slots > 1 {
            page.free_after(layout.all_slots() & !1, lane)?;
        }
        Ok(page)
    }

    pub fn is_full(&self) -> bool {
        self.free == 0
    }

    pub fn has_one_object(&self) -> bool {
        (self.layout.all_slots() & !self.free).is_power_of_two()
    }

    /// Takes a slot whose first `size` bytes are zero for later work on `lane`, if one is ready.
    pub fn take(&mut self, size: usize, lane: NamedStream) -> Result<Option<usize>> {
        if self.ready_for(lane) == 0 {
            self.clear_passed_fences()?;
        }
        let ready = self.ready_for(lane);
        if ready == 0 {
            return Ok(None);
        }
        let choice = match ready & !self.dirty {
            0 => ready,
            clean => clean,
        };
        let index = choice.trailing_zeros() as usize;
        let (slot, address) = (1 << index, self.base + index * self.layout.slot_size);
        if self.dirty & slot != 0 {
            self.zero_from(index, size, lane)?;
        }
        self.dirty |= slot;
        self.free &= !slot;
        self.fences
            .iter_mut()
            .for_each(|fence| fence.slots &= !slot);
        Ok(Some(address))
    }

    /// Zeroes `size` bytes of one slot, and with them the slots after it that `lane` has just freed.
    /// A memset costs the host far more than those bytes cost the GPU.
    fn zero_from(&mut self, index: usize, size: usize, lane: NamedStream) -> Result<()> {
        let (slot_size, own) = (self.layout.slot_size, self.own_fence(lane));
        let freed = own.map_or(0, |own| self.fences[own].slots) & self.dirty;
        let more = (freed >> index >> 1).trailing_ones() as usize;
        let address = self.base + index * slot_size;
        if more == 0 {
            return lane.stream.zero(address, size);
        }
        lane.stream.zero(address, (1 + more) * slot_size)?;
        // Another stream must not take those slots before the memset has run.
        let slots = ((1 << more) - 1) << (index + 1);
        (self.free_after(slots, lane)).or_else(|_| lane.stream.synchronize())?;
        self.dirty &= !slots;
        Ok(())
    }

    fn own_fence(&self, lane: NamedStream) -> Option<usize> {
        self.fences.iter().position(|f| f.stream_id == lane.id)
    }

    /// Frees the slot at `address`. Other streams get it only once the present work on `lane` has ended.
    pub fn give_back(&mut self, address: usize, lane: NamedStream) -> Result<()> {
        self.free_after(1 << ((address - self.base) / self.layout.slot_size), lane)
    }

    /// Frees the memory after the work on `lane` and on every free slot. Where that takes a wait
    /// for other streams, `spare` does the waiting.
    pub fn release(&self, lane: NamedStream, spare: StreamRef) -> Result<()> {
        let mut stream = lane.stream;
        for fence in self.fences_of_others(lane) {
            if !fence.event.is_complete()? {
                spare.wait_for(&fence.event)?;
                stream = spare;
            }
        }
        if stream == spare {
            let last_use = Event::new()?;
            last_use.record(lane.stream)?;
            spare.wait_for(&last_use)?;
        }
        stream.free(self.base)
    }

    /// Drops the fences with no driver call. Call this once the context has ended, and its events with it.
    pub fn forget_fences(&mut self) {
        self.fences.drain(..).for_each(std::mem::forget);
    }

    fn fences_of_others(&self, lane: NamedStream) -> impl Iterator<Item = &Fence> {
        let fences = self.fences.iter();
        fences.filter(move |fence| fence.stream_id != lane.id && fence.slots != 0)
    }

    fn ready_for(&self, lane: NamedStream) -> u64 {
        let others = self.fences_of_others(lane);
        others.fold(self.free, |ready, fence| ready & !fence.slots)
    }

    fn clear_passed_fences(&mut self) -> Result<()> {
        for fence in self.fences.iter_mut().filter(|fence| fence.slots != 0) {
            if fence.event.is_complete()? {
                fence.slots = 0;
            }
        }
        Ok(())
    }

    /// Frees `slots` behind a fence on `lane`. Idle fences are reused, so there is at most one to a slot.
    fn free_after(&mut self, slots: u64, lane: NamedStream) -> Result<()> {
        let own = self.own_fence(lane);
        let index = match own.or_else(|| self.fences.iter().position(|f| f.slots == 0)) {
            Some(index) => index,
            None => {
                self.fences.push(Fence {
                    stream_id: lane.id,
                    event: Event::new()?,
                    slots: 0,
                });
                self.fences.len() - 1
            }
        };
        let fence = &mut self.fences[index];
        fence.event.record(lane.stream)?;
        fence.stream_id = lane.id;
        fence.slots |= slots;
        self.free |= slots;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_small_size_gets_a_close_aligned_slot_in_a_shared_page() {
        for size in 1..=LARGEST_SHARED {
            let layout = Layout::for_object(size);
            let slack = layout.slot_size - size;
            assert!(slack < MIN_SLOT.max(size / 8), "{size}");
            assert!(layout.slot_size.trailing_zeros() >= size.trailing_zeros().max(4));
            assert!(
                layout.slots == MIN_SLOTS || layout.bytes() <= PAGE_SIZE,
                "{size}"
            );
            assert!(layout.slots >= MIN_SLOTS, "{size}");
        }
        assert_eq!(Layout::for_object(usize::MAX).bytes(), usize::MAX);
    }
}
