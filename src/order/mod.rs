//! Orders gpumem's work after the program's, so that freed memory is not reused while the GPU may touch it.
//!
//! `fence.rs` tells when earlier work has ended, and `barrier.rs` makes later work wait for it. Both act on
//! whole contexts (`contexts.rs`), which would invalidate a stream capture, so `captures.rs` keeps them
//! apart. `launches.rs` and `frees.rs` hold the program's calls back while gpumem makes one that they could
//! block.
//!
//! All of this needs a trusted interception, and the fence and the barrier need CUDA 12.5. Where one of them
//! cannot be had, the caller must wait or release the memory as stock does.

pub mod barrier;
pub mod captures;
pub mod context_devices;
pub mod contexts;
pub mod fence;
pub mod frees;
pub mod launches;
mod objects;
