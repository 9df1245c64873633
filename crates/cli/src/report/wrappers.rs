//! Finds the functions that allocate for many callers, so that the report can name those callers.
//!
//! A function is a wrapper if several different lines call it on the way to an allocation. So are the
//! functions between it and CUDA, and its own wrappers, if their names say that they allocate.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use super::frame::Frame;

/// A function that fewer lines call is more likely one step of the program, whose own line is wanted.
const MANY_CALLERS: usize = 4;
const MAX_LAYERS: usize = 8;

/// A function's name, with its binary or its Python file.
type Function = (String, String);

#[derive(Default)]
pub struct Wrappers {
    /// The functions that the user has named with `--skip`.
    named: Vec<glob::Pattern>,
    /// Up to [`MANY_CALLERS`] of each function's calling lines.
    callers: HashMap<Function, HashSet<Rc<Frame>>>,
}

fn function_of(frame: &Frame) -> Option<Function> {
    Some((
        frame.function.clone()?,
        frame.binary.clone().or(frame.file.clone())?,
    ))
}

fn is_named_as_allocator(frame: &Frame) -> bool {
    let name = frame.function.as_deref().unwrap_or_default();
    name.to_ascii_lowercase().contains("alloc")
}

/// A C++ function also matches without its namespaces, its template arguments and its parameters.
pub fn matches(pattern: &glob::Pattern, frame: &Frame) -> bool {
    let Some(name) = frame.function.as_deref() else {
        return false;
    };
    let plain = name.split(['<', '(']).next().unwrap_or(name);
    let last = plain.rsplit("::").next().unwrap_or(plain);
    [name, plain, last].iter().any(|name| pattern.matches(name))
}

impl Wrappers {
    pub fn new(named: Vec<glob::Pattern>) -> Wrappers {
        Wrappers {
            named,
            callers: HashMap::new(),
        }
    }

    pub fn is_named(&self, frame: &Frame) -> bool {
        self.named.iter().any(|pattern| matches(pattern, frame))
    }

    /// `chain` has the frames that one allocation could stand at, from the innermost outwards.
    pub fn learn(&mut self, chain: &[&Rc<Frame>]) {
        for pair in chain.windows(2).take(MAX_LAYERS) {
            if let Some(function) = function_of(pair[0])
                && function_of(pair[1]).as_ref() != Some(&function)
            {
                let callers = self.callers.entry(function).or_default();
                if callers.len() < MANY_CALLERS {
                    callers.insert(pair[1].clone());
                }
            }
        }
    }

    fn has_many_callers(&self, frame: &Frame) -> bool {
        let callers = function_of(frame).and_then(|function| self.callers.get(&function));
        callers.is_some_and(|callers| callers.len() == MANY_CALLERS)
    }

    /// Gives the first frame of `chain` that is beyond its wrappers, if the chain has any.
    pub fn look_through<'a>(&self, chain: &[&'a Rc<Frame>]) -> Option<&'a Rc<Frame>> {
        let is_inner_layer =
            |frame: &Frame| is_named_as_allocator(frame) && !self.has_many_callers(frame);
        let first = chain.iter().position(|frame| !is_inner_layer(frame))?;
        if !self.has_many_callers(chain[first]) {
            return None;
        }
        let is_outer_layer =
            |frame: &Frame| is_named_as_allocator(frame) && self.has_many_callers(frame);
        chain[first + 1..]
            .iter()
            .find(|frame| !is_outer_layer(frame))
            .copied()
    }
}
