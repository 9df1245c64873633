//! Every exported C function. Each checks its arguments, calls the layers below, and turns the result into its
//! interface's own code through `guard.rs`. cbindgen copies the comments here into the headers.
//!
//! A pointer argument that gpumem reads or writes is an `Option` of a reference: NULL is reported,
//! and anything else must be valid and aligned, as in any C API. Addresses that are only looked up
//! may have any value.
#![allow(non_camel_case_types, non_snake_case)]

pub mod bindings;
pub mod dlpack;
pub mod gsan;
pub mod guard;
pub mod heap;
pub mod interpose;
pub mod kernel;
pub mod mpl;
pub mod native;
pub mod nccl;
pub mod shadow_pool;
mod shared;
pub mod space;
