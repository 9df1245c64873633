//! The driver's state in one process, behind one lock.
//!
//! Each kind of object has a file, with the changes that touch no other kind. `state.rs` holds them all, and
//! what spans several is in `ops`. Each entry point holds a [`Gpu`], which is the lock, and lets it go only
//! while it waits. Device addresses fault on the CPU (`space.rs`), and their bytes lie in the node's shared
//! memory.

pub mod capture;
pub mod context;
pub mod devices;
pub mod endpoint;
mod free_list;
mod gpu;
mod handle;
pub mod memory;
pub mod module;
pub mod pool;
pub mod region;
pub mod space;
pub mod state;
pub mod stream;
pub mod thread;
pub mod ticket;
pub mod work;

pub use gpu::{Gpu, driver_version, initialise};
pub use handle::{Handle, new_handle};
