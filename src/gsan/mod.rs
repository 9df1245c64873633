//! Triton's GSan allocator.
