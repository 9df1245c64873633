//! Handlers that follow what the program does, and leave the work to the driver.

pub mod array;
pub mod capture;
pub mod checkpoint;
pub mod context;
pub mod foreign;
pub mod free;
pub mod graph;
pub mod memory;
pub mod staging;
pub mod vmm;
