//! Chooses the cached blocks that are to be cleaned or released. A `pop_` method takes a block off the lists,
//! and its caller must release the block or list it again.

use super::{Bin, Shelf, Table};
use crate::alloc::cache::block::Block;
use crate::base::clock::Time;
use crate::driver::Device;
use crate::order::fence::Epoch;

impl Table {
    fn shelf_mut(&mut self, device: Device) -> Option<&mut Shelf> {
        let index = self.shelf_of(device);
        self.shelves.get_mut(index)
    }

    /// The epoch that the fence must pass before no block on `device` waits for it.
    #[inline]
    pub fn newest_epoch(&self, device: Device) -> Option<Epoch> {
        Some(self.shelf(device)?.waiting.back()?.1)
    }

    /// Takes off the lists the next block whose earlier work ended before `passed`.
    pub fn pop_ready(&mut self, device: Device, passed: Epoch) -> Option<usize> {
        let waiting = &mut self.shelf_mut(device)?.waiting;
        if waiting.front()?.1 >= passed {
            return None;
        }
        Some(waiting.pop_front()?.0)
    }

    /// Gives a block that was freed by `time` and still waits to be replaced, or else for the fence.
    pub fn waiting_since(&self, device: Device, time: Time) -> Option<usize> {
        let shelf = self.shelf(device)?;
        let oldest = [shelf.spent.front(), shelf.waiting.front().map(|it| &it.0)];
        let mut slots = oldest.into_iter().flatten().copied();
        slots.find(|&slot| self.entries[slot].freed_at <= time)
    }

    /// Takes the block of [`Self::waiting_since`] off the lists.
    pub fn pop_waiting_since(&mut self, device: Device, time: Time) -> Option<usize> {
        let slot = self.waiting_since(device, time)?;
        match self.entries[slot].is_spent {
            true => self.pop_spent(device),
            false => Some(self.shelf_mut(device)?.waiting.pop_front()?.0),
        }
    }

    /// Takes the oldest spent block off the lists.
    pub fn pop_spent(&mut self, device: Device) -> Option<usize> {
        self.shelf_mut(device)?.spent.pop_front()
    }

    pub fn has_spent(&self, device: Device) -> bool {
        self.shelf(device).is_some_and(|it| !it.spent.is_empty())
    }

    fn clean_bins(&self, device: Device) -> impl Iterator<Item = (usize, &Bin)> {
        let shelf = self.shelf_of(device);
        let is_chosen =
            move |bin: &Bin| !bin.clean.is_empty() && self.shelf_of(bin.key.device) == shelf;
        self.bins.iter().filter(move |(_, bin)| is_chosen(bin))
    }

    /// The time of the free, and the bin, of the oldest clean block.
    pub fn oldest_clean(&self, device: Device) -> Option<(Time, usize)> {
        let oldest = |(index, bin): (usize, &Bin)| (self.entries[bin.clean[0]].freed_at, index);
        self.clean_bins(device).map(oldest).min()
    }

    /// Takes off the lists the oldest clean block, if it was freed by `time`.
    pub fn pop_clean_since(&mut self, device: Device, time: Time) -> Option<usize> {
        let (_, bin) = self
            .oldest_clean(device)
            .filter(|&(freed_at, _)| freed_at <= time)?;
        self.bins[bin].clean.pop_front()
    }

    /// Takes the oldest of the largest clean blocks off the lists.
    pub fn pop_largest_clean(&mut self, device: Device) -> Option<usize> {
        let (bin, _) = self
            .clean_bins(device)
            .max_by_key(|(_, bin)| bin.key.size_class)?;
        self.bins[bin].clean.pop_front()
    }

    /// Takes any clean block that `is_chosen` off the lists.
    pub fn pop_clean_where(
        &mut self,
        device: Device,
        is_chosen: impl Fn(&Block) -> bool,
    ) -> Option<usize> {
        let is_chosen = |&slot: &usize| is_chosen(&self.entries[slot].block);
        let find =
            |(index, bin): (usize, &Bin)| Some((index, bin.clean.iter().position(is_chosen)?));
        let (bin, position) = self.clean_bins(device).find_map(find)?;
        self.bins[bin].clean.remove(position)
    }
}
