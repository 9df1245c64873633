//! The functions of `kernel.h`.
