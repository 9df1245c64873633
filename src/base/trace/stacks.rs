//! Gives each distinct stack, frame and binary an id, and writes each once, before its first use.

use std::hash::Hash;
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
    frames: Map<AnyFrame, u32>,
    stacks: Map<Stack, u32>,
    /// The stack being taken, as addresses and as ids. Both are fields only so that their memory is reused.
    addresses: Vec<(usize, u64)>,
    current: Stack,
}

/// Native and Python frames share one series of ids.
#[derive(Clone, PartialEq, Eq, Hash)]
enum AnyFrame {
    Native(NativeFrame),
    Python(FrameKey),
}

/// Gives the id of `key`. A new key gets the next id and has `write` called, or `None` beyond `limit`.
fn id_of<K: Clone + Eq + Hash>(
    key: &K,
    ids: &mut Map<K, u32>,
    limit: u32,
    write: impl FnOnce(u32),
) -> Option<u32> {
    if let Some(&id) = ids.get(key) {
        return Some(id);
    }
    let id = Some(ids.len() as u32 + 1).filter(|&id| id <= limit)?;
    ids.insert(key.clone(), id);
    write(id);
    Some(id)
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
            let frame = NativeFrame { binary, offset };
            let key = AnyFrame::Native(frame.clone());
            let write = |id| out.push(&Record::NativeFrame(id, frame));
            let id = id_of(&key, &mut self.frames, MAX_FRAMES, write)?;
            self.current.frames.push(id);
        }
        let mut python_frames = python.into_iter().flat_map(Interpreter::frames);
        for frame in python_frames.by_ref().take(MAX_DEPTH) {
            let key = AnyFrame::Python(frame.key());
            let write = |id| out.push(&Record::PythonFrame(id, frame.describe()));
            let id = id_of(&key, &mut self.frames, MAX_FRAMES, write)?;
            self.current.frames.push(id);
        }
        self.current.is_cut |= python_frames.next().is_some();
        let write = |id| out.push(&Record::Stack(id, self.current.clone()));
        id_of(&self.current, &mut self.stacks, MAX_STACKS, write)
    }

    fn binary_id(&mut self, library: usize, out: &mut Writer) -> Option<u32> {
        if self.library_ids[library] == 0 {
            let binary = self.unwinder.libraries[library].describe();
            let write = |id| out.push(&Record::Binary(id, binary.clone()));
            self.library_ids[library] = id_of(&binary, &mut self.binaries, MAX_BINARIES, write)?;
        }
        Some(self.library_ids[library])
    }
}
