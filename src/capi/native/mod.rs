//! The `gpumem_*` functions of `gpumem.h`.

pub mod status;
