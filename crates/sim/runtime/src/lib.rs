//! The simulated GPU's runtime, `libcudart.so.13`.
//!
//! The runtime knows the driver only through `dlopen` and `cuGetProcAddress`, and holds no state but its own,
//! so it can be linked statically or loaded twice. Pointers that it only hands on are `usize` here. A library
//! with nvcc's kernels in it loads, but a launch of one fails.

#[macro_use]
mod call;

mod device;
mod kernels;
mod memory;
mod stream;
