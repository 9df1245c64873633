//! The `gpumem_*` functions of `gpumem.h`.

pub mod free_hooks;
pub mod ipc;
pub mod library;
pub mod memory;
pub mod statistics;
pub mod status;
