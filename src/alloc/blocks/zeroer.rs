//! Zeroes freed blocks on a stream of ours. It is given only blocks whose earlier work has ended,
//! so the stream never waits for the program's, and cannot hold up a hardware queue they share.

use std::collections::VecDeque;

use super::block::Block;
use crate::driver::Context;
use crate::driver::stream::{Event, Stream};
use crate::error::Result;

pub struct Zeroer {
    pub context: Context,
    pub stream: Stream,
    in_flight: VecDeque<(Event, Vec<Block>)>,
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

    /// Takes the blocks, unless it fails; then none of its work on them is still running.
    pub fn submit(&mut self, blocks: &mut Vec<Block>) -> Result<()> {
        let _entered = self.context.enter()?;
        let event = self.spare_events.pop().map_or_else(Event::new, Ok)?;
        let zero = |block: &Block| self.stream.zero(block.range().start, block.range().len());
        if let Err(error) = blocks
            .iter()
            .try_for_each(zero)
            .and_then(|()| event.record(*self.stream))
        {
            let _ = self.stream.synchronize();
            return Err(error);
        }
        self.in_flight.push_back((event, std::mem::take(blocks)));
        Ok(())
    }

    /// The next finished batch, and whether it is certainly zero.
    pub fn finished(&mut self) -> Option<(Vec<Block>, bool)> {
        let is_zero = match self.in_flight.front()?.0.is_complete() {
            Ok(false) => return None,
            Ok(true) => true,
            Err(_) => {
                let _ = self.stream.synchronize();
                false
            }
        };
        let (event, blocks) = self.in_flight.pop_front()?;
        self.spare_events.push(event);
        Some((blocks, is_zero))
    }

    /// Its context has ended, with its stream and events. Gives the blocks that it had.
    pub fn abandon(mut self) -> Vec<Block> {
        let blocks = self
            .in_flight
            .iter_mut()
            .flat_map(|(_, blocks)| blocks.drain(..))
            .collect();
        std::mem::forget(self.stream);
        self.in_flight
            .into_iter()
            .for_each(|(event, _)| std::mem::forget(event));
        self.spare_events.into_iter().for_each(std::mem::forget);
        blocks
    }
}
