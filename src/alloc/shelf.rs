//! The policy that the caches share: exact keys, newest first, a cap, and release when idle.
//!
//! A freed item *waits* for the GPU work before its free, may be *checked out* to be zeroed, and
//! is then *clean*. The shelf only keeps the books: its owner releases what it hands back.

use std::collections::VecDeque;
use std::hash::Hash;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use crate::chore::Next;
use crate::config::settings;
use crate::intercept::fence::Stamp;
use crate::sync::{Map, address_of};

const DEFAULT_CAP: usize = 4 << 30;

/// The most bytes that a cache keeps on a device with this much memory.
pub fn cap_for(total_memory: usize) -> usize {
    settings()
        .cache_max
        .unwrap_or(DEFAULT_CAP.min(total_memory / 4))
}

pub trait Item {
    type Key: Copy + Eq + Hash;
    fn key(&self) -> Self::Key;
    fn size(&self) -> usize;
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Totals {
    pub items: usize,
    pub bytes: usize,
    /// Waiting or checked out.
    pub pending_bytes: usize,
}

pub struct Shelf<T: Item> {
    cap: usize,
    /// Each with the time it was put there, oldest first.
    clean: Map<T::Key, VecDeque<(T, Duration)>>,
    waiting: VecDeque<(T, Stamp)>,
    /// No clean item is older.
    oldest: Option<Duration>,
    pub totals: Totals,
}

/// A few milliseconds coarse, and several times cheaper than `Instant`.
#[inline]
fn clock() -> Duration {
    clock_gettime(ClockId::MonotonicCoarse)
        .try_into()
        .unwrap_or_default()
}

impl<T: Item> Shelf<T> {
    pub fn new(cap: usize) -> Self {
        Shelf {
            cap,
            clean: Map::default(),
            waiting: VecDeque::new(),
            oldest: None,
            totals: Totals::default(),
        }
    }

    #[inline]
    pub fn take(&mut self, key: T::Key) -> Option<T> {
        let (item, _) = self.clean.get_mut(&key)?.pop_back()?;
        self.totals.items -= 1;
        self.totals.bytes -= item.size();
        Some(item)
    }

    /// The addresses outside the shelf that [`Self::take`] would read.
    #[inline]
    pub fn trail(&self, key: T::Key) -> [usize; 2] {
        let bin = self.clean.get(&key);
        let newest = bin.and_then(VecDeque::back);
        [bin.map_or(0, address_of), newest.map_or(0, address_of)]
    }

    /// Whether `size` more bytes fit once clean items have given way.
    #[inline]
    pub fn can_hold(&self, size: usize) -> bool {
        self.totals.pending_bytes.saturating_add(size) <= self.cap
    }

    pub fn has_room_for(&self, size: usize) -> bool {
        self.totals.bytes.saturating_add(size) <= self.cap
    }

    /// Adds an item for which [`Self::can_hold`] is true, and gives the oldest that it displaces.
    /// With a stamp it waits for the work before that; without, it is clean.
    #[inline]
    #[must_use]
    pub fn put(&mut self, item: T, stamp: Option<Stamp>) -> Vec<T> {
        let mut displaced = Vec::new();
        while !self.has_room_for(item.size())
            && let Some(oldest) = self.take_oldest()
        {
            displaced.push(oldest);
        }
        self.totals.items += 1;
        self.totals.bytes += item.size();
        self.totals.pending_bytes += item.size();
        match stamp {
            Some(stamp) => {
                // Threads come here out of order, and the last stamp must cover those before it.
                let stamp = self.newest_stamp().map_or(stamp, |last| last.max(stamp));
                self.waiting.push_back((item, stamp));
            }
            None => self.check_in(item),
        }
        displaced
    }

    fn take_oldest(&mut self) -> Option<T> {
        let bins = self.clean.values_mut().filter(|bin| !bin.is_empty());
        let (item, _) = bins.min_by_key(|bin| bin[0].1)?.pop_front()?;
        self.totals.items -= 1;
        self.totals.bytes -= item.size();
        Some(item)
    }

    /// The stamp that the fence must pass to end all waiting.
    #[inline]
    pub fn newest_stamp(&self) -> Option<Stamp> {
        self.waiting.back().map(|&(_, stamp)| stamp)
    }

    pub fn waiting_with(&self, key: T::Key, at_most: usize) -> usize {
        let newest = self.waiting.iter().rev().take(64);
        newest
            .filter(|(item, _)| item.key() == key)
            .take(at_most)
            .count()
    }

    /// The next item whose earlier work ended before `passed`; with `None`, the next at all.
    /// It still counts, until [`Self::check_in`] or [`Self::write_off`].
    #[inline]
    pub fn check_out(&mut self, passed: Option<Stamp>) -> Option<T> {
        let &(_, stamp) = self.waiting.front()?;
        let is_ready = passed.is_none_or(|passed| stamp < passed);
        is_ready
            .then(|| self.waiting.pop_front())?
            .map(|(item, _)| item)
    }

