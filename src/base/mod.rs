//! What every layer needs: errors, settings, the log, locks, threads and the trace file.

pub mod clock;
pub mod config;
pub mod error;
pub mod host_memory;
pub mod launcher;
pub mod libraries;
pub mod loaded;
pub mod logging;
pub mod process;
pub mod program;
pub mod readable;
pub mod sync;
pub mod trace;
pub mod unwind;
pub mod worker;
