//! The GPU memory layer for MPI and NCCL programs. The product is the C ABI in [`capi`].
//!
//! The folders are the layers: each uses only those listed before it. `docs/internals/architecture.md`
//! has the glossary and the paths through the files.

mod base;

mod driver;

mod caller;

mod patch;

mod order;

mod registry;

mod ipc;

mod lifecycle;

mod alloc;

mod triton;

mod ops;

mod interpose;

pub mod capi;

#[cfg(all(test, not(loom)))]
mod fuzz;
