//! Kernel utilities.
