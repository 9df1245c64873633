//! The range allocator.
