//! The verdict on made-up programs whose costs are known.

mod support;

use gpumem_cli::format::Operation::*;
use gpumem_cli::format::{Event, Operation, Process, Record, Source};
use gpumem_verdict::Verdict;
use support::*;

const ALLOCATION: u64 = 60_000;
const FREE: u64 = 40_000;
const KERNEL: u64 = 1_000_000;

struct Program {
    bytes: Vec<u8>,
    time: u64,
    launches: u64,
}

impl Program {
    fn new(is_caching: bool) -> Program {
        let bytes = start(Process {
            is_caching,
            ..Process::default()
        });
        Program {
            bytes,
            time: 0,
            launches: 0,
        }
    }

    fn call(&mut self, operation: Operation, address: usize, size: usize, nanoseconds: u64) {
        self.time += nanoseconds;
        let event = Event {
            source: Source::Malloc,
            nanoseconds,
            ..event(operation, address, size)
        };
        append(&mut self.bytes, self.time, event);
    }

    fn launch(&mut self) {
        self.launches += 1;
        let (time, count) = (self.time, self.launches);
        Record::Launches { time, count }.encode(&mut self.bytes);
    }

    /// The step's first free waits for its kernel.
    fn step(&mut self, sizes: &[usize], kernel: u64) {
        let blocks = || (1..).map(|index| index << 32).zip(sizes);
        blocks().for_each(|(address, &size)| self.call(AllocateMiss, address, size, ALLOCATION));
        self.launch();
        for (index, (address, &size)) in blocks().enumerate() {
            self.call(
                Free,
                address,
                size,
                FREE + if index == 0 { kernel } else { 0 },
            );
        }
    }

    fn verdict(self) -> (Verdict, String) {
        let verdict = summarize(&self.bytes).figures.verdict;
        let text = verdict.sentences(Vec::new()).join(" ");
        (verdict, text)
    }
}

fn is_near(found: u64, expected: u64) -> bool {
    found.abs_diff(expected) < expected / 20
}

#[test]
fn a_loop_would_save_its_calls_but_not_its_waits() {
    let mut program = Program::new(false);
    (0..100).for_each(|_| program.step(&[4 * MIB; 4], KERNEL));
    let (verdict, text) = program.verdict();
    let calls = 400 * (ALLOCATION + FREE);
    assert!(
        is_near(verdict.allocators["cudaMalloc"].time_ns, calls),
        "{verdict:?}"
    );
    assert!(is_near(verdict.would_save_ns, calls), "{verdict:?}");
    assert!(
        text.starts_with("--cache would save about 38.8 ms") && text.contains("Next: add --cache"),
        "{text}"
    );
}

#[test]
fn a_job_whose_frees_only_wait_gains_nothing() {
    let mut program = Program::new(false);
    (0..100).for_each(|_| program.step(&[4 * MIB], 100 * KERNEL));
    let (_, text) = program.verdict();
    assert!(
        text.starts_with("gpumem will not help this job. Allocation took 0.1%"),
        "{text}"
    );
}

#[test]
fn a_wait_for_work_that_is_no_launch_is_not_taken_for_a_cost() {
    let mut program = Program::new(false);
    for _ in 0..100 {
        program.call(AllocateMiss, 1 << 32, 4 * MIB, ALLOCATION);
        program.call(Free, 1 << 32, 4 * MIB, 100 * KERNEL);
    }
    assert!(
        program
            .verdict()
            .1
            .starts_with("gpumem will not help this job.")
    );
}

#[test]
fn a_reused_block_that_is_too_large_counts_as_the_caches_cost() {
    let mut program = Program::new(true);
    program.call(AllocateMiss, 1 << 32, 64 * MIB, ALLOCATION);
    program.call(FreeToCache, 1 << 32, 64 * MIB, 500);
    let hit = Event {
        source: Source::Malloc,
        requested: 40 * MIB,
        ..event(AllocateHit, 1 << 32, 64 * MIB)
    };
    append(&mut program.bytes, program.time, hit);
    program.call(AllocateMiss, 2 << 32, 64 * MIB, ALLOCATION);
    assert_eq!(program.verdict().0.extra_device_bytes, 24 << 20);
}

#[test]
fn sizes_that_only_grow_would_never_hit_and_cost_a_quarter_at_most() {
    let mut program = Program::new(false);
    let sizes = |step: usize| [(300 + 2 * step) * MIB, 2 * step * MIB];
    (1..=50).for_each(|step| program.step(&sizes(step), 0));
    let (verdict, _) = program.verdict();
    assert_eq!(verdict.would_save_ns, 0);
    assert!(
        (1..=150 << 20).contains(&verdict.extra_device_bytes),
        "{verdict:?}"
    );
}

#[test]
fn a_small_hit_is_not_credited_with_the_making_of_a_page() {
    let saved = |second_address| {
        let mut program = Program::new(true);
        program.call(AllocateMiss, 1 << 32, 4 * MIB, ALLOCATION);
        program.call(AllocateMiss, 2 << 32, 4096, ALLOCATION);
        program.call(AllocateMiss, second_address, 4096, 2_500);
        program.call(FreeToCache, 2 << 32, 4096, 0);
        program.call(AllocateHit, 2 << 32, 4096, 500);
        program.verdict().0.saved_ns
    };
    assert_eq!(
        [saved((2 << 32) + 4096), saved(3 << 32)],
        [Some(2_000), None]
    );
}
