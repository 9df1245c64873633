//! Chooses from a stack the library that allocated, and the user's line that led to it.

use std::rc::Rc;

use serde::Serialize;

use super::frame::Frame;
use super::libraries::Role;
use super::wrappers::Wrappers;

/// The starts of the allocators' own function names. A static runtime puts these functions inside the
/// program.
const ALLOCATORS: &[&str] = &[
    "cudaMalloc",
    "cuMemAlloc",
    "cuMemMap",
    "cuMemCreate",
    "ncclMemAlloc",
    "gsanMalloc",
    "gpumem::",
];
/// Code from these folders is compiled into the program, or imported by it, but is not the user's.
const INSTALLED: &[&str] = &[
    "/usr/include/",
    "/include/c++/",
    "/thrust/",
    "/cub/",
    "/rmm/",
    "/rustc/",
    "/site-packages/",
    "/dist-packages/",
    "/lib/python3",
    "/lib64/python3",
    "<frozen ",
    "<eval_with_key>",
    "/torchinductor_",
];
/// The folders of Python frameworks, whose lines are chosen only if a stack has no other Python line.
const FRAMEWORKS: &[&str] = &["/torch/", "/jax/", "/tensorflow/", "/cupy/"];

/// The place at which the report shows an allocation. Allocations with equal sites are one line.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Site {
    /// The innermost caller of the allocator, such as "NCCL" or "the program".
    pub library: String,
    /// The frame that is shown; `None` if the allocation has no stack.
    pub at: Option<Rc<Frame>>,
    /// The Python line too, where `at` is a line of native code.
    pub python: Option<Rc<Frame>>,
}

impl Default for Site {
    fn default() -> Site {
        Site {
            library: "unknown".into(),
            at: None,
            python: None,
        }
    }
}

fn is_allocator(frame: &Frame) -> bool {
    let name = frame.function.as_deref().unwrap_or_default();
    !frame.is_python() && ALLOCATORS.iter().any(|start| name.starts_with(start))
}

fn is_in(frame: &Frame, folders: &[&str]) -> bool {
    let file = frame.file.as_deref().unwrap_or_default();
    folders.iter().any(|folder| file.contains(folder))
}

/// Whether the frame has a source file of the user's own, and not of a library or a launcher script.
fn is_users(frame: &Frame) -> bool {
    let is_launcher =
        |file: &String| frame.is_python() && file.contains("/bin/") && !file.ends_with(".py");
    matches!(frame.role, Role::Program | Role::Other)
        && frame.file.as_ref().is_some_and(|file| !is_launcher(file))
        && !is_in(frame, INSTALLED)
}

/// Gives the frames of `stack` that tell a user something: neither an intermediary's nor inside the
/// allocator.
pub fn callers<'a>(stack: impl Iterator<Item = &'a Rc<Frame>>) -> Vec<Rc<Frame>> {
    let mut frames: Vec<_> = stack
        .filter(|frame| {
            frame.role != Role::Intermediary && frame.function.as_deref() != Some("_start")
        })
        .cloned()
        .collect();
    let innermost_binary = frames
        .chunk_by(|one, next| one.binary == next.binary)
        .next();
    let allocator =
        innermost_binary.and_then(|it| it.iter().rposition(|frame| is_allocator(frame)));
    if let Some(index) = allocator {
        // A known library's own allocator stays in the stack, so that the memory is still that library's.
        let stays = matches!(frames[index].role, Role::Known(_));
        frames.drain(..if stays { index } else { index + 1 });
    }
    frames
}

/// Chooses the innermost Python frame of the user's, or else outside the frameworks, or else of all.
fn python_line<'a>(frames: &[&'a Rc<Frame>]) -> Option<&'a Rc<Frame>> {
    let python = || frames.iter().copied().filter(|frame| frame.is_python());
    python()
        .find(|frame| is_users(frame))
        .or_else(|| python().find(|frame| !is_in(frame, FRAMEWORKS)))
        .or_else(|| python().next())
}

impl Site {
    /// Chooses the site of an allocation: the user's innermost line that is not in a wrapper.
    pub fn of(callers: &[Rc<Frame>], wrappers: &Wrappers) -> Site {
        let mut site = Site::innermost(callers, wrappers);
        if let Some(caller) = wrappers.look_through(&site.chain(callers, wrappers)) {
            site.at = Some(caller.clone());
        }
        site
    }

    /// Gives the frames at which the site could stand instead, from its own frame outwards. They are in
    /// the same language as that frame, are the user's if it is, and are not named by `--skip`.
    pub fn chain<'a>(&self, callers: &'a [Rc<Frame>], wrappers: &Wrappers) -> Vec<&'a Rc<Frame>> {
        let Some(at) = &self.at else {
            return Vec::new();
        };
        let is_alike = |frame: &&Rc<Frame>| {
            frame.is_python() == at.is_python()
                && (is_users(frame) || !is_users(at))
                && !wrappers.is_named(frame)
        };
        callers
            .iter()
            .skip_while(|frame| !Rc::ptr_eq(frame, at))
            .filter(is_alike)
            .collect()
    }

    /// Chooses the user's innermost line, leaving out the functions named by `--skip` but no other
    /// wrapper. If the stack has no such line, the most telling of its other frames stands in.
    pub fn innermost(callers: &[Rc<Frame>], wrappers: &Wrappers) -> Site {
        let Some(innermost) = callers.first() else {
            return Site::default();
        };
        let unnamed = Vec::from_iter(callers.iter().filter(|frame| !wrappers.is_named(frame)));
        let native = || unnamed.iter().copied().filter(|frame| !frame.is_python());
        let python = python_line(&unnamed);
        // Beneath Python, only the binary that allocated can have the user's native line. Native code
        // further out may be what runs the Python code.
        let line = native().find(|frame| {
            is_users(frame) && (python.is_none() || frame.binary == innermost.binary)
        });
        let at = line
            .or(python)
            .or_else(|| native().find(|frame| frame.role == Role::Program))
            .or_else(|| native().find(|frame| is_backward_step(frame)))
            .unwrap_or(unnamed.first().copied().unwrap_or(innermost));
        Site {
            library: match (innermost.role, &innermost.binary) {
                (Role::Known(name), _) => name.into(),
                (Role::Other, Some(binary)) => binary.clone(),
                _ => "the program".into(),
            },
            at: Some(at.clone()),
            python: line.and(python).cloned(),
        }
    }

    /// Gives the site's short name, such as "solver.c:42" or "extension.cpp:7 from train.py:90".
    pub fn place(&self) -> String {
        let places: Vec<_> = self
            .at
            .iter()
            .chain(&self.python)
            .map(|frame| frame.place())
            .collect();
        if places.is_empty() {
            "no call stack".into()
        } else {
            places.join(" from ")
        }
    }

    /// Gives the name of the site's function, which is empty if it is not known.
    pub fn function(&self) -> &str {
        self.at
            .as_ref()
            .and_then(|frame| frame.function.as_deref())
            .unwrap_or_default()
    }
}

/// Whether the frame is a step of PyTorch's backward pass, which runs on threads that have no Python
/// frames.
fn is_backward_step(frame: &Frame) -> bool {
    frame.function.as_ref().is_some_and(|name| {
        name.starts_with("torch::autograd::generated::") && name.ends_with("::apply")
            || name == "torch::autograd::Engine::evaluate_function"
    })
}
