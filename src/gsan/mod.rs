//! The allocator behind GSan, Triton's global memory sanitizer.

pub mod allocation;
mod buddy;
pub mod context;
pub mod handle;
pub mod layout;
pub mod options;
pub mod setup;
pub mod space;
