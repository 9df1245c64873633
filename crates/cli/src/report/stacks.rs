//! One trace's binaries, frames and stacks, by their ids.

use std::collections::HashMap;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::frame::Frame;
use super::libraries::Role;
use super::packages::Packages;
use super::site::{Site, callers};
use super::symbols::{BinaryIndex, Frames, Symbols};
use super::wrappers::Wrappers;
use crate::format::{MAX_BINARIES, MAX_DEPTH, MAX_FRAMES, MAX_STACKS, Record, Stack};

/// An index into [`Stacks::sites`].
pub type SiteIndex = u32;

/// The site that stands for every allocation that has no stack.
pub const NO_STACK: SiteIndex = 0;

/// What turns the stacks of all traces into lines.
#[derive(Default)]
pub struct Naming {
    pub symbols: Symbols,
    pub packages: Packages,
    pub wrappers: Wrappers,
}

/// The definitions that one trace has made so far.
pub struct Stacks {
    binaries: FxHashMap<u32, BinaryIndex>,
    frames: FxHashMap<u32, Frames>,
    stacks: FxHashMap<u32, (Stack, SiteIndex)>,
    /// The distinct sites of the trace's stacks.
    pub sites: Vec<Rc<Site>>,
    site_indexes: HashMap<Rc<Site>, SiteIndex>,
}

/// The frames of one stack that are worth showing: the native ones and then Python's, each from the
/// innermost outwards.
#[derive(Debug, Clone, Default, serde::Serialize)]
pub struct CallStack {
    pub frames: Vec<Rc<Frame>>,
    /// Whether the outermost frames were beyond the limit on depth.
    pub is_cut: bool,
}

impl CallStack {
    /// Gives Python's frames before the native ones, since a Python user knows those best.
    pub fn python_first(&self) -> impl Iterator<Item = &Rc<Frame>> {
        let of_sort = |is_python| {
            self.frames
                .iter()
                .filter(move |frame| frame.is_python() == is_python)
        };
        of_sort(true).chain(of_sort(false))
    }
}

impl Default for Stacks {
    fn default() -> Stacks {
        let unknown = Rc::<Site>::default();
        Stacks {
            binaries: FxHashMap::default(),
            frames: FxHashMap::default(),
            stacks: FxHashMap::default(),
            sites: vec![unknown.clone()],
            site_indexes: [(unknown, NO_STACK)].into(),
        }
    }
}

fn is_new<T>(known: &FxHashMap<u32, T>, id: u32, limit: u32) -> bool {
    (1..=limit).contains(&id) && !known.contains_key(&id)
}

impl Stacks {
    /// Records a binary, a frame or a stack. Ignores any other record, and one whose id is taken or
    /// beyond its limit, or that names an unknown id.
    pub fn define(&mut self, record: Record, naming: &mut Naming) {
        let symbols = &mut naming.symbols;
        match record {
            Record::Binary(id, binary) if is_new(&self.binaries, id, MAX_BINARIES) => {
                self.binaries.insert(id, symbols.open(binary));
            }
            Record::NativeFrame(id, frame) if is_new(&self.frames, id, MAX_FRAMES) => {
                if let Some(&binary) = self.binaries.get(&frame.binary) {
                    self.frames
                        .insert(id, symbols.resolve(binary, frame.offset));
                }
            }
            Record::PythonFrame(id, frame) if is_new(&self.frames, id, MAX_FRAMES) => {
                let role = match naming.packages.has(&frame.file) {
                    true => Role::Installed,
                    false => Role::Program,
                };
                let frame = Frame::python(frame, role);
                self.frames.insert(id, [Rc::new(frame)].into());
            }
            Record::Stack(id, stack) if is_new(&self.stacks, id, MAX_STACKS) => {
                self.define_stack(id, stack, &naming.wrappers);
            }
            _ => {}
        }
    }

    fn define_stack(&mut self, id: u32, stack: Stack, wrappers: &Wrappers) {
        let is_known = |frame| self.frames.contains_key(frame);
        if stack.frames.len() > 2 * MAX_DEPTH || !stack.frames.iter().all(is_known) {
            return;
        }
        let site = Rc::new(Site::of(&self.callers(&stack), wrappers));
        let index = *self.site_indexes.entry(site).or_insert_with_key(|site| {
            self.sites.push(site.clone());
            self.sites.len() as SiteIndex - 1
        });
        self.stacks.insert(id, (stack, index));
    }

    fn callers(&self, stack: &Stack) -> Vec<Rc<Frame>> {
        callers(stack.frames.iter().flat_map(|id| &*self.frames[id]))
    }

    /// Gives the id and the callers of each stack that is defined.
    pub fn all(&self) -> impl Iterator<Item = (u32, Vec<Rc<Frame>>)> {
        self.stacks
            .iter()
            .map(|(&id, (stack, _))| (id, self.callers(stack)))
    }

    /// Gives the site of the stack with this id, or [`NO_STACK`] if the id is unknown.
    pub fn site_of(&self, stack: u32) -> SiteIndex {
        self.stacks.get(&stack).map_or(NO_STACK, |&(_, site)| site)
    }

    /// Gives the frames of the stack with this id, or no frames if the id is unknown.
    pub fn call_stack(&self, stack: u32) -> CallStack {
        let Some((stack, _)) = self.stacks.get(&stack) else {
            return CallStack::default();
        };
        CallStack {
            frames: self.callers(stack),
            is_cut: stack.is_cut,
        }
    }
}
