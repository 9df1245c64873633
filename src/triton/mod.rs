//! The two modules of Triton's that gpumem replaces.

pub mod context;
pub mod gsan;
pub mod kernel;
