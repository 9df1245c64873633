//! What is known about one trace once it has been read.

use std::io::{self, Read};

use serde::Serialize;

use super::analysis::{Analysis, Figures, MAX_BLOCKS, MAX_DEVICES};
use super::failure::Failure;
use super::perfetto::Track;
use super::reader::{Ending, Reader, Timed, label};
use super::site::Site;
use super::stacks::Naming;
use crate::format::{Cause, Gap, Record};
use crate::text;

/// A trace's first failures are kept, and its last.
const KEPT_FAILURES: usize = 16;

/// The worst of several verdicts is the greatest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Growth {
    None,
    /// None was found, but the trace does not show everything.
    Unknown,
    Found,
}

#[derive(Debug, Serialize)]
pub struct Missed {
    pub cause: &'static str,
    pub why: String,
    pub time_ns: u64,
    #[serde(skip)]
    effect: &'static str,
    pub remedy: &'static str,
}

impl Missed {
    fn new(time_ns: u64, Gap { cause, why }: Gap) -> Missed {
        let (cause, effect) = match cause {
            Cause::Off => (
                "off",
                "the interception was off, so it lacks the calls to CUDA's allocators",
            ),
            Cause::Late => (
                "late",
                "the interception began late, so it lacks what was allocated before",
            ),
            Cause::Lost => ("lost", "the interception was lost, so it lacks calls"),
        };
        let remedy = match cause {
            "off" => {
                "Unset GPUMEM_INTERCEPT, run `gpumem doctor` where the job runs, and trace the job again."
            }
            "late" => {
                "Trace the job again under `gpumem run`, which loads gpumem before CUDA starts."
            }
            _ => {
                "Trace the job again without the profiler or the other library that patches the driver."
            }
        };
        Missed {
            remedy,
            cause,
            why,
            time_ns,
            effect,
        }
    }

    pub fn sentence(&self) -> String {
        format!("{} ({})", self.effect, self.why)
    }
}

#[derive(Debug, Serialize)]
pub struct Summary {
    /// Empty unless the trace lacks calls.
    pub incomplete: Vec<Missed>,
    pub file: String,
    pub program: String,
    pub host: String,
    pub pid: u32,
    pub rank: Option<u32>,
    pub visible_devices: String,
    pub gpumem_version: String,
    pub duration_ns: u64,
    pub ending: Ending,
    pub bytes_read: u64,
    pub skipped_records: u64,
    /// What was left at exit, growing or not. Known only for a process that reached its exit.
    pub leaked_bytes: Option<u64>,
    pub growth: Growth,
    pub out_of_memory_count: u64,
    pub out_of_memory: Vec<Failure>,
    #[serde(flatten)]
    pub figures: Figures,
    /// Tells the process from the report's others.
    #[serde(skip)]
    pub label: String,
    #[serde(skip)]
    records_gaps: bool,
}

fn has_blocks_without_stacks(figures: &Figures) -> bool {
    figures
        .holdings
        .iter()
        .any(|holding| holding.site.at.is_none() && holding.blocks > 0)
}

/// The largest holder whose growth began too late to be judged.
fn undecided(figures: &Figures) -> Option<&Site> {
    let holding = figures.holdings.iter().find(|it| it.is_undecided)?;
    Some(&holding.site)
}

