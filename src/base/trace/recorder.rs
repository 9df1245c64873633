//! Puts one process's records in order.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use gpumem_trace_format::{Event, Gap, Neighbour, OutOfMemory, Reading, Record};

use super::python::Interpreter;
use super::stacks::Stacks;
use super::writer::Writer;
use crate::base::libraries::Loaded;
use crate::base::sync::CachePadded;

/// The kernels and graphs that the program has launched.
pub static LAUNCHES: CachePadded<AtomicU64> = CachePadded::new(AtomicU64::new(0));

pub struct Recorder {
    pub writer: Writer,
    started: Instant,
    pid: u32,
    stacks: Stacks,
    /// The frees that the driver is making, each with its thread.
    freeing: Vec<(u32, Event)>,
    pub gaps: Vec<Gap>,
    /// The count of launches that was written last.
    launches: u64,
    has_exited: bool,
}

fn this_thread() -> u32 {
    thread_local! {
        static THREAD: u32 = rustix::thread::gettid().as_raw_nonzero().get() as u32;
    }
    THREAD.try_with(|&thread| thread).unwrap_or(0)
}

impl Recorder {
    pub fn create(requested: &Path, started: Instant) -> Result<Recorder, String> {
        Ok(Recorder {
            writer: Writer::create(requested, started)?,
            started,
            pid: std::process::id(),
            stacks: Stacks::default(),
            freeing: Vec::new(),
            gaps: Vec::new(),
            launches: 0,
            has_exited: false,
        })
    }

    pub fn is_inherited(&self) -> bool {
        self.pid != std::process::id()
    }

    /// Adds the record that `make` gives for the present time.
    fn push(&mut self, make: impl FnOnce(u64) -> Record) {
        let time = self.started.elapsed().as_nanos() as u64;
        self.writer.push(&make(time));
    }

    #[inline(always)]
    pub fn capture_stack(&mut self, loaded: Option<Loaded>, python: Option<&Interpreter>) -> u32 {
        self.stacks.capture(loaded, python, &mut self.writer)
    }

    pub fn event(&mut self, event: Event) {
        if event.operation.is_allocation() {
            let may_be_reused = |(_, free): &mut (u32, Event)| {
                let end = |event: &Event| event.address + event.size;
                free.device == event.device
                    || free.address < end(&event) && event.address < end(free)
            };
            for (thread, free) in Vec::from_iter(self.freeing.extract_if(.., may_be_reused)) {
                self.push_event(thread, free);
            }
        }
        self.launches();
        self.push_event(this_thread(), event);
    }

    fn push_event(&mut self, thread: u32, event: Event) {
        self.push(|time| Record::Event {
            time,
            thread,
            event,
        });
    }

    pub fn begin_free(&mut self, event: Event) {
        self.freeing.push((this_thread(), event));
    }

    /// Writes this thread's begun frees, which share `duration`. Without a duration they failed, and
    /// are dropped.
    pub fn end_frees(&mut self, duration: Option<Duration>) {
        let thread = this_thread();
        let ended = Vec::from_iter(self.freeing.extract_if(.., |free| free.0 == thread));
        let Some(duration) = duration else {
            return;
        };
        self.launches();
        for &(_, mut event) in &ended {
            event.nanoseconds = duration.as_nanos() as u64 / ended.len() as u64;
            self.push_event(thread, event);
        }
    }

    pub fn out_of_memory(&mut self, failure: OutOfMemory, neighbours: Option<Vec<Neighbour>>) {
        self.launches();
        self.push(|time| Record::OutOfMemory {
            time,
            failure,
            neighbours,
        });
    }

    /// A reading is dropped while another thread frees, since it may or may not count that memory.
    pub fn reading(&mut self, reading: Reading) {
        if self.freeing.is_empty() || reading.stack != 0 || reading.ended_context {
            self.launches();
            self.push(|time| Record::Reading { time, reading });
        }
    }

    /// Only the first gap of each cause is recorded.
    pub fn gap(&mut self, gap: Gap) {
        if self.gaps.iter().all(|known| known.cause != gap.cause) {
            self.gaps.push(gap.clone());
            self.push(|time| Record::Gap { time, gap });
        }
    }

    /// Writes the count of launches, if it has grown.
    pub fn launches(&mut self) {
        let count = LAUNCHES.load(Relaxed);
        if count > self.launches {
            self.launches = count;
            self.push(|time| Record::Launches { time, count });
        }
    }

    /// Writes the exit record, once. A child that has left its parent's trace has the exit handler
    /// twice, and a child that has not left it writes nothing.
    pub fn exit(&mut self) {
        if !self.is_inherited() && !std::mem::replace(&mut self.has_exited, true) {
            self.launches();
            self.push(|time| Record::Exit { time });
        }
    }
}
