//! Orders gpumem's work after the program's: its contexts, its stream captures, and the fence.

pub mod barrier;
pub mod captures;
pub mod context_devices;
pub mod contexts;
pub mod fence;
pub mod frees;
pub mod launches;
mod objects;
