//! What the simulated driver, runtime and management library share.
//!
//! Each of the three links its own copy, so nothing here holds state. They agree on the machine because all
//! read the same `GPUMEM_SIM_*` variables.

pub mod args;
pub mod settings;
pub mod status;
