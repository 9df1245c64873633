//! The `gpumem` command. It does not link the core: it loads the installed library, as programs do.

pub mod build_mpich;
pub mod doctor;
mod layout;
pub mod report;
pub mod run;
pub mod text;

use gpumem_cuda_types as sys;
pub use gpumem_trace_format as format;
