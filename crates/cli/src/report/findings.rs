//! What a report says about all its traces together. This is also the shape of `--json`.

use serde::Serialize;

use super::groups::{self, Group, Library, Line};
use super::summary::{Failure, Growth, Summary};
use crate::text::count;

/// The lines beyond these are still counted in their libraries.
const MAX_LINES: usize = 200;
const LISTED_PROCESSES: usize = 3;

#[derive(Serialize)]
pub struct Findings<'a> {
    /// One sentence for each reason why the traces lack calls.
    pub incomplete: Vec<String>,
    pub notes: Vec<String>,
    pub growth: Growth,
    pub lines: Vec<Line<'a>>,
    pub libraries: Vec<Group<'a, Library<'a>>>,
    pub traces: &'a [Summary],
}

impl<'a> Findings<'a> {
    pub fn new(traces: &'a [Summary], notes_on_binaries: Vec<String>) -> Findings<'a> {
        let mut lines = groups::by_line(traces);
        lines.truncate(MAX_LINES);
        Findings {
            incomplete: incomplete(traces),
            notes: traces
                .iter()
                .flat_map(Summary::notes)
                .chain(notes_on_binaries)
                .collect(),
            growth: traces
                .iter()
                .map(|trace| trace.growth)
                .max()
                .unwrap_or(Growth::Unknown),
            lines,
            libraries: groups::by_library(traces),
            traces,
        }
    }

    pub fn has_stacks(&self) -> bool {
        self.lines.iter().any(|line| line.key.at.is_some())
    }

    /// Each process's last failure, which is the one that may have ended it.
    pub fn failures(&self) -> impl Iterator<Item = (&'a Summary, &'a Failure)> {
        self.traces
            .iter()
            .filter_map(|trace| Some((trace, trace.out_of_memory.last()?)))
    }
}

pub fn some_of(names: impl ExactSizeIterator<Item = String>) -> String {
    let more = names.len().saturating_sub(LISTED_PROCESSES) as u64;
    let more = (more > 0).then(|| format!("and {} more", count(more)));
    Vec::from_iter(names.take(LISTED_PROCESSES).chain(more)).join(", ")
}

/// Ranks mostly share their reason, which is then given once.
fn incomplete(traces: &[Summary]) -> Vec<String> {
    let mut labels = std::collections::BTreeMap::<String, Vec<String>>::new();
    for trace in traces {
        for gap in &trace.incomplete {
            labels
                .entry(gap.sentence())
                .or_default()
                .push(trace.label.clone());
        }
    }
    let sentence = |(why, labels): (String, Vec<String>)| {
        format!(
            "The trace of {} is incomplete: {why}.",
            some_of(labels.into_iter())
        )
    };
    labels.into_iter().map(sentence).collect()
}
