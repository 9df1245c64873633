//! What the reader and the analysis make of whole, cut, damaged and random traces.

mod support;

use gpumem_cli::format::Operation::*;
use gpumem_cli::format::{Event, PREAMBLE_BYTES, Process};
use gpumem_cli::report::analysis::MAX_DEVICES;
use gpumem_cli::report::findings::Findings;
use gpumem_cli::report::perfetto::Export;
use gpumem_cli::report::reader::{Ending, Reader};
use gpumem_cli::report::stacks::Naming;
use gpumem_cli::report::summary::{Growth, Summary};
use gpumem_cli::report::{html, terminal};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;
use support::*;

#[test]
fn a_stored_version_1_trace_keeps_its_figures() {
    let source = |allocations, hits, frees, allocated, waste| {
        json!({"allocations": allocations, "hits": hits, "frees": frees,
               "allocated_bytes": allocated, "rounding_waste_bytes": waste})
    };
    let unfreed = |address, bytes, device, source, ms: u64| {
        json!({"address": address, "bytes": bytes, "device": device, "source": source,
               "allocated_ns": ms * 1_000_000})
    };
    let expected = json!({
        "file": "test", "program": "solver", "host": "node7", "pid": 4242, "rank": 3,
        "visible_devices": "2,3", "gpumem_version": "0.1.0", "duration_ns": 430_000_000,
        "ending": "exited", "bytes_read": FIXTURE.len(), "skipped_records": 0,
        "incomplete": [], "growth": "unknown", "out_of_memory_count": 0, "out_of_memory": [], "launches": 0,
        "pinned": null, "staged": [],
        "leaked_bytes": 5 * MIB, "events": 19, "unmatched_frees": 1,
        // One allocation, one map, and two frees of which one was only put off.
        "time_saved_ns": (100_000 - 300) + (80_000 - 500) + (50_000 - 400),
        "devices": [
            {"device": 0, "peak_in_use_bytes": 4 * MIB, "peak_time_ns": 310_000_000,
             "peak_held_bytes": 5 * MIB, "peak_rounding_waste_bytes": 3 * MIB - 4096,
             "unfreed_bytes": 3 * MIB, "unfreed_blocks": 2, "cached_bytes": 0,
             "peak_waste_with_pages_bytes": 3 * MIB - 4096, "totals": null, "growing_unexplained_bytes": null},
            {"device": 1, "peak_in_use_bytes": 70 * MIB, "peak_time_ns": 418_000_000,
             "peak_held_bytes": 70 * MIB, "peak_rounding_waste_bytes": MIB,
             "unfreed_bytes": 2 * MIB, "unfreed_blocks": 1, "cached_bytes": 0,
             "peak_waste_with_pages_bytes": MIB, "totals": null, "growing_unexplained_bytes": null},
        ],
        "sources": {
            "ncclMemAlloc": source(3, 1, 2, 6 * MIB, 3 * MIB - 4096),
            "cudaMalloc": source(1, 0, 2, 64 * MIB, 0),
            "cudaMallocManaged": source(1, 0, 0, MIB, 0),
            "cudaMallocAsync": source(1, 0, 1, MIB, 0),
            "cuMemMap": source(1, 0, 0, 2 * MIB, 0),
            "gsanMalloc": source(1, 0, 1, 4 * MIB, MIB),
        },
        "ipc": {"exports": 1, "maps": 2, "map_hits": 1, "unmaps": 1},
        "largest_unfreed": [
            unfreed("0x7f0000000000", 2 * MIB, 0, "ncclMemAlloc", 330),
            unfreed("0x7f0042000000", 2 * MIB, 1, "cuMemMap", 416),
            unfreed("0x7f0030000000", MIB, 0, "cudaMallocManaged", 405),
        ],
    });
    assert_eq!(serde_json::to_value(summarize(FIXTURE)).unwrap(), expected);
}

#[test]
fn a_trace_that_the_first_release_wrote_opens_whole() {
    let summary = summarize(RELEASED);
    assert_eq!(
        (summary.ending, summary.bytes_read as usize),
        (Ending::Exited, RELEASED.len())
    );
    assert_eq!((summary.figures.events, summary.skipped_records), (43, 0));
    assert_eq!(summary.leaked_bytes, Some(4 << 20));
}

#[test]
fn a_trace_that_the_second_release_wrote_opens_whole() {
    let summary = summarize(WITH_STACKS);
    assert_eq!(
        (summary.ending, summary.bytes_read as usize),
        (Ending::Exited, WITH_STACKS.len())
    );
    assert_eq!((summary.figures.events, summary.skipped_records), (11, 0));
    assert_eq!(
        (summary.leaked_bytes, summary.growth),
        (Some(240 << 20), Growth::Found)
    );
    let failures = summary
        .out_of_memory
        .iter()
        .map(|it| (it.requested_bytes >> 20, it.stack.frames.len()));
    assert_eq!(Vec::from_iter(failures), [(1024, 3), (40, 3)]);
}

