//! Writes a made-up trace of as many events as asked for, to measure `gpumem report` with.
//!
//!     cargo run --release -p gpumem-cli --example long_trace 10000000 > long.trace

use std::io::{self, Write};

use anyhow::{Context, Result};
use gpumem_cli::format::{
    Event, FreeDetail, Operation, Process, PythonFrame, Record, Source, Stack, encode_preamble,
};

const LIVE_BLOCKS: usize = 10_000;
const STACKS: u32 = 1000;
const DEPTH: u32 = 40;

fn main() -> Result<()> {
    let events: usize = std::env::args()
        .nth(1)
        .context("give a number of events")?
        .parse()?;
    let mut bytes = Vec::new();
    encode_preamble(&mut bytes);
    Record::Process(Process {
        records_gaps: true,
        ..Process::default()
    })
    .encode(&mut bytes);
    for id in 1..=STACKS {
        let frame = PythonFrame {
            line: id,
            file: "model.py".into(),
            function: "forward".into(),
        };
        Record::PythonFrame(id, frame).encode(&mut bytes);
        let frames = (1..=id).rev().take(DEPTH as usize).collect();
        Record::Stack(
            id,
            Stack {
                is_cut: false,
                frames,
            },
        )
        .encode(&mut bytes);
    }
    for index in 0..events {
        // Each round allocates its blocks at addresses never seen before; the next frees them.
        let (round, slot) = (index / LIVE_BLOCKS, index % LIVE_BLOCKS);
        let event = Event {
            operation: [Operation::AllocateMiss, Operation::Free][round % 2],
            source: Source::Malloc,
            device: (slot % 8) as i32,
            address: (round / 2 * LIVE_BLOCKS + slot) << 21,
            size: 2 << 20,
            requested: 2_000_000,
            nanoseconds: 45_000,
            stack: [slot as u32 / 8 % STACKS + 1, 0][round % 2],
            handle: 0,
            detail: FreeDetail::Ordinary,
        };
        Record::Event {
            time: index as u64 * 50_000,
            thread: 1,
            event,
        }
        .encode(&mut bytes);
        if slot + 1 == LIVE_BLOCKS {
            io::stdout().write_all(&bytes)?;
            bytes.clear();
        }
    }
    Ok(io::stdout().write_all(&bytes)?)
}
