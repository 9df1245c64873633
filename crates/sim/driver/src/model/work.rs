//! Queued work: one graph of tasks, in which each task waits for those that must end before it.

use super::handle::Handle;
use gpumem_sim_common::status::*;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

/// Names a task. Task 0 counts as done from the start.
pub type TaskId = u64;

#[derive(Clone)]
pub enum Op {
    Nothing,
    Sleep(Duration),
    /// The task lasts until `Gpu::release`.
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
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Adds a task, which is blocked by each task of `after` that has not ended.
    pub fn add(&mut self, context: Handle, after: &[TaskId], op: Op) -> TaskId {
        self.last += 1;
        let (id, mut blockers) = (self.last, 0);
        for earlier in after {
            if let Some(earlier) = self.tasks.get_mut(earlier) {
                earlier.dependents.push(id);
                blockers += 1;
            }
        }
        let task = Task {
            context,
            op,
            blockers,
            dependents: Vec::new(),
        };
        self.tasks.insert(id, task);
        id
    }

    /// Gives the context and the operation of a task, which must not have ended.
    pub fn task(&self, id: TaskId) -> (Handle, &Op) {
        let task = &self.tasks[&id];
        (task.context, &task.op)
    }

    /// Says whether nothing blocks a task, which must not have ended.
    pub fn is_ready(&self, id: TaskId) -> bool {
        self.tasks[&id].blockers == 0
    }

    /// Turns an [`Op::Hold`] into [`Op::Nothing`], and fails for any other task.
    pub fn cancel_hold(&mut self, id: TaskId) -> Status {
        let task = self.tasks.get_mut(&id);
        let task = task.filter(|task| matches!(task.op, Op::Hold));
        task.ok_or(INVALID_VALUE)?.op = Op::Nothing;
        Ok(())
    }

    /// Ends a task, and gives those that it blocked. The caller passes each to [`Self::remove_blocker`].
    pub fn remove(&mut self, id: TaskId) -> Option<Vec<TaskId>> {
        self.tasks.remove(&id).map(|task| task.dependents)
    }

    pub fn remove_blocker(&mut self, id: TaskId) {
        let task = self.tasks.get_mut(&id).expect("blocked tasks stay");
        task.blockers -= 1;
    }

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
