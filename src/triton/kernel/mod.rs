//! What a kernel compiler's runtime asks of the driver: loading, occupancy and TMA descriptors.
//!
//! Images, handles and shapes are checked here first, because the driver would read past a short image and
//! follow a stale handle. Descriptors cover only dense tensors of one or two dimensions.

mod image;
pub mod module;
pub mod tma;
