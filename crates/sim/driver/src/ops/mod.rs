//! The operations that several entry points share, and that span several parts of the model.
//!
//! Each is a method of the locked state, `Gpu`. Streams put their work into one graph of tasks, so work ends
//! in an order that CUDA allows. An operation that waits lets the lock go, so other threads may change
//! anything meanwhile.
//!
//! Each file calls only those before it in this order: `devices`, `allocate`, `share`, `transfer`,
//! `schedule`, `context`, `stream`, `capture`.

mod allocate;
mod capture;
mod context;
mod devices;
mod schedule;
mod share;
mod stream;
mod transfer;

pub use transfer::Engine;
