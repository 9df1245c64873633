//! Stream-ordered allocations, served from `cuMemAlloc` chunks so that every MPI can send them.
//!
//! A freed piece stays with its stream's lane, which may reuse it at once. It becomes clean, for any
//! stream, when the program waits for that stream, or an event or the fence shows its progress.

mod allocate;
mod carried;
mod chunks;
mod free;
mod lane;
pub mod peers;
mod pieces;
pub mod pools;
mod progress;
pub mod reset;
mod shortage;
mod sizes;
mod slack;
mod spares;
mod state;
mod turnover;

pub use allocate::{Served, allocate};
pub use chunks::is_chunk;
pub use free::{block_around, block_size, free};
pub use progress::stream_ends;
pub use state::is_in_use;
