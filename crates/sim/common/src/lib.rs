//! What the simulated driver, runtime and management library share.

pub mod args;
pub mod settings;
pub mod status;
