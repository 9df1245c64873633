//! What is known about one trace once it has been read.

use std::io::{self, Read};

use serde::Serialize;

use super::analysis::{Analysis, Figures, MAX_BLOCKS, MAX_DEVICES};
use super::failure::Failure;
use super::levels::DeviceFigures;
use super::perfetto::Track;
use super::reader::{Ending, Reader, Timed, label};
use super::site::Site;
use super::stacks::Naming;
use crate::format::{Cause, Gap, Record};
use crate::text;

/// The most failures that are kept of one trace: the first ones, and the last.
const KEPT_FAILURES: usize = 16;

/// Whether memory keeps growing. The variants are in order, so the worst of several is the greatest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Growth {
    None,
    /// No growth was found, but the trace cannot rule it out.
    Unknown,
    Found,
}

/// A reason why a trace lacks calls, and what the user can do about it.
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
        let (cause, effect, remedy) = match cause {
            Cause::Off => (
                "off",
                "the interception was off, so it lacks the calls to CUDA's allocators",
                "Unset GPUMEM_INTERCEPT, run `gpumem doctor` where the job runs, and trace the job again.",
            ),
            Cause::Late => (
                "late",
                "the interception began late, so it lacks what was allocated before",
                "Trace the job again under `gpumem run`, which loads gpumem before CUDA starts.",
            ),
            Cause::Lost => (
                "lost",
                "the interception was lost, so it lacks calls",
                "Trace the job again without the profiler or the other library that patches the driver.",
            ),
        };
        Missed {
            remedy,
            cause,
            why,
            time_ns,
            effect,
        }
    }

    /// Says what the trace lacks and why, as a clause that starts in lower case.
    pub fn sentence(&self) -> String {
        format!("{} ({})", self.effect, self.why)
    }
}

/// The results for one process. The fields that are not skipped are part of `--json`.
#[derive(Debug, Serialize)]
pub struct Summary {
    /// The reasons why the trace lacks calls, one for each cause.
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
    /// What was left in device buffers at exit, growing or not; `None` if the process did not reach its
    /// exit.
    pub leaked_bytes: Option<u64>,
    pub growth: Growth,
    pub out_of_memory_count: u64,
    pub out_of_memory: Vec<Failure>,
    #[serde(flatten)]
    pub figures: Figures,
    /// The name that tells the process from the report's others, such as "rank 3".
    #[serde(skip)]
    pub label: String,
    #[serde(skip)]
    records_gaps: bool,
}

/// Gives the duration of the longest trace, in nanoseconds.
pub fn longest_duration(traces: &[Summary]) -> u64 {
    traces.iter().map(|it| it.duration_ns).max().unwrap_or(0)
}

fn has_blocks_without_stacks(figures: &Figures) -> bool {
    figures
        .holdings
        .iter()
        .any(|holding| holding.site.at.is_none() && holding.blocks > 0)
}

/// Gives the largest site that rose to the end, but too briefly for that to be called growth.
fn undecided(figures: &Figures) -> Option<&Site> {
    let holding = figures.holdings.iter().find(|it| it.is_undecided)?;
    Some(&holding.site)
}

/// Gives the first device on which memory that no call explains was still growing.
fn with_unexplained_growth(figures: &Figures) -> Option<&DeviceFigures> {
    let mut devices = figures.devices.iter();
    devices.find(|device| device.growing_unexplained_bytes.is_some())
}

/// Judges a trace's growth. `is_whole` says that the trace has every call of the process, up to its exit.
fn judge_growth(figures: &Figures, is_whole: bool) -> Growth {
    if figures.holdings.iter().any(|holding| holding.grown > 0) {
        return Growth::Found;
    }
    let has_doubt = has_blocks_without_stacks(figures)
        || undecided(figures).is_some()
        || with_unexplained_growth(figures).is_some();
    if is_whole && !has_doubt {
        Growth::None
    } else {
        Growth::Unknown
    }
}

