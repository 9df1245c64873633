//! What `gpumem run --cache` adds: device, pitched, pinned and managed memory from the cache.
//!
//! These allocators sit at the driver's entry points, so the runtime above keeps its own error state.
//! Whatever they are unsure of goes to the driver. `blocks.rs` has what they share.

pub(super) mod bins;
pub(super) mod blocks;
pub mod device;
mod huge_pages;
pub mod managed;
pub mod pinned;
mod policy;

pub use policy::{is_on, turn_on};
