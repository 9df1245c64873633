//! The pending blocks of each stream, and which streams already wait for which frees.
//!
//! The program's events show who waits for what. That knowledge only chooses a block: the stream that takes
//! one is made to wait for its event in any case. So an error here could delay a stream, and could not let it
//! overwrite another's data. This file makes no driver call.

use std::collections::{BTreeMap, BTreeSet};

use smallvec::SmallVec;

use crate::base::sync::{Map, new_map};

/// The driver's id of a stream. Unlike a handle it is never reused, and it tells threads' streams apart.
pub type StreamId = u64;
/// The queue of the blocks that wait for the fence. Those that wait for nothing are in [`READY`].
pub const FENCED: StreamId = u64::MAX - 1;
pub const READY: StreamId = u64::MAX;
/// A thread's stream ends with no call, so all clocks are dropped once there are this many.
const MAX_CLOCKS: usize = 4096;

/// One pending block. Frees are numbered in the order in which they were made.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Free {
    pub size: usize,
    pub number: u64,
    /// The stream that has the block's event, or `FENCED` or `READY`. A queue's frees end in their order.
    pub queue: StreamId,
    /// The stream that may reuse the block at once.
    reuser: Option<StreamId>,
    /// The block's key in the pool's state.
    pub key: usize,
}

/// For each other stream, the number of its last free that a stream or an event is known to follow.
type Clock = SmallVec<[(StreamId, u64); 2]>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Point {
    Stream(StreamId),
    Event(usize),
}

pub struct Order {
    /// Each queue's frees, oldest first.
    by_age: BTreeMap<(StreamId, u64), Free>,
    /// The frees whose blocks may be reused, smallest first.
    by_size: BTreeSet<(StreamId, Free)>,
    clocks: Map<Point, Clock>,
    last_number: u64,
}

impl Order {
    pub const fn new() -> Order {
        Order {
            by_age: BTreeMap::new(),
            by_size: BTreeSet::new(),
            clocks: new_map(),
            last_number: 0,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.by_age.is_empty()
    }

    pub fn add(
        &mut self,
        queue: StreamId,
        reuser: Option<StreamId>,
        key: usize,
        size: usize,
    ) -> Free {
        self.last_number += 1;
        let number = self.last_number;
        let free = Free {
            size,
            number,
            queue,
            reuser,
            key,
        };
        self.by_age.insert((queue, number), free);
        self.by_size.extend(reuser.map(|stream| (stream, free)));
        free
    }

    pub fn remove(&mut self, free: Free) {
        self.by_age.remove(&(free.queue, free.number));
        if let Some(stream) = free.reuser {
            self.by_size.remove(&(stream, free));
        }
    }

    /// Gives the oldest free of the first queue from `queue` on that has any.
    pub fn oldest_from(&self, queue: StreamId) -> Option<Free> {
        self.by_age.range((queue, 0)..).next().map(|it| *it.1)
    }

    /// Gives the oldest free of each queue.
    pub fn oldest(&self) -> impl Iterator<Item = Free> {
        let next = |last: &Free| self.oldest_from(last.queue.checked_add(1)?);
        std::iter::successors(self.oldest_from(0), next)
    }

    /// Gives the stream's reusable blocks of at least `size` bytes, smallest first.
    pub fn fitting(&self, stream: StreamId, size: usize) -> impl Iterator<Item = Free> {
        let least = Free {
            size,
            ..Free::default()
        };
        let larger = self.by_size.range((stream, least)..);
        larger.map_while(move |&(reuser, free)| (reuser == stream).then_some(free))
    }

    /// Gives each stream whose frees `stream` is known to wait for, and the number of the last of them.
    pub fn awaited_by(&self, stream: StreamId) -> &[(StreamId, u64)] {
        self.clocks.get(&Point::Stream(stream)).map_or(&[], |it| it)
    }

    /// Notes that the program has recorded `event` on `stream`, which is `None` if it is unknown.
    pub fn note_record(&mut self, event: usize, stream: Option<StreamId>) {
        let mut clock = Clock::new();
        if let Some(stream) = stream {
            clock.extend_from_slice(self.awaited_by(stream));
            clock.retain(|(other, _)| *other != stream);
            clock.push((stream, self.last_number));
        }
        self.set_clock(Point::Event(event), clock);
    }

    /// Forgets what every event follows, since a graph may have recorded any of them anew.
    pub fn forget_events(&mut self) {
        self.clocks
            .retain(|point, _| matches!(point, Point::Stream(_)));
    }

    /// Notes that the program has made `stream` wait for `event`.
    pub fn note_wait(&mut self, stream: StreamId, event: usize) {
        let Some(mut clock) = self.clocks.get(&Point::Event(event)).cloned() else {
            return;
        };
        clock.extend_from_slice(self.awaited_by(stream));
        clock.sort_unstable_by(|a, b| b.cmp(a));
        clock.dedup_by_key(|(stream, _)| *stream);
        self.set_clock(Point::Stream(stream), clock);
    }

    fn set_clock(&mut self, point: Point, mut clock: Clock) {
        clock.retain(|&mut (stream, last)| {
            self.by_age
                .range((stream, 0)..=(stream, last))
                .next()
                .is_some()
        });
        if self.clocks.len() >= MAX_CLOCKS {
            self.clocks.clear();
        }
        match clock.is_empty() {
            true => self.clocks.remove(&point),
            false => self.clocks.insert(point, clock),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_pass_on_the_frees_before_their_record_and_no_later_one() {
        let mut order = Order::new();
        let early = order.add(1, Some(1), 0, 512);
        order.note_record(10, Some(1));
        order.add(1, Some(1), 1, 512);
        order.note_wait(2, 10);
        order.note_record(11, Some(2));
        order.note_wait(3, 11);
        assert_eq!(order.awaited_by(3), [(1, early.number)]);
        order.note_record(11, None);
        order.note_wait(4, 11);
        assert_eq!(order.awaited_by(4), []);
    }
}