/// Passes one trace's records to its analysis and to its track of the Perfetto export, and collects its
/// gaps and failures.
struct Replay<'a> {
    analysis: Analysis,
    track: Option<Track<'a>>,
    incomplete: Vec<Missed>,
    failures: Vec<Failure>,
    failure_count: u64,
    last_allocation_ns: u64,
}

impl Replay<'_> {
    /// Reads to the trace's end, or until the analysis has no more room.
    fn read_all(&mut self, reader: &mut Reader<impl Read>, naming: &mut Naming) -> io::Result<()> {
        while let Some(record) = reader.read()? {
            let time = reader.time;
            match record {
                Record::Event { event, .. } if !self.analysis.has_room_for(&event) => {
                    reader.ending = Ending::OverLimit;
                    break;
                }
                Record::Event { thread, event, .. } => self.add_event(&Timed {
                    time,
                    thread,
                    event,
                }),
                Record::Launches { count, .. } => self.analysis.progress.launched(count),
                Record::Reading { reading, .. } => self.analysis.read(time, &reading),
                Record::OutOfMemory {
                    failure,
                    neighbours,
                    ..
                } => {
                    let failure = Failure::new(time, &failure, neighbours, &mut self.analysis);
                    self.add_failure(failure);
                }
                Record::Gap { gap, .. } => self.add_gap(Missed::new(time, gap)),
                definition => self.analysis.stacks.define(definition, naming),
            }
        }
        self.finish(reader.time);
        Ok(())
    }

    fn add_event(&mut self, timed: &Timed) {
        if timed.event.operation.is_allocation() {
            self.last_allocation_ns = timed.time;
        }
        self.analysis.add(timed.time, &timed.event, |place, level| {
            if let Some(track) = &mut self.track {
                track.level(timed.time, place, level);
            }
        });
        if let Some(track) = &mut self.track {
            track.call(timed);
        }
    }

    fn add_failure(&mut self, failure: Failure) {
        let progress = &mut self.analysis.progress;
        progress.ran_out_of_memory(failure.time_ns, failure.was_crowded_out());
        self.failures.truncate(KEPT_FAILURES - 1);
        self.failures.push(failure);
        self.failure_count += 1;
    }

    /// Keeps the first gap of each cause.
    fn add_gap(&mut self, missed: Missed) {
        if self.incomplete.iter().any(|it| it.cause == missed.cause) {
            return;
        }
        if let Some(track) = &mut self.track {
            track.incomplete(missed.time_ns, &missed.sentence());
        }
        self.incomplete.push(missed);
    }

    fn finish(&mut self, end: u64) {
        for failure in &mut self.failures {
            failure.allocated_later = self.last_allocation_ns > failure.time_ns;
        }
        if let Some(mut track) = self.track.take() {
            for failure in &self.failures {
                track.out_of_memory(failure);
            }
            track.finish(end);
        }
    }
}

impl Summary {
    /// Reads the rest of a trace, and writes it to `track` if there is one. Fails only if the file cannot
    /// be read: damage shows in `ending`, and a failure to write shows when the export is finished.
    pub fn read(
        file: String,
        mut reader: Reader<impl Read>,
        naming: &mut Naming,
        track: Option<Track>,
    ) -> io::Result<Summary> {
        let mut replay = Replay {
            analysis: Analysis::new(reader.process.is_caching),
            track,
            incomplete: Vec::new(),
            failures: Vec::new(),
            failure_count: 0,
            last_allocation_ns: 0,
        };
        replay.read_all(&mut reader, naming)?;
        let mut figures = replay.analysis.finish(reader.time);
        figures.verdict.out_of_memory = replay.failure_count;
        figures.verdict.incomplete = !replay.incomplete.is_empty();
        let unfreed = figures.devices.iter().map(|it| it.unfreed_bytes).sum();
        let has_exited = reader.ending == Ending::Exited;
        let is_whole = has_exited && reader.process.records_gaps && replay.incomplete.is_empty();
        Ok(Summary {
            incomplete: replay.incomplete,
            growth: judge_growth(&figures, is_whole),
            out_of_memory_count: replay.failure_count,
            out_of_memory: replay.failures,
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
            leaked_bytes: has_exited.then_some(unfreed),
            figures,
        })
    }

