//! The simulated GPU's driver, `libcuda.so.1`, on which gpumem is tested where there is no GPU.
//!
//! `api` has the entry points, which `stub` exports. They act on `model`, the process's state, either directly
//! or through the operations in `ops`. Device memory comes from `node`, which processes share. `control` lets
//! a test count calls, make them fail and hold streams up.
//!
//! Memory, stream order, captures and error codes are modelled. Speed is not, and kernels do nothing.

#[macro_use]
mod stub;

mod api;
pub mod control;
mod entry;
mod model;
mod node;
mod ops;
mod patch;
mod random;
