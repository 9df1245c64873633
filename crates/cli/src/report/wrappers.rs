//! Finds the functions that allocate for many callers, so that the report can name those callers.
//!
//! One step of a program may have many callers too, and a leak in it should stand at its own line. So a
//! wrapper must also look like one: its name says that it allocates, or it does little else and its
//! callers choose the size.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;
use std::rc::Rc;

use super::frame::Frame;

/// A wrapper is called from at least this many different lines.
const MANY_CALLERS: usize = 4;
/// A function with more allocating lines than this does work of its own.
const FEW_LINES: usize = 2;
/// Only this many of a stack's innermost functions can be wrappers.
const MAX_LAYERS: usize = 8;

/// A function's name without its template arguments, and its binary or its Python file.
type Function = (String, String);

/// How one function is used on the way to allocations. Each set stops growing at the size that decides
/// whether the function is a wrapper.
#[derive(Default)]
struct Uses {
    /// The lines that call the function.
    callers: HashSet<String>,
    /// The sizes that were asked for through each of the function's lines.
    sizes: HashMap<String, HashSet<usize>>,
}

#[derive(PartialEq, Eq)]
enum Kind {
    /// The function does work of its own, so an allocation may stand at its line.
    Ordinary,
    /// The function looks like a wrapper but has few callers. It is skipped only on the way to a wrapper.
    InnerLayer,
    Wrapper,
}

/// The functions that the report looks through. Call [`Self::learn`] for all stacks before
/// [`Self::look_through`].
#[derive(Default)]
pub struct Wrappers {
    /// The functions that the user has named with `--skip`.
    named: Vec<glob::Pattern>,
    uses: HashMap<Function, Uses>,
}

/// Gives "Buffer::fill" for "Buffer<float>::fill<2>(int)".
fn plain_name(name: &str) -> String {
    let (mut plain, mut depth) = (String::new(), 0);
    for character in name.chars() {
        match character {
            '<' => depth += 1,
            '>' if depth > 0 => depth -= 1,
            _ if depth == 0 => plain.push(character),
            _ => {}
        }
    }
    match plain.rsplit_once('(') {
        Some((before, _)) if !before.is_empty() && plain.ends_with(')') => before.into(),
        _ => plain,
    }
}

fn function_of(frame: &Frame) -> Option<Function> {
    Some((
        plain_name(frame.function.as_ref()?),
        frame.binary.clone().or(frame.file.clone())?,
    ))
}

fn is_named_as_allocator(frame: &Frame) -> bool {
    let name = plain_name(frame.function.as_deref().unwrap_or_default());
    name.to_ascii_lowercase().contains("alloc")
}

/// Whether a `--skip` pattern matches the frame's function. A C++ function also matches without its
/// namespaces, its template arguments and its parameters.
pub fn matches(pattern: &glob::Pattern, frame: &Frame) -> bool {
    let Some(name) = frame.function.as_deref() else {
        return false;
    };
    let plain = plain_name(name);
    let last = plain.rsplit("::").next().unwrap_or(&plain);
    [name, &plain, last]
        .iter()
        .any(|name| pattern.matches(name))
}

fn insert_up_to<T: Eq + Hash>(most: usize, set: &mut HashSet<T>, item: T) {
    if set.len() < most {
        set.insert(item);
    }
}

impl Wrappers {
    /// Starts with the functions that the user has `named` with `--skip`.
    pub fn new(named: Vec<glob::Pattern>) -> Wrappers {
        Wrappers {
            named,
            uses: HashMap::new(),
        }
    }

    /// Whether the user has named the frame's function with `--skip`.
    pub fn is_named(&self, frame: &Frame) -> bool {
        self.named.iter().any(|pattern| matches(pattern, frame))
    }

    /// Records an allocation of `size` bytes. `chain` has the frames at which it could stand, from the
    /// innermost outwards.
    pub fn learn(&mut self, chain: &[&Rc<Frame>], size: usize) {
        for pair in chain.windows(2).take(MAX_LAYERS) {
            let Some(function) = function_of(pair[0]) else {
                continue;
            };
            let is_recursion = function_of(pair[1]).as_ref() == Some(&function);
            let uses = self.uses.entry(function).or_default();
            if !is_recursion {
                insert_up_to(MANY_CALLERS, &mut uses.callers, pair[1].place());
            }
            if uses.sizes.len() <= FEW_LINES {
                insert_up_to(2, uses.sizes.entry(pair[0].place()).or_default(), size);
            }
        }
    }

    fn kind_of(&self, frame: &Frame) -> Kind {
        let Some(uses) = function_of(frame).and_then(|function| self.uses.get(&function)) else {
            return Kind::Ordinary;
        };
        let passes_size_on =
            uses.sizes.len() <= FEW_LINES && uses.sizes.values().any(|sizes| sizes.len() > 1);
        if !passes_size_on && !is_named_as_allocator(frame) {
            Kind::Ordinary
        } else if uses.callers.len() < MANY_CALLERS {
            Kind::InnerLayer
        } else {
            Kind::Wrapper
        }
    }

    /// Gives the first frame of `chain` that is beyond its wrappers, or `None` if the chain has no wrapper
    /// or ends in one.
    pub fn look_through<'a>(&self, chain: &[&'a Rc<Frame>]) -> Option<&'a Rc<Frame>> {
        let frames = chain.iter().copied();
        let mut frames = frames.skip_while(|frame| self.kind_of(frame) == Kind::InnerLayer);
        if self.kind_of(frames.next()?) != Kind::Wrapper {
            return None;
        }
        let is_outer_layer =
            |frame: &Frame| is_named_as_allocator(frame) && self.kind_of(frame) == Kind::Wrapper;
        frames.find(|frame| !is_outer_layer(frame))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_templates_instances_have_one_name() {
        let names = [
            "Buffer<std::pair<int, int>>::fill<2>(int)",
            "Buffer<float>::fill",
        ];
        assert_eq!(names.map(super::plain_name), ["Buffer::fill"; 2]);
    }
}
