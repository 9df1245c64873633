//! The driver's entry points, by subject.
//!
//! Each function checks its arguments and acts on the locked model. `#[export]` lists its symbols, each with
//! the CUDA version that introduced it. Only the entry points that gpumem and its tests need exist.
//! `CUdeviceptr` and every handle are `usize` here. A new file of entry points needs a line in `lookup.rs`.

mod access;
mod array;
mod capture;
mod context;
mod copy;
mod device;
mod endpoint;
mod event;
mod graph;
mod green;
mod host;
mod ipc;
mod kernel;
mod lookup;
mod managed;
mod memory;
mod module;
mod pointer;
mod pool;
mod prelude;
mod process;
mod stream;
mod tensor_map;
mod vmm;

pub use lookup::{entries, entry_named};
