//! The GPU memory layer for MPI and NCCL programs. The product is the C ABI in [`capi`]; the Rust
//! modules are public for this workspace only. Each group uses only the groups listed before it.

pub mod chore;
pub mod config;
pub mod error;
pub mod logging;
pub mod process;
pub mod sync;
pub mod trace;

pub mod devices;
pub mod driver;

pub mod events;
pub mod registry;

pub mod intercept;

pub mod frees;
pub mod ipc;

pub mod alloc;
pub mod explain;
pub mod observe;
pub mod query;
pub mod startup;

pub mod gsan;
pub mod kernel;

pub mod capi;
