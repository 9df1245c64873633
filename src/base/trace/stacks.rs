//! Gives each distinct stack, frame and binary an id, and writes each once, before its first use.

use std::ops::ControlFlow;

use gpumem_trace_format::{
    Binary, MAX_BINARIES, MAX_DEPTH, MAX_FRAMES, MAX_STACKS, NativeFrame, Record, Stack,
};

use super::python::{FrameKey, Interpreter};
use super::writer::Writer;
use crate::base::libraries::{Listing, Loaded};
use crate::base::sync::Map;
use crate::base::unwind::Unwinder;

pub static LISTING: Listing = Listing::new();

#[derive(Default)]
pub struct Stacks {
    unwinder: Unwinder,
    /// The id of each of the unwinder's libraries, or 0 until a stack has passed through it.
    library_ids: Vec<u32>,
    binaries: Map<Binary, u32>,
    native_frames: Map<NativeFrame, u32>,
    python_frames: Map<FrameKey, u32>,
    stacks: Map<Stack, u32>,
    /// The stack being taken, as addresses and as ids. Both are fields only so that their memory is reused.
    addresses: Vec<(usize, u64)>,
    current: Stack,
}

fn next_id(used: usize, limit: u32) -> Option<u32> {
    Some(used as u32 + 1).filter(|&id| id <= limit)
}

impl Stacks {
    /// Gives the id of this thread's stack, or 0 if it is new and a limit has been reached.
    #[inline(always)]
    pub fn capture(
        &mut self,
        loaded: Option<Loaded>,
        python: Option<&Interpreter>,
        out: &mut Writer,
    ) -> u32 {
        if let Some(libraries) = loaded.and_then(|loaded| LISTING.put_into_use(loaded)) {
            self.library_ids = vec![0; libraries.len()];
            self.unwinder.set_libraries(libraries);
        }
        self.addresses.clear();
        self.unwinder.walk(MAX_DEPTH + 1, |frame| {
            self.addresses.push((frame.library, frame.offset));
            ControlFlow::Continue(())
        });
        self.identify(python, out).unwrap_or(0)
    }

    fn identify(&mut self, python: Option<&Interpreter>, out: &mut Writer) -> Option<u32> {
        self.current.frames.clear();
        self.current.is_cut = self.addresses.len() > MAX_DEPTH;
        for depth in 0..self.addresses.len().min(MAX_DEPTH) {
            let (library, offset) = self.addresses[depth];
            let binary = self.binary_id(library, out)?;
            let id = self.native_id(NativeFrame { binary, offset }, out)?;
            self.current.frames.push(id);
        }
        if let Some(python) = python {
            self.add_python_frames(python, out)?;
        }
        if let Some(&id) = self.stacks.get(&self.current) {
            return Some(id);
        }
        let id = next_id(self.stacks.len(), MAX_STACKS)?;
        self.stacks.insert(self.current.clone(), id);
        out.push(&Record::Stack(id, self.current.clone()));
        Some(id)
    }

    fn binary_id(&mut self, library: usize, out: &mut Writer) -> Option<u32> {
        if self.library_ids[library] == 0 {
            let binary = self.unwinder.libraries[library].describe();
            if !self.binaries.contains_key(&binary) {
                let id = next_id(self.binaries.len(), MAX_BINARIES)?;
                self.binaries.insert(binary.clone(), id);
                out.push(&Record::Binary(id, binary.clone()));
            }
            self.library_ids[library] = self.binaries[&binary];
        }
        Some(self.library_ids[library])
    }

    fn next_frame_id(&self) -> Option<u32> {
        let used = self.native_frames.len() + self.python_frames.len();
        next_id(used, MAX_FRAMES)
    }

    fn native_id(&mut self, frame: NativeFrame, out: &mut Writer) -> Option<u32> {
        if let Some(&id) = self.native_frames.get(&frame) {
            return Some(id);
        }
        let id = self.next_frame_id()?;
        self.native_frames.insert(frame.clone(), id);
        out.push(&Record::NativeFrame(id, frame));
        Some(id)
    }

    fn add_python_frames(&mut self, python: &Interpreter, out: &mut Writer) -> Option<()> {
        let mut frames = python.frames();
        for frame in frames.by_ref().take(MAX_DEPTH) {
            let key = frame.key();
            let id = match self.python_frames.get(&key) {
                Some(&id) => id,
                None => {
                    let id = self.next_frame_id()?;
                    self.python_frames.insert(key, id);
                    out.push(&Record::PythonFrame(id, frame.describe()));
                    id
                }
            };
            self.current.frames.push(id);
        }
        self.current.is_cut |= frames.next().is_some();
        Some(())
    }
}
