//! The GPU memory layer for MPI and NCCL programs. The product is the C ABI in [`capi`]; the Rust
//! modules are public for this workspace only. Each layer uses only the layers listed before it.

pub mod config;
pub mod error;
pub mod logging;
pub mod process;
pub mod sync;

pub mod trace;

pub mod driver;

pub mod registry;

pub mod alloc;
pub mod gsan;
pub mod kernel;

pub mod capi;
