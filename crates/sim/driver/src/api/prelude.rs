//! The names that nearly every file of entry points uses.

pub use crate::model::region::{Kind, Region, Rights};
pub use crate::model::work::Op;
pub use crate::model::{Gpu, Handle};
pub use gpumem_sim_common::args::{In, Out, Text};
pub use gpumem_sim_common::settings::PAGE;
pub use gpumem_sim_common::status::*;
pub use std::ffi::c_char;