impl Summary {
    /// An error is the reader's; one in writing stays with `track`'s export.
    pub fn read(
        file: String,
        mut reader: Reader<impl Read>,
        naming: &mut Naming,
        mut track: Option<Track>,
    ) -> io::Result<Summary> {
        let mut analysis = Analysis::new(reader.process.is_caching);
        let mut incomplete = Vec::<Missed>::new();
        let (mut failures, mut failure_count) = (Vec::<Failure>::new(), 0);
        let mut last_allocation = 0;
        while let Some(record) = reader.read()? {
            let time = reader.time;
            match record {
                Record::Event { event, .. } if !analysis.has_room_for(&event) => {
                    reader.ending = Ending::OverLimit;
                    break;
                }
                Record::Event { thread, event, .. } => {
                    if event.operation.is_allocation() {
                        last_allocation = time;
                    }
                    let timed = Timed {
                        time,
                        thread,
                        event,
                    };
                    analysis.add(&timed, |place, level| {
                        track
                            .iter_mut()
                            .for_each(|track| track.level(time, place, level));
                    });
                    track.iter_mut().for_each(|track| track.call(&timed));
                }
                Record::Launches { count, .. } => analysis.progress.launched(count),
                Record::Reading { reading, .. } => analysis.read(time, &reading),
                Record::OutOfMemory {
                    failure,
                    neighbours,
                    ..
                } => {
                    let failure = Failure::new(time, &failure, neighbours, &mut analysis);
                    analysis
                        .progress
                        .ran_out_of_memory(time, failure.was_crowded_out());
                    failures.truncate(KEPT_FAILURES - 1);
                    failures.push(failure);
                    failure_count += 1;
                }
                Record::Gap { gap, .. } => {
                    let missed = Missed::new(time, gap);
                    if incomplete.iter().all(|known| known.cause != missed.cause) {
                        track
                            .iter_mut()
                            .for_each(|track| track.incomplete(time, &missed.sentence()));
                        incomplete.push(missed);
                    }
                }
                definition => analysis.stacks.define(definition, naming),
            }
        }
        for failure in &mut failures {
            failure.allocated_later = last_allocation > failure.time_ns;
            track
                .iter_mut()
                .for_each(|track| track.out_of_memory(failure));
        }
        if let Some(track) = track {
            track.finish(reader.time);
        }
        let mut figures = analysis.finish(reader.time);
        figures.verdict.out_of_memory = failure_count;
        figures.verdict.incomplete = !incomplete.is_empty();
        let unfreed = figures
            .devices
            .iter()
            .map(|device| device.unfreed_bytes)
            .sum();
        let shows_all = reader.process.records_gaps
            && incomplete.is_empty()
            && reader.ending == Ending::Exited
            && !has_blocks_without_stacks(&figures)
            && undecided(&figures).is_none()
            && figures
                .devices
                .iter()
                .all(|it| it.growing_unexplained_bytes.is_none());
        Ok(Summary {
            incomplete,
            growth: match figures.holdings.iter().any(|holding| holding.grown > 0) {
                true => Growth::Found,
                false if shows_all => Growth::None,
                false => Growth::Unknown,
            },
            out_of_memory_count: failure_count,
            out_of_memory: failures,
            file,
            records_gaps: reader.process.records_gaps,
            label: label(&reader.process),
            program: reader.process.program,
            host: reader.process.host,
            pid: reader.process.pid,
            rank: reader.process.rank,
            visible_devices: reader.process.visible_devices,
            gpumem_version: reader.process.version,
            duration_ns: reader.time,
            ending: reader.ending,
            bytes_read: reader.offset,
            skipped_records: reader.skipped,
            leaked_bytes: (reader.ending == Ending::Exited).then_some(unfreed),
            figures,
        })
    }

    /// Gives the most that the process had in use on any one device.
    pub fn peak(&self) -> u64 {
        let peaks = self.figures.devices.iter().map(|it| it.peak_in_use_bytes);
        peaks.max().unwrap_or(0)
    }

    pub fn grown(&self) -> u64 {
        let each = self.figures.holdings.iter().map(|holding| holding.grown);
        each.fold(0, u64::saturating_add)
    }

    /// Gives what a reader must know before trusting the figures, each as a sentence without its subject.
    pub fn notes(&self) -> Vec<String> {
        let so_far = "its unfreed memory need not be a leak";
        let ending = match self.ending {
            Ending::Exited => None,
            Ending::Unfinished => Some(format!(
                "has no exit record: the process was killed or still runs, or tracing stopped; {so_far}"
            )),
            Ending::CutShort => Some(format!(
                "is cut short, and was read up to its last whole record; {so_far}"
            )),
            Ending::Damaged => Some(format!(
                "is damaged, and was read up to byte {}; {so_far}",
                text::count(self.bytes_read)
            )),
            Ending::OverLimit => Some(format!(
                "has more than {} blocks at once or {MAX_DEVICES} devices, and was read only up to there",
                text::count(MAX_BLOCKS as u64)
            )),
        };
        let skipped = (self.skipped_records > 0).then(|| {
            format!(
                "has {} that only a later gpumem can read",
                text::counted(self.skipped_records, "record")
            )
        });
        let stackless = if self.ending != Ending::CutShort && !self.records_gaps {
            Some(
                "comes from an older gpumem, which recorded no call stacks, nor whether it saw every call",
            )
        } else if has_blocks_without_stacks(&self.figures) {
            Some(
                "has unfreed blocks with no call stack, as happens beyond the limit on stacks; their growth is unknown",
            )
        } else {
            None
        };
        let last_failure = self.out_of_memory.last().filter(|it| !it.allocated_later);
        let late = undecided(&self.figures).map(|site| {
            let why = match last_failure {
                Some(_) => "other processes had filled the device, so that need not be growth",
                None => "that began too late in the run to be called growth",
            };
            format!("ends as the memory of {} rises, but {why}", site.place())
        });
        let mut devices = self.figures.devices.iter();
        let unexplained = devices.find(|it| it.growing_unexplained_bytes.is_some()).map(|device| {
            match device.totals.as_ref().and_then(|it| it.process_bytes) {
                Some(_) => "has device memory that no recorded call explains, and that was still rising near its end; look for events, executable graphs or cuMemCreate handles that are never released, and for captured frees that never run",
                None => "ends as its device's memory grows with no recorded call to explain it; NVML did not say which process holds that memory",
            }
        });
        let mut totals = self.figures.devices.iter().flat_map(|it| &it.totals);
        let overcounted = totals.any(|it| it.process_bytes.is_some_and(|all| it.buffers_bytes / 2 > all)).then_some(
            "shows far more in buffers than the driver counts for the process, as when memory is mapped several times in a way that the trace does not show",
        );
        let others = stackless
            .into_iter()
            .chain(unexplained)
            .chain(overcounted)
            .map(String::from);
        ending
            .into_iter()
            .chain(skipped)
            .chain(others)
            .chain(late)
            .collect()
    }
}
