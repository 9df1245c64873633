//! The mechanisms for following a program: hooks on the driver's entry points, what they have seen
//! of contexts and captures, the free-hook chain, and forwarding of interposed calls.

pub mod captures;
pub mod context_devices;
pub mod contexts;
pub mod fence;
pub mod forward;
pub mod hooks;
mod image;
pub mod launches;
pub mod patch;
pub mod stub;

pub use patch::{is_active, looks_intact, verify};