    /// Gives the most that the process had in use on any one device.
    pub fn peak(&self) -> u64 {
        let peaks = self.figures.devices.iter().map(|it| it.peak_in_use_bytes);
        peaks.max().unwrap_or(0)
    }

    /// Gives the most pinned host memory that the process had in use.
    pub fn pinned_peak(&self) -> u64 {
        let pinned = self.figures.pinned.as_ref();
        pinned.map_or(0, |it| it.peak_in_use_bytes)
    }

    /// Gives the sum of what the process's growing sites had grown to.
    pub fn grown(&self) -> u64 {
        let each = self.figures.holdings.iter().map(|holding| holding.grown);
        each.fold(0, u64::saturating_add)
    }

    /// Gives what a reader must know before trusting the figures, each as a sentence without its subject.
    pub fn notes(&self) -> Vec<String> {
        let notes = [
            self.note_on_ending(),
            self.note_on_skipped_records(),
            self.note_on_stacks().map(String::from),
            self.note_on_unexplained_growth().map(String::from),
            self.note_on_overcounting().map(String::from),
            self.note_on_undecided_growth(),
        ];
        notes.into_iter().flatten().collect()
    }

    fn note_on_ending(&self) -> Option<String> {
        let so_far = "its unfreed memory need not be a leak";
        match self.ending {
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
        }
    }

    fn note_on_skipped_records(&self) -> Option<String> {
        if self.skipped_records == 0 {
            return None;
        }
        let records = text::counted(self.skipped_records, "record");
        Some(format!("has {records} that only a later gpumem can read"))
    }

    fn note_on_stacks(&self) -> Option<&'static str> {
        // A trace that is cut short may lack its process record, and then only seems to be old.
        if self.ending != Ending::CutShort && !self.records_gaps {
            return Some(
                "comes from an older gpumem, which recorded no call stacks, nor whether it saw every call",
            );
        }
        has_blocks_without_stacks(&self.figures).then_some(
            "has unfreed blocks with no call stack, as happens beyond the limit on stacks; their growth is unknown",
        )
    }

    fn note_on_unexplained_growth(&self) -> Option<&'static str> {
        let totals = with_unexplained_growth(&self.figures)?.totals.as_ref();
        Some(match totals.and_then(|totals| totals.process_bytes) {
            Some(_) => {
                "has device memory that no recorded call explains, and that was still rising near its end; look for events, executable graphs, memory pools or cuMemCreate handles that are never released, and for captured frees that never run"
            }
            None => {
                "ends as its device's memory grows with no recorded call to explain it; NVML did not say which process holds that memory"
            }
        })
    }

    fn note_on_overcounting(&self) -> Option<&'static str> {
        let mut totals = self.figures.devices.iter().flat_map(|it| &it.totals);
        let is_overcounted = totals.any(|it| {
            it.process_bytes
                .is_some_and(|all| it.buffers_bytes / 2 > all)
        });
        is_overcounted.then_some(
            "shows far more in buffers than the driver counts for the process, as when memory is mapped several times in a way that the trace does not show",
        )
    }

    fn note_on_undecided_growth(&self) -> Option<String> {
        let place = undecided(&self.figures)?.place();
        let why = match self.out_of_memory.last() {
            Some(failure) if !failure.allocated_later => {
                "other processes had filled the device, so that need not be growth"
            }
            _ => "that began too late in the run to be called growth",
        };
        Some(format!("ends as the memory of {place} rises, but {why}"))
    }
}
