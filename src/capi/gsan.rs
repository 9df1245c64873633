//! The functions of `gsan.h`.
