//! The allocator behind GSan, Triton's global memory sanitizer.

pub mod allocation;
mod buddy;
pub mod handle;
pub mod layout;
pub mod options;
mod segment;
pub mod setup;
pub mod space;
mod spare;
