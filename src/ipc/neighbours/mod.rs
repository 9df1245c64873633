//! Requests among one user's gpumem processes on a node, which need not belong to one job.
//!
//! `memory.rs` asks the processes on a full device to empty their caches, and `exporters.rs` asks which
//! process made a handle of the driver's. `launchers.rs` counts those whose graphs allocate. All find
//! their peers through `series.rs`, with no daemon. A process that does not answer in time is passed over,
//! so a request may achieve nothing.

pub mod exporters;
pub mod launchers;
pub mod memory;
mod series;
