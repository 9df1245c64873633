//! What a report says about all its traces together. This is also the shape of `--json`.

use gpumem_verdict::Verdict;
use serde::Serialize;

use super::alike::{self, Alike, by_text, names};
use super::failure::Failure;
use super::groups::{self, Group, Library, Line};
use super::holders::Memory;
use super::summary::{Growth, Summary};
use crate::text::{bytes, count};

/// The most lines that are listed for each sort of memory. Further lines still count in their
/// libraries.
const MAX_LINES: usize = 200;

/// The verdict on the whole job, in sentences and in figures.
#[derive(Serialize)]
pub struct Judgement {
    pub sentences: Vec<String>,
    #[serde(flatten)]
    pub figures: Verdict,
}

/// All that a report shows.
#[derive(Serialize)]
pub struct Findings<'a> {
    /// One sentence for each reason why the traces lack calls.
    pub incomplete: Vec<String>,
    pub verdict: Judgement,
    pub notes: Vec<String>,
    /// The worst growth of any trace.
    pub growth: Growth,
    pub lines: Vec<Line<'a>>,
    pub pinned_lines: Vec<Line<'a>>,
    pub driver_lines: Vec<Line<'a>>,
    pub libraries: Vec<Group<'a, Library<'a>>>,
    pub traces: &'a [Summary],
    /// The processes, grouped for the tables and the charts.
    #[serde(skip)]
    pub alike: Vec<Alike<'a>>,
}

/// The processes whose last failure was at one line. The first of them stands for all.
pub struct Failures<'a> {
    pub traces: Vec<&'a Summary>,
    pub failure: &'a Failure,
}

impl<'a> Findings<'a> {
    /// Merges the summaries of a job's processes. `notes_on_binaries` follow the traces' own notes.
    pub fn new(traces: &'a [Summary], notes_on_binaries: Vec<String>) -> Findings<'a> {
        let [lines, pinned_lines, driver_lines] = [Memory::Buffers, Memory::Pinned, Memory::Driver]
            .map(|memory| {
                let mut lines = groups::by_line(traces, memory);
                lines.truncate(MAX_LINES);
                lines
            });
        let verdicts = traces.iter().map(|trace| trace.figures.verdict.clone());
        let figures = verdicts.reduce(Verdict::merge).unwrap_or_default();
        let mut findings = Findings {
            incomplete: incomplete(traces),
            verdict: Judgement {
                sentences: Vec::new(),
                figures,
            },
            notes: [notes(traces), notes_on_binaries].concat(),
            growth: traces
                .iter()
                .map(|trace| trace.growth)
                .max()
                .unwrap_or(Growth::Unknown),
            lines,
            pinned_lines,
            driver_lines,
            libraries: groups::by_library(traces),
            traces,
            alike: alike::merge(traces),
        };
        findings.verdict.sentences = findings.sentences();
        findings
    }

    /// Gives the verdict's sentences. A leak or a full device matters more than speed, so it comes
    /// first.
    fn sentences(&self) -> Vec<String> {
        let (mut faults, mut advice) = (Vec::new(), Vec::new());
        if let Some((_, line)) = self.growing().next() {
            let (place, size) = (line.key.place(), bytes(line.total.growing_bytes));
            faults.push(format!("Memory keeps growing at {place}, to {size}."));
            advice.push("free what the growing line allocates");
        }
        let failures = self.failures();
        let mut last = failures
            .iter()
            .map(|it| it.failure)
            .filter(|it| !it.allocated_later);
        if last.clone().any(Failure::was_crowded_out) {
            faults.push(
                "The job ran out of memory on a device that other processes had filled.".into(),
            );
            advice.push("run it on a device that is free");
        } else if last.next().is_some() {
            faults.push("The job ran out of memory.".into());
            if advice.is_empty() {
                advice.push("reduce what the largest lines below hold");
            }
        }
        let mut devices = self.traces.iter().flat_map(|trace| &trace.figures.devices);
        if devices.any(|device| device.growing_unexplained_bytes.is_some()) {
            faults.push("Device memory rose that no recorded call explains.".into());
            advice.push("read the note on that memory");
        }
        [faults, self.verdict.figures.sentences(advice)].concat()
    }

    /// Gives the lines that hold one sort of memory, with the growing first and then the largest.
    pub fn lines_of(&self, memory: Memory) -> &[Line<'a>] {
        match memory {
            Memory::Buffers => &self.lines,
            Memory::Pinned => &self.pinned_lines,
            Memory::Driver => &self.driver_lines,
        }
    }

    /// Gives the lines of every sort of memory. The page numbers its lines in this order.
    pub fn all_lines(&self) -> impl Iterator<Item = (Memory, &Line<'a>)> {
        let memories = [Memory::Buffers, Memory::Pinned, Memory::Driver].into_iter();
        memories.flat_map(|memory| self.lines_of(memory).iter().map(move |line| (memory, line)))
    }

    /// Gives the growing lines of every sort of memory, with those that grew the most first.
    pub fn growing(&self) -> impl Iterator<Item = (Memory, &Line<'a>)> {
        let mut all = Vec::from_iter(
            self.all_lines()
                .filter(|(_, line)| line.total.growing_bytes > 0),
        );
        all.sort_by_key(|(_, line)| std::cmp::Reverse(line.total.growing_bytes));
        all.into_iter()
    }

    /// Whether any line has a call stack. Without one, the tables of holders would say nothing.
    pub fn has_stacks(&self) -> bool {
        self.all_lines().any(|(_, line)| line.key.at.is_some())
    }

    /// Gives each process's last failure, merged by line. The failures that ended a process come first.
    pub fn failures(&self) -> Vec<Failures<'a>> {
        let mut all = Vec::<Failures>::new();
        for trace in self.traces {
            let Some(failure) = trace.out_of_memory.last() else {
                continue;
            };
            let is_alike = |other: &Failure| {
                other.site == failure.site && other.allocated_later == failure.allocated_later
            };
            match all.iter_mut().find(|known| is_alike(known.failure)) {
                Some(known) => known.traces.push(trace),
                None => all.push(Failures {
                    traces: vec![trace],
                    failure,
                }),
            }
        }
        all.sort_by_key(|it| it.failure.allocated_later);
        all
    }
}

/// Gives each distinct note once, with the traces that it applies to as its subject.
fn notes(traces: &[Summary]) -> Vec<String> {
    let each = traces
        .iter()
        .flat_map(|trace| trace.notes().into_iter().map(move |note| (note, trace)));
    let mut sentences = Vec::new();
    for (note, traces) in by_text(each) {
        sentences.push(match traces[..] {
            [trace] => format!("{} {note}.", trace.file),
            _ => format!(
                "Each of the {} traces of {} {note}.",
                count(traces.len() as u64),
                names(&traces)
            ),
        });
    }
    sentences
}

/// Gives each distinct reason why traces lack calls, with those traces and the remedy.
fn incomplete(traces: &[Summary]) -> Vec<String> {
    let each = traces.iter().flat_map(|trace| {
        let gaps = trace.incomplete.iter();
        gaps.map(move |gap| ((gap.sentence(), gap.remedy), trace))
    });
    let mut sentences = Vec::new();
    for ((why, remedy), traces) in by_text(each) {
        let names = names(&traces);
        sentences.push(format!(
            "The trace of {names} is incomplete: {why}. {remedy}"
        ));
    }
    sentences
}
