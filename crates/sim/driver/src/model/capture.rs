//! Stream captures, and the executable graphs that replay them.

use super::handle::Handle;
use super::work::Op;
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
