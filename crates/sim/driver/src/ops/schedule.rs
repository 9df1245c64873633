//! Runs queued work. A task runs as soon as those before it have ended: on the thread that made it
//! ready if it takes no time, and otherwise on a thread of its own.

use crate::model::region::{Kind, Region};
use crate::model::thread::IN_HOST_FUNCTION;
use crate::model::work::{Op, TaskId};
use crate::model::{Gpu, Handle};
use gpumem_sim_common::status::*;
use std::time::Duration;

const POLL: Duration = Duration::from_micros(200);

fn run_host(function: &dyn Fn()) {
    IN_HOST_FUNCTION.set(true);
    function();
    IN_HOST_FUNCTION.set(false);
}

impl Gpu {
    pub fn schedule(&mut self, context: Handle, after: &[TaskId], op: Op) -> TaskId {
        let id = self.work.add(context, after, op);
        if self.work.is_ready(id) && self.start(id) {
            self.finish(id);
        }
        id
    }

    pub fn wait_for(&mut self, tasks: &[TaskId]) {
        self.wait_until(|state| state.work.all_done(tasks));
    }

    /// Lets an [`Op::Hold`] end, whether or not it has begun.
    pub fn release(&mut self, id: TaskId) -> Status {
        self.work.cancel_hold(id)?;
        if self.work.is_ready(id) {
            self.finish(id);
        }
        Ok(())
    }

    fn finish(&mut self, id: TaskId) {
        let mut ended = vec![id];
        while let Some(dependents) = ended.pop().and_then(|id| self.work.remove(id)) {
            for id in dependents {
                self.work.remove_blocker(id);
                if self.work.is_ready(id) && self.start(id) {
                    ended.push(id);
                }
            }
        }
        self.wake_waiters();
    }

    /// Puts new memory at the address of a graph's allocation, in place of that from its last launch.
    pub fn allocate_for_graph(&mut self, address: usize, size: usize, device: usize) -> Status {
        self.memory.remove(address);
        let region = Region {
            block: Some(self.new_block(device, size)?),
            ..Region::new(Kind::Graph, size, device, 0)
        };
        self.memory.insert(address, region);
        Ok(())
    }

    /// Starts a task that nothing blocks, and says whether it is over already.
    fn start(&mut self, id: TaskId) -> bool {
        let (context, op) = self.work.task(id);
        let outcome = match *op {
            Op::Nothing => Ok(()),
            Op::Hold => return false,
            Op::Sleep(time) => return in_background(id, move || std::thread::sleep(time)),
            Op::Host(ref function) => {
                let function = function.clone();
                return in_background(id, move || run_host(&*function));
            }
            Op::WaitValue {
                address,
                value,
                comparison,
            } => {
                let waits = move |gpu: &Gpu| {
                    gpu.read_word(context, address)
                        .is_ok_and(|word| !compare(word, value, comparison))
                };
                return !waits(self)
                    || in_background(id, move || {
                        while Gpu::lock().is_ok_and(|gpu| waits(&gpu)) {
                            std::thread::sleep(POLL);
                        }
                    });
            }
            Op::Fill {
                start,
                size,
                ref pattern,
            } => self.fill(context, start, size, pattern),
            Op::Copy { to, from, size } => self.copy(context, to, from, size),
            Op::Write { to, ref bytes } => {
                self.copy(context, to, bytes.as_ptr() as usize, bytes.len())
            }
            Op::GraphAllocate {
                address,
                size,
                device,
            } => self.allocate_for_graph(address, size, device),
            Op::Free(address) => {
                // The region's context may have gone meanwhile, and its address to another allocation.
                match self
                    .memory
                    .regions
                    .get(&address)
                    .map(|it| (it.kind, it.freed_on.is_some()))
                {
                    Some((Kind::Plain, true)) => self.memory.spent.push(address),
                    Some((Kind::Graph, _) | (_, true)) => self.memory.remove(address),
                    _ => {}
                }
                Ok(())
            }
        };
        if let (Err(code), Ok(context)) = (outcome, self.contexts.get(context)) {
            context.fault = Err(if code == OUT_OF_MEMORY {
                code
            } else {
                ILLEGAL_ADDRESS
            });
        }
        true
    }
}

/// Runs `body` on a new thread and then finishes the task. Returns false, since the task is not over yet.
fn in_background(id: TaskId, body: impl FnOnce() + Send + 'static) -> bool {
    std::thread::spawn(move || {
        body();
        if let Ok(mut gpu) = Gpu::lock() {
            gpu.finish(id);
        }
    });
    false
}

/// The comparisons of `CUstreamWaitValue_flags`.
fn compare(word: u32, value: u32, comparison: u32) -> bool {
    match comparison {
        0 => word.wrapping_sub(value) as i32 >= 0,
        1 => word == value,
        2 => word & value != 0,
        _ => !(word | value) != 0,
    }
}
