//! How buffers end: the free sequence, free hooks, memory pressure and a context's end.

pub mod budget;
pub mod context;
mod deferred;
pub mod dma_bufs;
pub mod free;
pub mod free_hooks;
#[cfg(all(test, loom))]
mod model;
pub mod owner;
pub mod pressure;
pub mod readings;
pub mod release;
pub mod sync_memops;
pub mod upkeep;
