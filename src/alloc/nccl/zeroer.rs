//! Zeroes freed blocks on a stream of ours. It is given only blocks whose earlier work has ended,
//! so the stream never waits for the program's, and cannot hold up a hardware queue they share.

use std::collections::VecDeque;

use crate::alloc::cache::Block;
use crate::base::error::Result;
use crate::driver::Context;
use crate::driver::stream::{Event, Stream};

pub struct Zeroer {
    pub context: Context,
    pub stream: Stream,
    /// Each batch has its blocks' slots.
    in_flight: VecDeque<(Event, Vec<usize>)>,
    spare_events: Vec<Event>,
}

pub enum Finished {
    Zero(Vec<usize>),
    Failed(Vec<usize>),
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

    /// After a failure, none of its work on the blocks is still running.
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

    pub fn next_finished(&mut self) -> Option<Finished> {
        let finished = match self.in_flight.front()?.0.is_complete() {
            Ok(false) => return None,
            Ok(true) => Finished::Zero,
            Err(_) => {
                let _ = self.stream.synchronize();
                Finished::Failed
            }
        };
        let (event, slots) = self.in_flight.pop_front()?;
        self.spare_events.push(event);
        Some(finished(slots))
    }

    /// Its context has ended, with its stream and events. Gives the slots that it had.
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
