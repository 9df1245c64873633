//! Streams and events, which name the tasks that later work comes after.

use super::handle::Handle;
use super::work::TaskId;

pub const NON_BLOCKING: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Legacy,
    PerThread,
    Created,
}

#[derive(Clone, Copy)]
pub struct Stream {
    pub context: Handle,
    pub role: Role,
    pub flags: u32,
    pub tail: TaskId,
    /// The id of the capture that the stream last took part in, which may have ended.
    pub capture: u64,
}

pub struct Event {
    pub context: Handle,
    pub flags: u32,
    pub tasks: Vec<TaskId>,
    /// The stream that the event was last recorded on, or `None` for a whole context.
    pub stream: Option<Handle>,
    /// The id of the capture that the event was last recorded in, or 0.
    pub capture: u64,
}
