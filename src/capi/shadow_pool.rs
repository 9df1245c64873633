//! The functions of `shadow_pool.h`.
