//! Handlers that follow what the program does, and leave the work to the driver.
//!
//! Each handler forwards its call and records the result in the registry, the trace or `order`. It returns the
//! driver's own code, although it repeats a call that ran out of memory once the caches have given way. Where
//! a result cannot be recorded, the handler marks gpumem's knowledge as incomplete and still succeeds.

pub mod array;
pub mod capture;
pub mod checkpoint;
pub mod context;
pub mod foreign;
pub mod free;
pub mod graph;
pub mod launch;
pub mod memory;
pub mod staging;
pub mod vmm;
pub mod waits;
