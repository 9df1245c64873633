//! Handlers that reply in the driver's place.

pub mod dma_buf;
pub mod handle;
pub mod host;
pub mod memory;
pub mod open;
pub mod pointer;
pub mod pool;
mod remembered;
pub mod sync_memops;
pub mod vmm;
