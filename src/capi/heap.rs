//! The functions of `heap.h`.
