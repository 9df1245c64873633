//! Zeroes freed blocks on a stream of gpumem's. Only blocks whose earlier work has ended come here, so the
//! stream never waits for the program's work, and cannot hold up a hardware queue that the two share.

use std::collections::VecDeque;

use crate::alloc::cache::Block;
use crate::base::error::Result;
use crate::driver::Context;
use crate::driver::stream::{Event, Stream};

pub struct Zeroer {
    pub context: Context,
    pub stream: Stream,
    /// For each batch, oldest first: the event that follows its zeroing, and its blocks' slots.
    in_flight: VecDeque<(Event, Vec<usize>)>,
    spare_events: Vec<Event>,
}

impl Zeroer {
    pub fn new(context: Context) -> Result<Zeroer> {
        let _entered = context.enter()?;
        Ok(Zeroer {
            context,
            stream: Stream::new()?,
            in_flight: VecDeque::new(),
            spare_events: Vec::new(),
        })
    }

    pub fn is_busy(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Queues the zeroing of `batch`. After a failure, no work on those blocks is still running.
    pub fn submit(&mut self, batch: &[(usize, Block)]) -> Result<()> {
        let _entered = self.context.enter()?;
        let event = self.spare_events.pop().map_or_else(Event::new, Ok)?;
        let zero = |(_, block): &(usize, Block)| self.stream.zero(block.base, block.size);
        let submitted = batch
            .iter()
            .try_for_each(zero)
            .and_then(|()| event.record(*self.stream));
        submitted.inspect_err(|_| _ = self.stream.synchronize())?;
        self.in_flight
            .push_back((event, batch.iter().map(|&(slot, _)| slot).collect()));
        Ok(())
    }

    /// Takes the oldest batch if its zeroing has ended or failed, and gives its slots and that outcome.
    pub fn next_finished(&mut self) -> Option<(Vec<usize>, Result<()>)> {
        let outcome = match self.in_flight.front()?.0.is_complete() {
            Ok(false) => return None,
            Ok(true) => Ok(()),
            Err(error) => {
                let _ = self.stream.synchronize();
                Err(error)
            }
        };
        let (event, slots) = self.in_flight.pop_front()?;
        self.spare_events.push(event);
        Some((slots, outcome))
    }

    /// Drops a zeroer whose context has ended, with no driver call, and gives the slots that were in flight.
    pub fn forget(self) -> Vec<usize> {
        let (events, batches): (Vec<_>, Vec<_>) = self.in_flight.into_iter().unzip();
        std::mem::forget(self.stream);
        events
            .into_iter()
            .chain(self.spare_events)
            .for_each(std::mem::forget);
        batches.concat()
    }
}
