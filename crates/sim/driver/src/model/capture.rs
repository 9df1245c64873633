//! Stream captures, and the calls that invalidate them.

use super::work::Op;
use super::{Gpu, Handle, thread_id};
use gpumem_sim_common::status::*;
use std::collections::HashMap;

pub const MODE_GLOBAL: u32 = 0;
pub const MODE_RELAXED: u32 = 2;

pub struct Capture {
    pub context: Handle,
    pub origin: Handle,
    pub thread: usize,
    pub mode: u32,
    pub graph: Handle,
    pub valid: bool,
    /// The captured work in the order of the calls, which is one of the orders that its dependencies allow.
    pub ops: Vec<Op>,
}

impl Capture {
    pub fn invalidate(&mut self, code: Code) -> Code {
        self.valid = false;
        code
    }
}

#[derive(Default)]
pub struct Captures {
    /// The open captures, by id.
    pub open: HashMap<u64, Capture>,
    /// The last id given out. Captures and graphs take their ids from this one counter.
    pub last_id: u64,
}

impl Captures {
    /// Fails if any open capture is `affected`, and invalidates those that are.
    pub fn forbid(&mut self, affected: impl Fn(&Capture) -> bool) -> Status {
        let mut outcome = Ok(());
        for capture in self.open.values_mut().filter(|capture| affected(capture)) {
            outcome = Err(capture.invalidate(STREAM_CAPTURE_UNSUPPORTED));
        }
        outcome
    }
}

pub struct Executable {
    pub ops: Vec<Op>,
    pub frees_on_launch: bool,
}

impl Gpu {
    /// Fails a call that CUDA terms potentially unsafe, and invalidates the captures whose modes forbid it.
    pub fn forbid_in_strict_capture(&mut self) -> Status {
        if self.captures.open.is_empty() {
            return Ok(());
        }
        let (thread, mode) = (thread_id(), self.thread().capture_mode);
        self.captures
            .forbid(|capture| match capture.thread == thread {
                true => mode != MODE_RELAXED && capture.mode != MODE_RELAXED,
                false => mode == MODE_GLOBAL && capture.mode == MODE_GLOBAL,
            })
    }

    /// The open capture that a stream takes part in.
    pub fn capture_of(&mut self, stream: Handle) -> Status<Option<&mut Capture>> {
        let id = self.stream(stream)?.1.capture;
        Ok(self.captures.open.get_mut(&id))
    }
}