    #[inline]
    pub fn check_in(&mut self, item: T) {
        let now = clock();
        self.oldest.get_or_insert(now);
        self.totals.pending_bytes -= item.size();
        self.clean
            .entry(item.key())
            .or_default()
            .push_back((item, now));
    }

    pub fn write_off(&mut self, item: &T) {
        self.totals.items -= 1;
        self.totals.bytes -= item.size();
        self.totals.pending_bytes -= item.size();
    }

    /// Takes the waiting items for which `doomed` holds.
    pub fn take_waiting(&mut self, doomed: impl Fn(&T, Stamp) -> bool) -> Vec<T> {
        let all = std::mem::take(&mut self.waiting).into_iter();
        let (taken, kept): (VecDeque<_>, _) = all.partition(|(item, stamp)| doomed(item, *stamp));
        self.waiting = kept;
        taken
            .into_iter()
            .map(|(item, _)| item)
            .inspect(|item| self.write_off(item))
            .collect()
    }

    /// Takes from the front of each bin while `doomed` holds of the item and its age.
    pub fn take_clean(&mut self, doomed: impl Fn(&T, Duration) -> bool) -> Vec<T> {
        let (now, mut taken) = (clock(), Vec::new());
        for bin in self.clean.values_mut() {
            let count = bin
                .iter()
                .take_while(|(item, since)| doomed(item, now.saturating_sub(*since)))
                .count();
            taken.extend(bin.drain(..count).map(|(item, _)| item));
        }
        self.clean.retain(|_, bin| !bin.is_empty());
        self.oldest = self.clean.values().map(|bin| bin[0].1).min();
        self.totals.items -= taken.len();
        self.totals.bytes -= taken.iter().map(T::size).sum::<usize>();
        taken
    }

    /// Takes the items that have been clean for `idle`.
    pub fn take_idle(&mut self, idle: Duration) -> Vec<T> {
        match self.next_round(idle) {
            Next::Now => self.take_clean(|_, age| age >= idle),
            _ => Vec::new(),
        }
    }

    /// `Now` if an item may have been clean for `idle`.
    pub fn next_round(&self, idle: Duration) -> Next {
        let time_left = self
            .oldest
            .map(|oldest| oldest.saturating_add(idle).saturating_sub(clock()));
        match time_left {
            Some(Duration::ZERO) => Next::Now,
            _ if self.totals.pending_bytes > 0 => Next::Poll,
            _ => time_left
                .and_then(|left| Instant::now().checked_add(left))
                .map_or(Next::WhenRequested, Next::At),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::intercept::fence;

    /// A size and a name.
    impl Item for (usize, char) {
        type Key = usize;

        fn key(&self) -> usize {
            self.0
        }

        fn size(&self) -> usize {
            self.0
        }
    }

    #[test]
    fn only_the_exact_size_is_reused_newest_first() {
        let mut shelf = Shelf::new(100);
        for item in [(4, 'a'), (4, 'b'), (6, 'c')] {
            assert_eq!(shelf.put(item, None), []);
        }
        assert_eq!(shelf.take(5), None);
        assert_eq!(shelf.take(4), Some((4, 'b')));
        assert_eq!(
            shelf.totals,
            Totals {
                items: 2,
                bytes: 10,
                pending_bytes: 0
            }
        );
    }

    #[test]
    fn clean_items_give_way_to_the_cap_and_waiting_ones_do_not() {
        let mut shelf = Shelf::new(10);
        assert_eq!(shelf.put((4, 'a'), None), []);
        assert_eq!(shelf.put((4, 'b'), None), []);
        assert_eq!(shelf.put((6, 'c'), Some(fence::now())), [(4, 'a')]);
        assert!(shelf.can_hold(4) && !shelf.can_hold(5));
    }

    #[test]
    fn an_item_waits_until_the_fence_is_past_its_own_stamp() {
        let (mut shelf, stamp) = (Shelf::new(10), fence::now());
        assert_eq!(shelf.put((4, 'a'), Some(stamp)), []);
        assert_eq!(shelf.check_out(Some(stamp)), None);
        assert_eq!(shelf.take(4), None);
        assert_eq!(shelf.next_round(Duration::ZERO), Next::Poll);
    }

    #[test]
    fn the_newest_stamp_covers_an_item_that_overtook_another() {
        let (mut shelf, earlier, later) = (Shelf::new(10), fence::now(), fence::tick());
        assert_eq!(shelf.put((4, 'a'), Some(later)), []);
        assert_eq!(shelf.put((4, 'b'), Some(earlier)), []);
        assert_eq!(shelf.newest_stamp(), Some(later));
    }

    #[test]
    fn an_emptied_shelf_asks_for_no_more_rounds() {
        let mut shelf = Shelf::new(10);
        assert_eq!(shelf.put((4, 'a'), None), []);
        assert!(matches!(
            shelf.next_round(Duration::from_secs(60)),
            Next::At(_)
        ));
        assert_eq!(shelf.take_idle(Duration::ZERO), [(4, 'a')]);
        assert_eq!(shelf.next_round(Duration::ZERO), Next::WhenRequested);
        assert_eq!(shelf.totals, Totals::default());
    }
}
