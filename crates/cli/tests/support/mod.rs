//! Building traces, and running the command on them.
#![allow(dead_code)]

use std::path::Path;
use std::process::Command;

use gpumem_cli::format::{Event, FreeDetail, Operation, Process, Record, Source, encode_preamble};
use gpumem_cli::report::reader::Reader;
use gpumem_cli::report::stacks::Naming;
use gpumem_cli::report::summary::Summary;

/// Never regenerated: it stands for the traces that users have stored.
pub const FIXTURE: &[u8] = include_bytes!("../fixtures/version-1.trace");
/// The library of commit 7ff6009 wrote this one, for `tests/package/command/traced.c 2 10`.
pub const RELEASED: &[u8] = include_bytes!("../fixtures/written-by-0.1.0.trace");
/// The library of commit 47f26b3 wrote this one under `--cache`, for `tests/package/command/sites.c fill`.
pub const WITH_STACKS: &[u8] = include_bytes!("../fixtures/written-with-stacks.trace");
pub const MIB: usize = 1 << 20;

pub fn start(process: Process) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_preamble(&mut bytes);
    Record::Process(process).encode(&mut bytes);
    bytes
}

pub fn event(operation: Operation, address: usize, size: usize) -> Event {
    Event {
        operation,
        source: Source::Nccl,
        device: 0,
        address,
        size,
        requested: size,
        nanoseconds: 0,
        stack: 0,
        handle: 0,
        detail: FreeDetail::Ordinary,
    }
}

pub fn append(bytes: &mut Vec<u8>, time: u64, event: Event) {
    Record::Event {
        time,
        thread: 1,
        event,
    }
    .encode(bytes);
}

/// One event each microsecond.
pub fn trace(events: impl IntoIterator<Item = Event>) -> Vec<u8> {
    let mut bytes = start(Process::default());
    for (index, event) in (1..).zip(events) {
        append(&mut bytes, index * 1000, event);
    }
    bytes
}

pub fn summarize(bytes: &[u8]) -> Summary {
    Summary::read(
        "test".into(),
        Reader::new(bytes).unwrap(),
        &mut Naming::default(),
        None,
    )
    .unwrap()
}

/// Standard output on success, and standard error on failure.
pub fn report(folder: &Path, arguments: &[&str]) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_gpumem"));
    let output = command
        .current_dir(folder)
        .arg("report")
        .args(arguments)
        .env("NO_COLOR", "1")
        .output()
        .unwrap();
    match output.status.code() {
        Some(0) => Ok(String::from_utf8(output.stdout).unwrap()),
        Some(1) => Err(String::from_utf8(output.stderr).unwrap()),
        _ => panic!("{output:?}"),
    }
}
