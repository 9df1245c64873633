//! The operations that every front end calls.

pub mod cuda_ipc;
pub mod explain;
pub mod query;
pub mod share;
pub mod statistics;
