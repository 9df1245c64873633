//! Allocators.

pub mod heap;
pub mod shadow_pool;
pub mod space;
