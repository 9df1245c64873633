//! The export for Perfetto, in the JSON trace event format: a slice for each call, and counters for
//! each device's memory.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};

use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::failure::Failure;
use super::holders::{Memory, Place};
use super::reader::{Timed, label};
use super::timeline::Level;
use crate::format::{Operation, Process};

/// The most events for which an export shows each call, because a browser tab cannot load many more. A
/// larger export has only counters, with fewer samples.
pub const MAX_EVENTS: u64 = 500_000;

/// One JSON file for all traces. A failure to write is reported only by [`Export::finish`].
pub struct Export {
    out: Box<dyn Write>,
    /// The first failure to write, after which nothing more is written.
    status: io::Result<()>,
    /// The earliest trace's start, which is the export's time 0.
    origin: u64,
    /// How many changes of level make one sample.
    stride: u64,
    tracks: u32,
}

/// The part of an export that shows one process.
pub struct Track<'a> {
    export: &'a mut Export,
    /// The number that stands for the process's pid. Processes of different nodes can share a real pid.
    id: u32,
    /// The time from the export's time 0 to the trace's.
    offset: u64,
    thread_ends: FxHashMap<u32, u64>,
    counters: BTreeMap<Place, Counter>,
}

#[derive(Default)]
struct Counter {
    changes: u64,
    highest: Level,
    last: Level,
}

/// A time in nanoseconds, which prints as the microseconds that the format wants.
struct Microseconds(u64);

impl fmt::Display for Microseconds {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}.{:03}", self.0 / 1000, self.0 % 1000)
    }
}

impl Export {
    /// Starts the file. `origin` is its time 0 in nanoseconds since 1970, and `events` estimates the
    /// events of all traces.
    pub fn new(mut out: Box<dyn Write>, origin: u64, events: u64) -> Export {
        Export {
            status: write!(out, r#"{{"displayTimeUnit":"ns","traceEvents":["#),
            out,
            origin,
            stride: events.div_ceil(MAX_EVENTS).max(1),
            tracks: 0,
        }
    }

    /// Whether the export is small enough to show each call.
    pub fn has_calls(&self) -> bool {
        self.stride == 1
    }

    /// Starts the track of the next process.
    pub fn track(&mut self, process: &Process) -> Track<'_> {
        let separator = if self.tracks == 0 { "" } else { "," };
        self.tracks += 1;
        let id = self.tracks;
        let name = Value::from(format!(
            "{}: {} on {}",
            label(process),
            process.program,
            process.host
        ));
        self.write(format_args!(
            "{separator}\n{{\"ph\":\"M\",\"pid\":{id},\"name\":\"process_name\",\"args\":{{\"name\":{name}}}}}"
        ));
        Track {
            id,
            offset: process.started.saturating_sub(self.origin),
            export: self,
            thread_ends: FxHashMap::default(),
            counters: BTreeMap::new(),
        }
    }

    fn write(&mut self, text: fmt::Arguments) {
        if self.status.is_ok() {
            self.status = self.out.write_fmt(text);
        }
    }

    /// Ends and flushes the file, or gives the first failure to write it.
    pub fn finish(mut self) -> io::Result<()> {
        self.write(format_args!("\n]}}\n"));
        self.status?;
        self.out.flush()
    }
}

impl Track<'_> {
    /// Writes a slice for one call, if the export shows calls.
    pub fn call(&mut self, timed: &Timed) {
        let (time, thread, event) = (timed.time, timed.thread, &timed.event);
        if !self.export.has_calls() {
            return;
        }
        // Perfetto drops slices that overlap in part, so each starts after its thread's last.
        let earliest = self.thread_ends.insert(thread, time).unwrap_or(0);
        let start = time.saturating_sub(event.nanoseconds).max(earliest);
        self.export.write(format_args!(
            concat!(
                ",\n",
                r#"{{"ph":"X","pid":{},"tid":{},"ts":{},"dur":{},"name":"{}","cat":"{}","#,
                r#""args":{{"device":{},"address":"{:#x}","bytes":{},"requested":{}}}}}"#
            ),
            self.id,
            thread,
            Microseconds(start.saturating_add(self.offset)),
            Microseconds(time - start),
            operation_name(event.operation),
            event.source.name(),
            event.device,
            event.address,
            event.size,
            event.requested,
        ));
    }

    /// Marks a gap at `time`, and adds it to the labels that Perfetto shows beside the process's name.
    pub fn incomplete(&mut self, time: u64, why: &str) {
        let text = format!("incomplete: {why}");
        let labels =
            json!({"ph": "M", "pid": self.id, "name": "process_labels", "args": {"labels": text}});
        self.export.write(format_args!(",\n{labels}"));
        self.mark(time, &text, json!({}));
    }

    /// Marks a failed request.
    pub fn out_of_memory(&mut self, failure: &Failure) {
        let details = json!({
            "device": failure.device,
            "requested": failure.requested_bytes,
            "capacity": failure.capacity_bytes,
            "free": failure.free_bytes,
            "line": failure.site.place(),
        });
        self.mark(failure.time_ns, "out of memory", details);
    }

    fn mark(&mut self, time: u64, name: &str, details: Value) {
        let (id, name, time) = (
            self.id,
            Value::from(name),
            Microseconds(time.saturating_add(self.offset)),
        );
        self.export.write(format_args!(
            ",\n{{\"ph\":\"i\",\"s\":\"p\",\"pid\":{id},\"ts\":{time},\"name\":{name},\"args\":{details}}}"
        ));
    }

    /// Records a place's new level. A thinned export writes the highest of every few levels, so no peak
    /// is lost.
    pub fn level(&mut self, time: u64, place: Place, level: Level) {
        let counter = self.counters.entry(place).or_default();
        counter.changes += 1;
        counter.highest = counter.highest.max(level);
        counter.last = level;
        if counter.changes.is_multiple_of(self.export.stride) {
            let highest = std::mem::take(&mut counter.highest);
            self.sample(time, place, highest);
        }
    }

    /// Writes each place's last level, at the trace's `end`.
    pub fn finish(mut self, end: u64) {
        for (place, counter) in std::mem::take(&mut self.counters) {
            if !counter.changes.is_multiple_of(self.export.stride) {
                self.sample(end, place, counter.highest);
            }
            self.sample(end.saturating_add(1), place, counter.last);
        }
    }

    fn sample(&mut self, time: u64, place: Place, level: Level) {
        let name = match place.memory {
            Memory::Pinned => "pinned".into(),
            _ => format!("device {}", place.device),
        };
        self.export.write(format_args!(
            concat!(
                ",\n",
                r#"{{"ph":"C","pid":{},"ts":{},"name":"{}","#,
                r#""args":{{"bytes in use":{},"bytes with cache":{}}}}}"#
            ),
            self.id,
            Microseconds(time.saturating_add(self.offset)),
            name,
            level.in_use,
            level.held,
        ));
    }
}

fn operation_name(operation: Operation) -> &'static str {
    match operation {
        Operation::AllocateMiss => "allocate",
        Operation::AllocateHit => "allocate from cache",
        Operation::Free => "free",
        Operation::FreeToCache => "free to cache",
        Operation::Release => "release from cache",
        Operation::Export => "export",
        Operation::MapMiss => "map",
        Operation::MapHit => "map from cache",
        Operation::Unmap => "unmap",
        Operation::Stage => "stage through the host",
        Operation::Other => "other call",
    }
}
