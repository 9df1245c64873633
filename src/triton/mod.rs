//! The two native modules of Triton's that gpumem replaces: GSan's allocator, and the kernel utilities.
//!
//! Both keep Triton's conventions, such as leaving a context current on a thread that had none
//! (`context.rs`). Neither compiles or launches a kernel.

pub mod context;
pub mod gsan;
pub mod kernel;
