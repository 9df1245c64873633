//! Stream-ordered allocations that an MPI can send.
//!
//! The driver's pools give memory that has no IPC handle. So gpumem serves such a request with a
//! `cuMemAlloc` block from the one cache. Each block is a buffer of its own, and is never split or
//! joined; the driver packs those of up to 1 MiB into shared pages.
//!
//! A free records an event, and the block is *pending* until that event completes. Its own stream
//! may reuse it at once. Another stream is always made to wait for the event, so no reuse rests on
//! gpumem's idea of the program's order (`order.rs`).
//!
//! The driver's pool is better at everything else, and takes each hard case: too much pending or
//! wasted memory, a full device, a call that would wait, and sizes that are never sent (`sizes.rs`).
//! [`Duty`] says how far gpumem goes before it steps back.

mod allocate;
mod blocks;
pub mod carried;
mod free;
mod order;
pub mod peers;
pub mod pools;
pub mod progress;
pub mod reset;
mod sizes;
mod state;

pub use allocate::{Duty, Served, allocate};
pub use blocks::{block_at, note_query, note_wait_for_gpu};
pub use free::free;
pub use state::is_in_use;
