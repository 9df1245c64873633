//! `gpumem report` as a user runs it.

mod support;

use std::fs::{self, File};

use gpumem_cli::format::Operation::*;
use gpumem_cli::format::Process;
use serde_json::{Value, json};
use support::*;
use tempfile::TempDir;

fn folder_with(files: &[(&str, &[u8])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    for (name, bytes) in files {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    folder
}

fn read_json(folder: &TempDir, name: &str) -> Value {
    serde_json::from_slice(&fs::read(folder.path().join(name)).unwrap()).unwrap()
}

#[test]
fn the_headlines_give_the_figures() {
    let folder = folder_with(&[("a.trace", FIXTURE)]);
    let text = report(folder.path(), &["a.trace"]).unwrap();
    let expected = "\
1 trace, 19 events, 430 ms
  Peak in use            70 MiB  rank 3, device 1
  Growing               unknown  the traces cannot rule it out
  Left at exit            5 MiB  3 blocks, growing or not
  Peak rounding waste     3 MiB  rank 3, device 0
  Cache hit rate          20.0%  1 of 5 allocations
  Time saved             229 µs  a low estimate, summed over processes
";
    assert!(text.contains(expected), "{text}");
    assert!(
        text.starts_with("Verdict") && text.contains("Note: a.trace comes from an older gpumem")
    );
}

#[test]
fn a_name_or_a_folder_finds_each_rank_once_and_in_order() {
    let of_rank = |rank| {
        start(Process {
            rank: Some(rank),
            ..Process::default()
        })
    };
    let folder = folder_with(&[
        ("job.rank10.trace", &of_rank(10)),
        ("job.rank2.trace", &of_rank(2)),
        ("job.rank2.log", b"text"),
    ]);
    for names in [
        &["job.trace"][..],
        &["."],
        &["job.rank10.trace", "job.trace", "."],
    ] {
        let found: Value =
            serde_json::from_str(&report(folder.path(), &[names, &["--json"]].concat()).unwrap())
                .unwrap();
        let ranks: Vec<_> = found["traces"]
            .as_array()
            .unwrap()
            .iter()
            .map(|trace| &trace["rank"])
            .collect();
        assert_eq!(ranks, [2, 10]);
    }
}

#[test]
fn bad_input_is_refused_with_one_line() {
    let later = [&FIXTURE[..8], &[2, 0, 0, 0], &FIXTURE[12..]].concat();
    let folder = folder_with(&[
        ("a.trace", FIXTURE),
        ("huge", FIXTURE),
        ("later", &later),
        ("text", b"hello"),
    ]);
    let huge = File::options()
        .write(true)
        .open(folder.path().join("huge"))
        .unwrap();
    huge.set_len(65 << 30).unwrap();
    for (arguments, cause) in [
        (&["text"][..], "text: not a gpumem trace"),
        (&["later"], "format version 2"),
        (&["a.trace", "huge"], "huge: 65 GiB is more than the 64 GiB"),
        (&["missing"], "missing: no such file"),
        (&["a.trace", "--binaries", "text"], "text is not a folder"),
        (&["/dev/zero"], "not a regular file"),
        (
            &["--html", "later", "a.trace"],
            "will not overwrite the trace later",
        ),
        (
            &["a.trace", "--html", "no/page.html"],
            "cannot write no/page.html",
        ),
        (&["a.trace", "--html", "/dev/full"], "No space left"),
        (&["a.trace", "--perfetto", "/dev/full"], "No space left"),
    ] {
        let error = report(folder.path(), arguments).unwrap_err();
        assert!(
            error.contains(cause) && error.lines().count() == 1,
            "{error}"
        );
    }
}

#[test]
fn text_in_a_trace_stays_text() {
    let name = "</title><img src=x>\"\\\n\x1b[2J";
    let mut bytes = start(Process {
        program: name.into(),
        host: name.into(),
        ..Process::default()
    });
    append(&mut bytes, 1, event(AllocateMiss, 1, MIB));
    let folder = folder_with(&[("<img>.trace", &bytes)]);
    let text = report(
        folder.path(),
        &[".", "--html", "page", "--perfetto", "export"],
    )
    .unwrap();
    assert!(text.contains(r"\n\u{1b}[2J"), "{text}");
    let page = fs::read_to_string(folder.path().join("page")).unwrap();
    assert!(page.contains("&lt;img src=x&gt;&quot;") && !page.contains("<img"));
    assert_eq!(
        read_json(&folder, "export")["traceEvents"][0]["args"]["name"],
        format!("pid 0: {name} on {name}")
    );
}

#[test]
fn the_page_has_a_chart_for_each_device_and_needs_nothing_else() {
    let folder = folder_with(&[("a.trace", FIXTURE)]);
    report(folder.path(), &["a.trace", "--html", "page"]).unwrap();
    let page = fs::read_to_string(folder.path().join("page")).unwrap();
    assert!(page.contains("rank 3, device 0: peak 4 MiB at 310 ms"));
    assert!(page.contains("rank 3, device 1: peak 70 MiB at 418 ms"));
    assert!(!page.contains("://") && !page.contains(" src="));
}

#[test]
fn the_export_has_each_call_and_the_levels() {
    let folder = folder_with(&[("a.trace", FIXTURE)]);
    report(folder.path(), &["a.trace", "--perfetto", "export"]).unwrap();
    let export = read_json(&folder, "export");
    let of_phase = |phase: &str| -> Vec<&Value> {
        export["traceEvents"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|event| event["ph"] == phase)
            .collect()
    };
    assert_eq!(of_phase("X").len(), 19);
    assert_eq!(
        *of_phase("X")[1],
        json!({"ph": "X", "pid": 1, "tid": 4242, "ts": 309_900.0, "dur": 100.0, "name": "allocate", "cat": "ncclMemAlloc",
               "args": {"device": 0, "address": "0x7f0010000000", "bytes": 2 * MIB, "requested": MIB}})
    );
    assert_eq!(
        *of_phase("C")[2],
        json!({"ph": "C", "pid": 1, "ts": 320_000.0, "name": "device 0",
               "args": {"bytes in use": 2 * MIB, "bytes with cache": 4 * MIB}})
    );
}
