//! Merges the processes that behaved alike, so that a job of a thousand ranks reads like one of three.

use std::cmp::Reverse;

use super::groups::differ;
use super::summary::Summary;
use crate::text::count;

/// A list names this many processes, or ranges of ranks, and counts the rest.
const LISTED: usize = 3;
/// A report of up to this many processes shows each by itself.
const MOST_UNMERGED: usize = 8;

/// Processes that ended in the same way, with peaks and growth within a tenth of each other.
pub struct Alike<'a> {
    /// The process with the highest peak, which stands for all.
    pub trace: &'a Summary,
    /// The name of the whole group, such as "ranks 0-7, like rank 3".
    pub label: String,
}

impl<'a> Alike<'a> {
    /// Lets the first trace of `group`, which must not be empty, stand for all.
    fn of(group: &[&'a Summary]) -> Alike<'a> {
        let trace = group[0];
        let label = match group.len() {
            1 => trace.label.clone(),
            _ => format!("{}, like {}", names(group), trace.label),
        };
        Alike { trace, label }
    }
}

/// Joins the first few `names` and counts the rest, as in "a, b, c, and 5 more".
pub fn some_of(names: impl ExactSizeIterator<Item = String>) -> String {
    let more = names.len().saturating_sub(LISTED) as u64;
    let more = (more > 0).then(|| format!("and {} more", count(more)));
    Vec::from_iter(names.take(LISTED).chain(more)).join(", ")
}

/// Names processes as "rank 3", "ranks 0-7, 9", or "40 ranks (0, 2, 4, …)".
pub fn names(traces: &[&Summary]) -> String {
    let mut ranks = Vec::from_iter(traces.iter().filter_map(|trace| trace.rank));
    ranks.sort_unstable();
    ranks.dedup();
    // Ranges of ranks need several traces, each with a rank of its own.
    if ranks.len() < traces.len().max(2) {
        return some_of(traces.iter().map(|trace| trace.label.clone()));
    }
    let mut runs = ranks
        .chunk_by(|one, next| next - one == 1)
        .map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
    let listed = Vec::from_iter(runs.by_ref().take(LISTED)).join(", ");
    match runs.next() {
        None => format!("ranks {listed}"),
        Some(_) => format!("{} ranks ({listed}, …)", count(ranks.len() as u64)),
    }
}

/// Gathers the traces that have each text, in the order in which the texts first come.
pub fn by_text<'a, T: PartialEq>(
    texts: impl Iterator<Item = (T, &'a Summary)>,
) -> Vec<(T, Vec<&'a Summary>)> {
    let mut groups = Vec::<(T, Vec<&Summary>)>::new();
    for (text, trace) in texts {
        match groups.iter_mut().find(|(known, _)| *known == text) {
            Some((_, traces)) => traces.push(trace),
            None => groups.push((text, vec![trace])),
        }
    }
    groups
}

fn are_alike(one: &Summary, other: &Summary) -> bool {
    let outcome = |it: &Summary| {
        (
            it.ending,
            it.growth,
            it.incomplete.len(),
            it.out_of_memory.is_empty(),
            it.figures.devices.len(),
        )
    };
    outcome(one) == outcome(other)
        && one.program == other.program
        && !differ(one.peak(), other.peak())
        && !differ(one.grown(), other.grown())
        && !differ(one.pinned_peak(), other.pinned_peak())
}

/// Groups the processes of a large job, with those that ran out of memory first and then the highest.
/// In a small job each process is a group of its own, in the order given.
pub fn merge(traces: &[Summary]) -> Vec<Alike<'_>> {
    if traces.len() <= MOST_UNMERGED {
        return traces.iter().map(|trace| Alike::of(&[trace])).collect();
    }
    let mut sorted = Vec::from_iter(traces);
    sorted.sort_by_key(|trace| (trace.out_of_memory.is_empty(), Reverse(trace.peak())));
    let mut groups = Vec::<Vec<&Summary>>::new();
    for trace in sorted {
        match groups.iter_mut().find(|group| are_alike(group[0], trace)) {
            Some(group) => group.push(trace),
            None => groups.push(vec![trace]),
        }
    }
    groups.iter().map(|group| Alike::of(group)).collect()
}
