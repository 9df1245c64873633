//! What every layer needs: errors, settings, the log, locks, threads, stacks and the trace file.
//!
//! gpumem lives in somebody else's process, which may fork, exit, close descriptors or load libraries at any
//! time. So the layers above take their threads, descriptors and lists of libraries from here, and not from
//! the standard library. Nothing here calls CUDA, and all of it assumes Linux.

pub mod clock;
pub mod config;
pub mod error;
pub mod host_memory;
pub mod launcher;
pub mod libraries;
pub mod loaded;
pub mod logging;
pub mod process;
pub mod program;
pub mod readable;
pub mod siblings;
pub mod symbols;
pub mod sync;
pub mod trace;
pub mod unwind;
pub mod worker;
