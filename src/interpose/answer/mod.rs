//! Handlers that reply in the driver's place.

pub mod dma_buf;
mod extent;
pub mod ipc;
pub mod memory;
pub mod pointer;
pub mod pool;
mod remembered;
pub mod sync_memops;
pub mod vmm;
