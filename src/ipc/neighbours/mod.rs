//! The same user's gpumem processes on one device, which ask each other for memory, and on the
//! node, which ask whose a handle of the driver's is.

pub mod exporters;
pub mod memory;
mod series;
