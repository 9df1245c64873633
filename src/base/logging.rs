//! The `log` back end: one line on standard error for each record, naming the rank.

use std::os::fd::BorrowedFd;

use log::{Level, LevelFilter, Log, Metadata, Record};
use nix::sys::signal::Signal::{SIGPIPE, SIGXFSZ};
use rustix::io::Errno;

use super::process;

const RANK_VARIABLES: [&str; 5] = [
    "PMI_RANK",
    "PMIX_RANK",
    "OMPI_COMM_WORLD_RANK",
    "SLURM_PROCID",
    "RANK",
];

/// The rank that the job's launcher gave this process.
pub fn rank() -> Option<u32> {
    RANK_VARIABLES
        .iter()
        .find_map(|name| std::env::var(name).ok()?.trim().parse().ok())
}

pub fn start(level: LevelFilter) {
    // A Rust program that links the crate keeps its own logger and level.
    if log::set_logger(&StandardError).is_ok() {
        log::set_max_level(level);
    }
}

/// Writes a line whatever the level, for output that a setting of its own asks for.
pub fn write_line(level: Level, text: std::fmt::Arguments) {
    let who = match rank() {
        Some(rank) => format!("rank {rank}"),
        None => format!("pid {}", std::process::id()),
    };
    let level = match level {
        Level::Error => "error",
        Level::Warn => "warning",
        Level::Info => "info",
        Level::Debug | Level::Trace => "debug",
    };
    write_text(&format!(
        "gpumem[{who}] {level}: {}\n",
        one_line(&text.to_string())
    ));
}

/// Writes to standard error with one call and no lock, so that ranks' lines do not mix and a forked
/// child cannot hang. A closed pipe or `ulimit -f` loses the text, and does not end the process.
pub fn write_text(text: &str) {
    // SAFETY: asking the kernel to write harms no file, whoever has the descriptor.
    let _ = write_without_signal(unsafe { BorrowedFd::borrow_raw(libc::STDERR_FILENO) }, text);
}

/// Writes `text` with one call. A closed pipe or `ulimit -f` gives an error instead of a fatal signal.
pub fn write_without_signal(file: BorrowedFd, text: &str) -> rustix::io::Result<usize> {
    let fatal = SIGPIPE | SIGXFSZ;
    let _blocked = process::block_signals(&fatal);
    let outcome = rustix::io::write(file, text.as_bytes());
    if matches!(outcome, Err(Errno::PIPE | Errno::FBIG)) {
        // SAFETY: all-zero is a valid time.
        unsafe { libc::sigtimedwait(fatal.as_ref(), std::ptr::null_mut(), &std::mem::zeroed()) };
    }
    outcome
}

pub fn one_line(text: &str) -> String {
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    line
}

struct StandardError;

impl Log for StandardError {
    fn enabled(&self, metadata: &Metadata) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record) {
        write_line(record.level(), *record.args());
    }

    fn flush(&self) {}
}
