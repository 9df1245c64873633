//! How buffers end: the free sequence, free hooks, memory pressure and a context's end.
//!
//! Every way of ending a buffer claims its record and runs the one sequence in `free.rs`, so hooks, peers and
//! caches hear of it in the same order. The allocators above plug in through the traits in `owner.rs`.
//! `budget.rs` limits what they cache together, and `pressure.rs` takes it back when an allocation fails.
//! Such an allocation waits in `unfinished.rs` for freed memory that GPU work still holds. A graph's launch
//! cannot be retried, so `graphs.rs` makes room for it ahead.
//!
//! Without the interception only frees through gpumem's own symbols are seen. The free of an exported buffer
//! is then noticed late, at the next query of its address.

pub mod budget;
pub mod context;
pub mod deferred;
pub mod dma_bufs;
pub mod free;
pub mod free_hooks;
pub mod graph_needs;
pub mod graphs;
#[cfg(all(test, loom))]
mod model;
pub mod owner;
pub mod pressure;
pub mod readings;
pub mod release;
pub mod sync_memops;
pub mod unfinished;
pub mod upkeep;
