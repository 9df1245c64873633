//! The allocators: everything that gives the program memory in the driver's place.
//!
//! `malloc`, `nccl` and `pool` each hand out whole blocks of the driver's from an instance of the one
//! `cache`. They record each buffer in the registry as their own, so frees, memory pressure and a context's
//! end reach them through `lifecycle::owner`. `heap` and `shadow_pool` divide larger allocations for gpumem's
//! own API, `space` does the heap's arithmetic, and `plain` keeps the runtime's conventions.
//!
//! No cache splits or joins blocks. A block whose reuse cannot be ordered after earlier work is released.

pub mod cache;
pub mod heap;
pub mod malloc;
pub mod nccl;
pub mod plain;
pub mod pool;
pub mod shadow_pool;
pub mod space;
