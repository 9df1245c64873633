//! Handlers that may reply in the driver's place.
//!
//! Each handler first asks whether gpumem can show that its own answer is safe, and otherwise passes the call
//! to its counterpart in `track` or to the driver. So bad arguments get the driver's own error code. No handler
//! changes the range or the id of memory that the driver has allocated for the program.

pub mod context;
pub mod dma_buf;
pub mod free;
pub mod handle;
pub mod host;
pub mod memory;
pub mod mempool;
pub mod open;
pub mod pointer;
mod remembered;
pub mod stream_ordered;
pub mod sync_memops;
mod ucx_staging;
pub mod vmm;
