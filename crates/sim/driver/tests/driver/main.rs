//! The simulated driver, through its exported entry points. Each test has a process of its own.

#[macro_use]
mod support;

mod devices;
mod entry_points;
mod giving_back;
mod memory;
mod sharing;
mod streams;
