//! A long trace. Alone in its process, whose children's peak memory it reads.

mod support;

use std::fs::{self, File};
use std::io::Write;

use gpumem_cli::format::Operation::*;
use serde_json::Value;
use support::*;

/// Counts the parent's memory at the spawn too, so the trace is never held whole here.
fn children_peak_bytes() -> i64 {
    // SAFETY: all-zero is a valid `rusage`, and it outlives the call.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage.ru_maxrss * 1024
    }
}

#[test]
fn a_million_events_take_little_memory_and_export_their_peak() {
    let folder = tempfile::tempdir().unwrap();
    let mut file = File::create(folder.path().join("long")).unwrap();
    let mut bytes = trace([]);
    for address in 0..500_000 {
        let size = if address == 333_333 { 77 * MIB } else { MIB };
        append(
            &mut bytes,
            address as u64,
            event(AllocateMiss, address, size),
        );
        append(&mut bytes, address as u64, event(Free, address, size));
        if address % 1000 == 999 {
            file.write_all(&std::mem::take(&mut bytes)).unwrap();
        }
    }
    let text = report(
        folder.path(),
        &["long", "--html", "page", "--perfetto", "export"],
    )
    .unwrap();
    assert!(text.contains("1,000,000 events"), "{text}");
    assert!(
        children_peak_bytes() < 16 << 20,
        "{}",
        children_peak_bytes()
    );

    let export = fs::read_to_string(folder.path().join("export")).unwrap();
    assert!(!export.contains(r#""ph":"X""#));
    assert!(export.contains(&format!(r#""bytes in use":{},"#, 77 * MIB)));
    let last: Value = serde_json::from_str(export.lines().nth_back(1).unwrap()).unwrap();
    assert_eq!(last["args"]["bytes in use"], 0);
}
