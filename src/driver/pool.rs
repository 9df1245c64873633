//! Stream-ordered allocation.
