//! Queued work. A task runs as soon as those before it have ended: on the thread that made it
//! ready if it takes no time, and otherwise on a thread of its own.

use super::memory::{Kind, Region};
use super::{Gpu, Handle};
use gpumem_sim_common::status::*;
use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

/// Names a task. Task 0 counts as done from the start.
pub type TaskId = u64;

const POLL: Duration = Duration::from_micros(200);

thread_local! {
    pub static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

fn run_host(function: &dyn Fn()) {
    IN_HOST_FUNCTION.set(true);
    function();
    IN_HOST_FUNCTION.set(false);
}

#[derive(Clone)]
pub enum Op {
    Nothing,
    Sleep(Duration),
    /// The task lasts until [`Gpu::release`].
    Hold,
    Host(Arc<dyn Fn() + Send + Sync>),
    WaitValue {
        address: usize,
        value: u32,
        comparison: u32,
    },
    Fill {
        start: usize,
        size: usize,
        pattern: Vec<u8>,
    },
    Copy {
        to: usize,
        from: usize,
        size: usize,
    },
    /// A copy from pageable memory, which was read at the call.
    Write {
        to: usize,
        bytes: Vec<u8>,
    },
    GraphAllocate {
        address: usize,
        size: usize,
        device: usize,
    },
    Free(usize),
}

struct Task {
    context: Handle,
    op: Op,
    blockers: usize,
    dependents: Vec<TaskId>,
}

/// The tasks that have not ended.
#[derive(Default)]
pub struct Work {
    tasks: HashMap<TaskId, Task>,
    last: TaskId,
}

impl Work {
    pub fn all_done(&self, tasks: &[TaskId]) -> bool {
        tasks.iter().all(|task| !self.tasks.contains_key(task))
    }

    /// Whether one of `later` is `task` or waits for it, directly or not.
    pub fn comes_before(&self, task: TaskId, later: &[TaskId]) -> bool {
        let (mut open, mut seen) = (vec![task], HashSet::new());
        while let Some(id) = open.pop() {
            if later.contains(&id) {
                return true;
            }
            let dependents = self
                .tasks
                .get(&id)
                .into_iter()
                .flat_map(|it| &it.dependents);
            open.extend(dependents.filter(|&&next| seen.insert(next)));
        }
        false
    }

    pub fn in_contexts(&self, is_chosen: impl Fn(Handle) -> bool) -> Vec<TaskId> {
        self.tasks
            .iter()
            .filter(|(_, task)| is_chosen(task.context))
            .map(|(&id, _)| id)
            .collect()
    }
}

impl Gpu {
    pub fn schedule(&mut self, context: Handle, after: &[TaskId], op: Op) -> TaskId {
        self.work.last += 1;
        let (id, mut blockers) = (self.work.last, 0);
        for earlier in after {
            if let Some(earlier) = self.work.tasks.get_mut(earlier) {
                earlier.dependents.push(id);
                blockers += 1;
            }
        }
        self.work.tasks.insert(
            id,
            Task {
                context,
                op,
                blockers,
                dependents: Vec::new(),
            },
        );
        if blockers == 0 && self.start(id) {
            self.finish(id);
        }
        id
    }

    pub fn wait_for(&mut self, tasks: &[TaskId]) {
        self.wait_until(|state| state.work.all_done(tasks));
    }

    /// Lets an [`Op::Hold`] end, whether or not it has begun.
    pub fn release(&mut self, id: TaskId) -> Status {
        let task = self
            .work
            .tasks
            .get_mut(&id)
            .filter(|task| matches!(task.op, Op::Hold));
        let task = task.ok_or(INVALID_VALUE)?;
        task.op = Op::Nothing;
        if task.blockers == 0 {
            self.finish(id);
        }
        Ok(())
    }

    fn finish(&mut self, id: TaskId) {
        let mut ended = vec![id];
        while let Some(task) = ended.pop().and_then(|id| self.work.tasks.remove(&id)) {
            for id in task.dependents {
                let dependent = self.work.tasks.get_mut(&id).expect("blocked tasks stay");
                dependent.blockers -= 1;
                if dependent.blockers == 0 && self.start(id) {
                    ended.push(id);
                }
            }
        }
        self.driver.progress.notify_all();
    }

    /// Starts a task that nothing blocks, and says whether it is over already.
    fn start(&mut self, id: TaskId) -> bool {
        let Task {
            context, ref op, ..
        } = self.work.tasks[&id];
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
            } => {
                self.memory.remove(address);
                self.new_block(device, size).map(|block| {
                    let region = Region::new(Kind::Graph, size, device, 0);
                    self.memory.insert(
                        address,
                        Region {
                            block: Some(block),
                            ..region
                        },
                    );
                })
            }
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
