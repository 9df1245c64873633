//! Finds the capture of a stream, and the captures that a call invalidates.

use crate::model::capture::{Capture, MODE_GLOBAL, MODE_RELAXED};
use crate::model::thread::thread_id;
use crate::model::{Gpu, Handle};
use gpumem_sim_common::status::*;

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
