//! The functions of `space.h`.
