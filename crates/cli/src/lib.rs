//! The `gpumem` command, with one module for each subcommand. `main.rs` parses the arguments and calls
//! that module's `run`.
//!
//! The command does not link the core. It finds the installed libraries beside its own executable, and
//! preloads or loads them as a program would, so that it checks what a job will really use. `report`
//! needs neither those libraries nor a GPU.
//!
//! This crate is a library only so that its tests can call the report directly. It has no stable API.

pub mod build_mpich;
pub mod doctor;
mod layout;
pub mod report;
pub mod run;
pub mod text;

use gpumem_cuda_types as sys;
pub use gpumem_trace_format as format;
