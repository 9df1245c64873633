//! MPL's functions, with their newest signatures. `versions.rs` adapts the older ones to these.
//!
//! Each pointer argument must be NULL or valid for what MPL's header says of it. A NULL that MPL does not
//! allow gives `MPL_ERR_GPU_INTERNAL`, or the function's own "no", and one log line.

pub mod devices;
mod events;
pub mod ipc;
pub mod lifecycle;
mod memory;
mod pointers;
mod streams;
