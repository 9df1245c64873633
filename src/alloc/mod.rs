//! The allocators. Each that caches memory is a `lifecycle::owner::Owner`.

pub mod cache;
pub mod heap;
pub mod malloc;
pub mod nccl;
pub mod plain;
pub mod pool;
pub mod shadow_pool;
pub mod space;

pub use cache::Usage;
