//! The shadow pool.
