//! The allocator behind GSan, Triton's global memory sanitizer.
//!
//! An instrumented kernel finds a byte's shadow by arithmetic on its address. So all memory lies in one
//! aligned reservation, laid out as Triton expects (`layout.rs`), where an allocation's place (`space.rs`)
//! decides that of its shadow. Each rank's clocks lie in a second reservation (`setup.rs`).
//!
//! Only the Triton releases in `layout.rs` are known, and all devices must have the same number of SMs. The
//! first use of a device freezes the configuration.

pub mod allocation;
pub mod handle;
pub mod layout;
pub mod options;
mod segment;
pub mod setup;
pub mod space;
mod spare;