#[test]
fn a_trace_cut_anywhere_opens_up_to_its_last_whole_record() {
    let header = start(Process::default()).len();
    let bytes = trace((0..5).map(|address| event(AllocateMiss, address, MIB)));
    for length in 0..=bytes.len() {
        let summary = summarize(&bytes[..length]);
        assert_eq!(
            summary.figures.events as usize,
            length.saturating_sub(header) / 56
        );
        let whole =
            length == PREAMBLE_BYTES || length >= header && (length - header).is_multiple_of(56);
        assert_eq!(
            summary.ending,
            if whole {
                Ending::Unfinished
            } else {
                Ending::CutShort
            }
        );
        assert_eq!(summary.leaked_bytes, None);
    }
}

#[test]
fn the_zeros_that_a_crashed_node_leaves_end_the_trace() {
    let whole = trace([event(AllocateMiss, 1, MIB)]);
    let summary = summarize(&[&whole[..], &[0; 4096]].concat());
    assert_eq!(
        (summary.ending, summary.figures.events),
        (Ending::Damaged, 1)
    );
    assert_eq!(summary.bytes_read as usize, whole.len());
}

#[test]
fn later_kinds_codes_and_fields_are_passed_over() {
    let mut record = Vec::new();
    append(&mut record, 1, event(AllocateMiss, 1, MIB));
    let (mut new_code, mut longer) = (record.clone(), record);
    new_code[4] = 200;
    longer[0] += 3;
    longer.extend([7; 3]);
    let new_kind = vec![6, 0, 99, 0, 1, 2];
    let summary = summarize(&[trace([]), new_kind, new_code, longer].concat());
    assert_eq!((summary.skipped_records, summary.figures.events), (2, 1));
    assert_eq!(summary.figures.devices[0].peak_in_use_bytes as usize, MIB);
}

#[test]
fn a_reused_address_replaces_a_block_whose_free_was_missed() {
    let elsewhere = Event {
        device: 1,
        ..event(AllocateMiss, 1, MIB)
    };
    let summary = summarize(&trace([event(AllocateMiss, 1, 8 * MIB), elsewhere]));
    let unfreed: Vec<_> = summary
        .figures
        .devices
        .iter()
        .map(|device| device.unfreed_bytes as usize)
        .collect();
    assert_eq!(unfreed, [0, MIB]);
}

#[test]
fn the_first_call_is_no_measure_of_what_a_hit_saves() {
    let first = Event {
        nanoseconds: 300_000_000,
        ..event(AllocateMiss, 1, MIB)
    };
    let summary = summarize(&trace([
        first,
        event(FreeToCache, 1, MIB),
        event(AllocateHit, 1, MIB),
    ]));
    assert_eq!(summary.figures.time_saved_ns, None);
}

#[test]
fn a_free_that_waits_for_the_gpu_is_not_time_lost() {
    let timed = |nanoseconds, operation, address| Event {
        nanoseconds,
        ..event(operation, address, MIB)
    };
    let misses = [timed(900, AllocateMiss, 1), timed(500, AllocateMiss, 2)];
    let reuse = [timed(1_000_000, FreeToCache, 1), timed(20, AllocateHit, 1)];
    let summary = summarize(&trace([misses, reuse].concat()));
    assert_eq!(summary.figures.time_saved_ns, Some(480));
}

#[test]
fn reading_stops_at_the_limit_on_devices() {
    let events = (0..1000).map(|device| Event {
        device,
        ..event(AllocateMiss, 1, 1)
    });
    let summary = summarize(&trace(events));
    assert_eq!(
        (summary.ending, summary.figures.devices.len()),
        (Ending::OverLimit, MAX_DEVICES)
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_damage_gives_consistent_figures_and_every_output(
        edits in prop::collection::vec((0..FIXTURE.len(), 1..9usize, prop_oneof![Just(255u8), 0..10u8, any::<u8>()]), 0..8),
        tail in prop::collection::vec(any::<u8>(), 0..80),
    ) {
        let mut bytes = [FIXTURE, &tail].concat();
        for (at, length, byte) in edits {
            bytes.iter_mut().skip(at).take(length).for_each(|old| *old = byte);
        }
        let Ok(reader) = Reader::new(&bytes[..]) else {
            // Only the preamble and the first record's prefix can make a file no trace at all.
            prop_assert_ne!(&bytes[..PREAMBLE_BYTES + 4], &FIXTURE[..PREAMBLE_BYTES + 4]);
            return Ok(());
        };
        let mut export = Export::new(Box::new(std::io::sink()), 0, 1);
        let track = export.track(&reader.process);
        let traces = [Summary::read("test".into(), reader, &mut Naming::default(), Some(track)).unwrap()];
        prop_assert!(traces[0].bytes_read as usize <= bytes.len());
        for device in &traces[0].figures.devices {
            prop_assert!(device.unfreed_bytes <= device.peak_in_use_bytes);
            prop_assert!(device.peak_in_use_bytes <= device.peak_held_bytes);
            let charted = device.timeline.steps.iter().map(|level| level.held).max();
            prop_assert_eq!(charted, Some(device.peak_held_bytes));
        }
        let (mut output, findings) = (Vec::new(), Findings::new(&traces, Vec::new()));
        terminal::write(&mut output, &findings).unwrap();
        html::write(&mut output, &findings).unwrap();
        prop_assert!(output.len() < 100_000);
    }
}
