//! Finds and makes streams, and puts the work that is queued on them in order.

use crate::model::state::State;
use crate::model::stream::{NON_BLOCKING, Role, Stream};
use crate::model::thread::thread_id;
use crate::model::work::{Op, TaskId};
use crate::model::{Gpu, Handle};
use gpumem_sim_common::status::*;

const LEGACY_HANDLE: Handle = 1;
const PER_THREAD_HANDLE: Handle = 2;

impl Gpu {
    pub fn create_stream(&mut self, role: Role, flags: u32) -> Status<Handle> {
        let (context, _) = self.current()?;
        let handle = self.streams.add(Stream {
            context,
            role,
            flags,
            tail: 0,
            capture: 0,
        });
        if flags & NON_BLOCKING == 0 {
            self.context(context)?.1.blocking_streams.push(handle);
        }
        Ok(handle)
    }

    /// Destroys a stream. Its work goes on, and the legacy stream still waits for a blocking one's.
    pub fn destroy_stream(&mut self, handle: Handle) -> Status {
        let State {
            streams,
            captures,
            contexts,
            work,
            ..
        } = &mut **self;
        let stream = streams.remove(handle)?;
        captures.open.retain(|_, capture| capture.origin != handle);
        if stream.flags & NON_BLOCKING == 0 {
            let context = contexts.get(stream.context)?;
            context.blocking_streams.retain(|&other| other != handle);
            context.orphans.push(stream.tail);
            context.orphans.retain(|&task| !work.all_done(&[task]));
        }
        Ok(())
    }

    /// The stream that a caller's handle means, under a handle that is its alone.
    pub fn stream(&mut self, handle: Handle) -> Status<(Handle, Stream)> {
        let (role, key) = match handle {
            0 if self.per_thread_stream => (Role::PerThread, thread_id()),
            PER_THREAD_HANDLE => (Role::PerThread, thread_id()),
            0 | LEGACY_HANDLE => (Role::Legacy, 0),
            _ => return Ok((handle, *self.streams.get(handle)?)),
        };
        let handle = match self.context(0)?.1.default_streams.get(&key) {
            Some(&handle) => handle,
            None => self.create_stream(role, 0)?,
        };
        self.context(0)?.1.default_streams.insert(key, handle);
        self.stream(handle)
    }

    /// What new work on the stream comes after. Blocking streams and the legacy one take turns.
    pub fn predecessors(&mut self, stream: Stream) -> Status<Vec<TaskId>> {
        let context = self.context(stream.context)?.1;
        let others = match stream.role {
            Role::Legacy => context.blocking_streams.clone(),
            _ if stream.flags & NON_BLOCKING != 0 => Vec::new(),
            _ => context
                .default_streams
                .get(&0)
                .into_iter()
                .copied()
                .collect(),
        };
        let mut tasks = vec![stream.tail];
        if stream.role == Role::Legacy {
            tasks.extend(&context.orphans);
        }
        for other in others {
            let other = *self.streams.get(other)?;
            if let Some(capture) = self.captures.open.get_mut(&other.capture) {
                return Err(capture.invalidate(STREAM_CAPTURE_IMPLICIT));
            }
            tasks.push(other.tail);
        }
        Ok(tasks)
    }

    /// Queues `op`, or records it if the stream is capturing.
    pub fn submit(&mut self, handle: Handle, op: Op) -> Status<TaskId> {
        self.submit_after(handle, &[], op)
    }

    pub fn submit_after(&mut self, handle: Handle, after: &[TaskId], op: Op) -> Status<TaskId> {
        let context = self.stream(handle)?.1.context;
        self.wait_for_frees(context)?;
        self.enqueue(handle, after, op)
    }

    /// As [`Self::submit_after`], for the calls that a waiting free does not block.
    pub fn enqueue(&mut self, handle: Handle, after: &[TaskId], op: Op) -> Status<TaskId> {
        let (handle, stream) = self.stream(handle)?;
        if let Some(capture) = self.captures.open.get_mut(&stream.capture) {
            ensure(capture.valid, STREAM_CAPTURE_INVALIDATED)?;
            capture.ops.push(op);
            return Ok(0);
        }
        let mut tasks = self.predecessors(stream)?;
        tasks.extend(after);
        for context in [stream.context, self.owner_for(stream.context)] {
            tasks.extend(&self.context(context)?.1.awaited);
        }
        let task = self.schedule(stream.context, &tasks, op);
        self.streams.get(handle)?.tail = task;
        Ok(task)
    }
}
