//! The simulated GPU's driver, `libcuda.so.1`. See `docs/simulator.md`.
//!
//! `api` has the entry points, which `entry` turns into exported stubs. They act on `model`, the
//! process's state, whose device memory comes from `node`, which processes share.

#[macro_use]
mod entry;

mod api;
pub mod control;
mod model;
mod node;
mod patch;
