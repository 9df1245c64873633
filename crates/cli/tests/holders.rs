//! Who holds the memory and what grows, for made-up programs, and any mix of the records about them.

mod support;

use std::collections::{BTreeMap, BTreeSet};

use gpumem_cli::format::Operation::*;
use gpumem_cli::format::*;
use gpumem_cli::report::findings::Findings;
use gpumem_cli::report::perfetto::Export;
use gpumem_cli::report::reader::Reader;
use gpumem_cli::report::stacks::Naming;
use gpumem_cli::report::summary::{Growth, Summary};
use gpumem_cli::report::{html, terminal};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use support::*;

const SECOND: u64 = 1_000_000_000;
const LINES: u32 = 4;

/// Its stack N is line N of one file. Each call takes a microsecond.
struct Program {
    bytes: Vec<u8>,
    time: u64,
    launches: u64,
    blocks: usize,
}

impl Program {
    fn new() -> Program {
        let mut bytes = start(Process {
            records_gaps: true,
            ..Process::default()
        });
        for line in 1..=LINES {
            let frame = PythonFrame {
                line,
                file: "job.py".into(),
                function: "main".into(),
            };
            Record::PythonFrame(line, frame).encode(&mut bytes);
            Record::Stack(
                line,
                Stack {
                    is_cut: false,
                    frames: vec![line],
                },
            )
            .encode(&mut bytes);
        }
        Program {
            bytes,
            time: 0,
            launches: 0,
            blocks: 0,
        }
    }

    fn tick(&mut self) -> u64 {
        self.time += 1000;
        self.time
    }

    fn allocate(&mut self, stack: u32, requested: usize) -> usize {
        self.blocks += 1;
        let (time, rounded) = (
            self.tick(),
            event(AllocateMiss, self.blocks, requested.next_multiple_of(MIB)),
        );
        append(
            &mut self.bytes,
            time,
            Event {
                stack,
                requested,
                ..rounded
            },
        );
        self.blocks
    }

    fn free(&mut self, block: usize) {
        let time = self.tick();
        append(&mut self.bytes, time, event(Free, block, 0));
    }

    fn end_context_of(&mut self, blocks: Vec<usize>) {
        for block in blocks {
            let (time, detail) = (self.tick(), FreeDetail::WithContext);
            append(
                &mut self.bytes,
                time,
                Event {
                    detail,
                    ..event(Free, block, 0)
                },
            );
        }
    }

    fn launch(&mut self, count: u64) {
        self.launches += count;
        let (time, count) = (self.tick(), self.launches);
        Record::Launches { time, count }.encode(&mut self.bytes);
    }

    /// Each step allocates at line 1, keeps the block and launches kernels.
    fn steps(&mut self, steps: usize, launches: u64) -> Vec<usize> {
        let step = |_| (self.allocate(1, MIB), self.launch(launches)).0;
        (0..steps).map(step).collect()
    }

    /// The sizes are in MiB.
    fn read(&mut self, stack: u32, taken: u64, process: u64) {
        let (taken, process) = (taken.saturating_mul(1 << 20), process << 20);
        let (time, reading) = (
            self.tick(),
            Reading {
                stack,
                taken,
                process,
                ..Reading::default()
            },
        );
        Record::Reading { time, reading }.encode(&mut self.bytes);
    }

    fn run_out(&mut self) {
        let (time, failure) = (self.tick(), OutOfMemory::default());
        Record::OutOfMemory {
            time,
            failure,
            neighbours: None,
        }
        .encode(&mut self.bytes);
    }

    fn exit(mut self) -> Summary {
        Record::Exit { time: self.tick() }.encode(&mut self.bytes);
        summarize(&self.bytes)
    }
}

