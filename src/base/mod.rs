//! What every layer needs: errors, settings, the log, locks, threads and the trace file.

pub mod caller;
pub mod clock;
pub mod config;
pub mod error;
mod libraries;
pub mod loaded;
pub mod logging;
pub mod objects;
pub mod process;
pub mod program;
pub mod readable;
pub mod sync;
pub mod trace;
mod unwind;
pub mod worker;
