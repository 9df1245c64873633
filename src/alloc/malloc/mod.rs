//! What `gpumem run --cache` adds: device, pitched, pinned and managed memory from the cache.
//!
//! These allocators sit at the driver's entry points, so the runtime above keeps its own error state. Each
//! kind of memory has a file and a cache of its own, and `blocks.rs` has the steps that they share.
//!
//! A call goes to the driver whenever reuse cannot be shown to be safe: during a stream capture, after a
//! kernel's fault, or once the interception may have missed a call.

pub(super) mod bins;
pub(super) mod blocks;
pub mod device;
mod huge_pages;
pub mod managed;
pub mod pinned;
mod policy;

pub use policy::{is_on, sees_blocks_end};