type Named = (&'static str, fn(&mut Program));

fn growth_of(run: impl FnOnce(&mut Program)) -> Growth {
    let mut program = Program::new();
    run(&mut program);
    program.exit().growth
}

#[test]
fn leaks_grow() {
    let leaks: [Named; 13] = [
        ("beneath an early, larger block", |job| {
            let block = job.allocate(1, 1024 * MIB);
            job.free(block);
            job.steps(500, 1);
        }),
        ("with no other call, until a reset", |job| {
            let blocks = job.steps(100, 0);
            job.end_context_of(blocks);
        }),
        ("until a reset, after which it goes on", |job| {
            let blocks = job.steps(100, 1);
            job.end_context_of(blocks);
            job.allocate(2, 64);
        }),
        ("at each step", |job| drop(job.steps(1000, 300))),
        ("at four steps", |job| drop(job.steps(4, 300))),
        ("with no other call", |job| drop(job.steps(10, 0))),
        ("from half way", |job| {
            job.launch(10_000);
            job.steps(100, 100);
        }),
        ("before a short last phase", |job| {
            job.steps(100, 100);
            job.launch(3000);
        }),
        ("after a library has allocated much more often", |job| {
            (0..500).for_each(|_| _ = job.allocate(2, MIB));
            job.steps(20, 1);
        }),
        ("before a slow exit", |job| {
            job.steps(100, 1);
            job.time += 10 * SECOND;
        }),
        ("in a list that is freed at the very end", |job| {
            let blocks = job.steps(100, 100);
            blocks.into_iter().for_each(|block| job.free(block));
        }),
        ("in a buffer that is replaced by a larger one", |job| {
            for size in 1..50 {
                let block = job.allocate(1, size * MIB);
                job.launch(10);
                job.free(block);
            }
            job.allocate(1, 50 * MIB);
        }),
        (
            "at the very end, until memory runs out and all is freed",
            |job| {
                job.launch(1_000_000);
                let blocks = job.steps(20, 0);
                job.run_out();
                blocks.into_iter().for_each(|block| job.free(block));
                job.time += 5 * SECOND;
            },
        ),
    ];
    for (name, leak) in leaks {
        assert_eq!(growth_of(leak), Growth::Found, "{name}");
    }
}

#[test]
fn healthy_programs_do_not() {
    let programs: [Named; 13] = [
        (
            "replaces a buffer with one that is a few bytes larger",
            |job| {
                let mut block = job.allocate(1, 64 * MIB);
                for step in 0..1000 {
                    job.free(block);
                    block = job.allocate(1, 64 * MIB + step);
                    job.launch(1);
                }
            },
        ),
        ("leaves what it has set up to a reset", |job| {
            let blocks = job.steps(100, 0);
            job.launch(1000);
            job.end_context_of(blocks);
        }),
        ("warms up, and needs one more block late", |job| {
            job.steps(200, 3);
            job.launch(50_000);
            job.steps(1, 100);
        }),
        ("sets up in a loop, and launches once", |job| {
            job.steps(100, 0);
            job.launch(1);
        }),
        ("starts a library, and launches a few kernels", |job| {
            job.steps(100, 0);
            job.launch(2);
            job.steps(100, 0);
            job.launch(10);
        }),
        ("sets up, and then works unseen", |job| {
            job.steps(100, 0);
            job.time += 2 * SECOND;
        }),
        ("sets up with kernels, and then works unseen", |job| {
            job.steps(100, 1);
            job.time += 100 * SECOND;
        }),
        ("frees all that it gathered, and goes on", |job| {
            let blocks = job.steps(100, 100);
            blocks.into_iter().for_each(|block| job.free(block));
            job.launch(1);
        }),
        ("fills a few arrays, and frees them", |job| {
            let blocks = job.steps(8, 1);
            blocks.into_iter().for_each(|block| job.free(block));
        }),
        ("allocates many at once, and frees them", |job| {
            let blocks = job.steps(100, 0);
            blocks.into_iter().for_each(|block| job.free(block));
        }),
        ("tries one size after another", |job| {
            for size in 1..50 {
                let block = job.allocate(1, size * MIB);
                job.launch(10);
                job.free(block);
            }
        }),
        ("keeps the last ten results", |job| {
            for step in 0..1000 {
                let block = job.steps(1, 10)[0];
                if step >= 10 {
                    job.free(block - 10);
                }
            }
        }),
        ("recovers from a failure as it warms up", |job| {
            job.steps(50, 5);
            job.run_out();
            job.steps(1, 20_000);
        }),
    ];
    for (name, program) in programs {
        assert_eq!(growth_of(program), Growth::None, "{name}");
    }
}

#[test]
fn a_rise_at_the_very_end_gets_a_note_and_no_all_clear() {
    let mut program = Program::new();
    program.launch(50_000);
    program.steps(30, 10);
    let summary = program.exit();
    assert_eq!(summary.growth, Growth::Unknown);
    assert!(summary.notes()[0].contains("the memory of job.py:1 rises"));
}

#[test]
fn a_process_that_did_not_exit_gets_no_all_clear() {
    let mut program = Program::new();
    program.steps(2, 1000);
    assert_eq!(summarize(&program.bytes).growth, Growth::Unknown);
}

#[test]
fn a_job_that_others_crowd_out_is_not_called_growing() {
    let growth = |is_same_job| {
        let mut program = Program::new();
        program.steps(20, 1);
        let (time, capacity) = (program.tick(), 100 * MIB as u64);
        let failure = OutOfMemory {
            capacity,
            ..OutOfMemory::default()
        };
        let neighbours = Some(vec![Neighbour {
            bytes: 80 * MIB as u64,
            is_same_job,
            ..Neighbour::default()
        }]);
        Record::OutOfMemory {
            time,
            failure,
            neighbours,
        }
        .encode(&mut program.bytes);
        program.exit().growth
    };
    assert_eq!(
        [growth(true), growth(false)],
        [Growth::Found, Growth::Unknown]
    );
}

#[test]
fn a_module_that_comes_and_goes_is_charged_once() {
    let mut program = Program::new();
    program.read(1, UNKNOWN, 500);
    for _ in 0..40 {
        program.read(2, 2, 502);
        program.launch(10);
        program.read(0, 0, 500);
    }
    let summary = program.exit();
    let totals = summary.figures.devices[0].totals.as_ref().unwrap();
    assert_eq!(
        (totals.contexts_and_modules_bytes, totals.unexplained_bytes),
        (Some(502 << 20), Some(0))
    );
    assert_eq!(summary.growth, Growth::None);
}

#[test]
fn a_call_is_charged_only_what_both_the_device_and_the_process_gained() {
    let mut program = Program::new();
    program.read(0, 0, 100);
    // Another process took 300 MiB during the first call, and this one 50 before the second.
    program.read(1, 304, 104);
    program.read(2, 2, 156);
    let traces = [program.exit()];
    let lines = Findings::new(&traces, Vec::new()).driver_lines;
    let charged = Vec::from_iter(lines.iter().map(|line| line.total.at_end_bytes >> 20));
    assert_eq!(charged, [4, 2]);
}

#[test]
fn a_reading_without_the_pools_shows_only_a_rise_that_they_cannot_explain() {
    // The process ends with `process` MiB, after one more call of `source`. All sizes are in MiB.
    let unexplained = |source, operation, launches, process: u64| {
        let mut program = Program::new();
        let call = |program: &mut Program, source, operation, address| {
            let (time, event) = (program.tick(), event(operation, address, 64 * MIB));
            append(
                &mut program.bytes,
                time,
                Event {
                    source,
                    stack: 1,
                    ..event
                },
            );
        };
        let read = |program: &mut Program, process: u64, unused_in_pools, reserved_for_graphs| {
            let (time, process) = (program.tick(), process << 20);
            let reading = Reading {
                process,
                unused_in_pools,
                reserved_for_graphs,
                ..Reading::default()
            };
            Record::Reading { time, reading }.encode(&mut program.bytes);
        };
        call(&mut program, Source::Pool, AllocateMiss, 1);
        call(&mut program, Source::Graph, AllocateMiss, 2);
        read(&mut program, 64 + 64 + 96, 96 << 20, 64 << 20);
        call(
            &mut program,
            source,
            operation,
            if operation == Free { 1 } else { 3 },
        );
        program.launch(launches);
        read(&mut program, process, UNKNOWN, UNKNOWN);
        let device = program.exit().figures.devices.remove(0);
        assert!(device.totals.unwrap().unused_in_pools_bytes <= (96 + 64) << 20);
        device.growing_unexplained_bytes.map(|bytes| bytes >> 20)
    };
    assert_eq!(
        unexplained(Source::Nccl, AllocateMiss, 0, 224 + 64 + 40),
        Some(40)
    );
    assert_eq!(unexplained(Source::Pool, Free, 0, 224 + 40), Some(40));
    // The pool may have kept a block that was freed, or have given back all that it had.
    assert_eq!(unexplained(Source::Pool, Free, 0, 224), None);
    assert_eq!(unexplained(Source::Pool, Free, 0, 64), None);
    // The pools may have grown by any amount in these calls.
    assert_eq!(unexplained(Source::Pool, AllocateMiss, 0, 1000), None);
    assert_eq!(unexplained(Source::Graph, AllocateMiss, 0, 1000), None);
    assert_eq!(unexplained(Source::Nccl, AllocateMiss, 1, 1000), None);
}

fn any_record() -> impl Strategy<Value = Record> {
    let id = || prop_oneof![8 => 0..8u32, 1 => any::<u32>()];
    let number = || prop_oneof![0..5000u64, any::<u64>(), Just(u64::MAX)];
    let text = || {
        prop::sample::select(vec![
            "",
            "/",
            "/dev/zero",
            "/proc/self/mem",
            "libnccl.so",
            "</script><img>\x1b[2J\"é",
        ])
        .prop_map(String::from)
    };
    let operation = prop::sample::select(vec![
        AllocateMiss,
        AllocateHit,
        Free,
        FreeToCache,
        Release,
        MapMiss,
        Unmap,
        Stage,
        Other,
    ]);
    let source = {
        use Source::*;
        prop::sample::select(vec![
            Nccl, Malloc, Managed, Pool, Vmm, Pinned, Registered, Graph, Array, Pitched,
        ])
    };
    prop_oneof![
        8 => (operation, source, 0..6usize, number(), -1..2, id(), number()).prop_map(|(operation, source, address, size, device, stack, time)| {
            let detail = [FreeDetail::Ordinary, FreeDetail::NotReusable, FreeDetail::WithContext][time as usize % 3];
            let event = Event { source, device, stack, detail, nanoseconds: time, handle: size % 3, ..event(operation, address, size as usize) };
            Record::Event { time, thread: 1, event }
        }),
        2 => (0..6usize, 1..3usize, -1..2, id(), prop_oneof![0..3u64, number()], number()).prop_map(|(address, size, device, stack, handle, time)| {
            let event = Event { source: Source::Vmm, device, stack, handle, ..event(AllocateMiss, address, size) };
            Record::Event { time, thread: 1, event }
        }),
        1 => (id(), text(), any::<bool>(), any::<Vec<u8>>()).prop_map(|(id, path, is_program, build_id)| {
            Record::Binary(id, Binary { is_program, build_id, path, ..Binary::default() })
        }),
        2 => (id(), id(), number()).prop_map(|(id, binary, offset)| Record::NativeFrame(id, NativeFrame { binary, offset })),
        1 => (id(), id(), text(), text()).prop_map(|(id, line, file, function)| Record::PythonFrame(id, PythonFrame { line, file, function })),
        2 => (id(), any::<bool>(), prop::collection::vec(id(), 0..4)).prop_map(|(id, is_cut, frames)| Record::Stack(id, Stack { is_cut, frames })),
        1 => (number(), -1..3, id(), number(), number()).prop_map(|(time, device, stack, capacity, free)| {
            let failure = OutOfMemory { device, stack, capacity, free, requested: free, cached: free, held_by_peers: free };
            let other = Neighbour { pid: stack, bytes: free, is_same_job: device == 0, name: "<img>\x1b[2J".into() };
            Record::OutOfMemory { time, failure, neighbours: (device > -1).then(|| vec![other; stack as usize % 12]) }
        }),
        4 => (number(), -1..2, id(), any::<bool>(), [number(), number(), number(), number()]).prop_map(|(time, device, stack, ended_context, [taken, used, process, spare])| {
            let reading = Reading { device, stack, taken, ended_context, capacity: used, used, process, unused_in_pools: spare, reserved_for_graphs: taken };
            Record::Reading { time, reading }
        }),
        1 => (number(), text()).prop_map(|(time, why)| Record::Gap { time, gap: Gap { cause: Cause::Late, why } }),
        1 => (number(), number()).prop_map(|(time, count)| Record::Launches { time, count }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn each_line_holds_what_a_plain_replay_gives(calls in prop::collection::vec((0..=LINES, 1..3 * MIB), 1..60)) {
        let (mut program, mut live) = (Program::new(), Vec::<(usize, u32, usize)>::new());
        let (mut peak, mut at_peak) = (0, Vec::new());
        for (line, number) in calls {
            match line {
                0 if live.is_empty() => {}
                0 => program.free(live.swap_remove(number % live.len()).0),
                _ => live.push((program.allocate(line, number), line, number)),
            }
            let level = live.iter().map(|block| block.2.next_multiple_of(MIB)).sum();
            if level > peak {
                (peak, at_peak) = (level, live.clone());
            }
        }
        let traces = [program.exit()];
        let lines = Findings::new(&traces, Vec::new()).lines;
        for line in 1..=LINES {
            let sum = |blocks: &[(usize, u32, usize)]| blocks.iter().filter(|block| block.1 == line).map(|block| block.2 as u64).sum();
            let found = lines.iter().find(|found| found.key.place() == format!("job.py:{line}"));
            let found = found.map_or((0, 0), |found| (found.total.at_peak_bytes, found.total.at_end_bytes));
            prop_assert_eq!(found, (sum(&at_peak), sum(&live)));
        }
    }

    #[test]
    fn a_handle_counts_once_for_as_long_as_it_is_mapped(calls in prop::collection::vec((0..4u64, 0..8usize), 1..60)) {
        let (mut program, mut mapped, mut peak) = (Program::new(), BTreeMap::new(), 0);
        let held = |mapped: &BTreeMap<usize, u64>| (BTreeSet::from_iter(mapped.values()).len() * MIB) as u64;
        // Handle 0 stands for an unmap. A map over a live mapping is what a missed unmap looks like.
        for (handle, address) in calls {
            let operation = match (handle, mapped.remove(&address)) {
                (0, None) => continue,
                (0, Some(_)) => Free,
                _ => AllocateMiss,
            };
            mapped.extend((handle != 0).then_some((address, handle)));
            peak = held(&mapped).max(peak);
            let (time, event) = (program.tick(), event(operation, address, MIB));
            append(&mut program.bytes, time, Event { source: Source::Vmm, stack: 1, handle, ..event });
        }
        let summary = program.exit();
        prop_assert_eq!((summary.peak(), summary.leaked_bytes), (peak, Some(held(&mapped))));
        prop_assert_eq!(summary.figures.unmatched_frees, 0);
    }

    #[test]
    fn a_record_reads_back_as_it_was_written(record in any_record()) {
        let mut bytes = Vec::new();
        record.encode(&mut bytes);
        prop_assert_eq!(Record::decode(bytes[2].into(), &bytes[PREFIX_BYTES..]), Ok(Some(record)));
    }

    #[test]
    fn any_records_with_any_damage_give_every_output(
        records in prop::collection::vec(any_record(), 0..60),
        edits in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 0..2),
    ) {
        let mut bytes = Program::new().bytes;
        let header = start(Process::default()).len();
        records.iter().for_each(|record| record.encode(&mut bytes));
        for (at, byte) in edits {
            *at.get_mut(&mut bytes[header..]) = byte;
        }
        let (reader, mut naming) = (Reader::new(&bytes[..]).unwrap(), Naming::default());
        let mut export = Export::new(Box::new(std::io::sink()), 0, 1);
        let track = export.track(&reader.process);
        let traces = [Summary::read("test".into(), reader, &mut naming, Some(track)).unwrap()];
        let findings = Findings::new(&traces, naming.symbols.notes());
        let held: u64 = findings.libraries.iter().map(|group| group.total.at_end_bytes).sum();
        prop_assert!(held <= traces[0].figures.devices.iter().map(|device| device.unfreed_bytes).sum());
        prop_assert!(findings.incomplete.is_empty() || findings.growth != Growth::None);
        let has_reason = !(findings.incomplete.is_empty() && findings.notes.is_empty());
        prop_assert!(has_reason || findings.growth != Growth::Unknown);
        let (mut text, mut page) = (Vec::new(), Vec::new());
        terminal::write(&mut text, &findings).unwrap();
        html::write(&mut page, &findings).unwrap();
        serde_json::to_string(&findings).unwrap();
        prop_assert!(!String::from_utf8(text).unwrap().contains("\x1b[2J"));
        prop_assert!(!String::from_utf8(page).unwrap().contains("<img"));
    }
}
