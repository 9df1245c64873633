//! Who holds the memory, merged over processes: by line and by library.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use super::holders::{Holding, Memory};
use super::site::Site;
use super::stacks::CallStack;
use super::summary::Summary;

/// Two sizes differ if they are further apart than one part in this many of the larger.
const TOLERANCE: u64 = 10;

/// What a line or a library holds. Sizes are those that were asked for.
#[derive(Debug, Clone, Copy, Default, Serialize)]
pub struct Held {
    pub at_peak_bytes: u64,
    pub at_end_bytes: u64,
    pub blocks_at_end: u64,
    /// What the holder had grown to; 0 unless it keeps growing.
    pub growing_bytes: u64,
}

/// A process in which a holder's figures are far from the median.
#[derive(Debug, Serialize)]
pub struct Differing<'a> {
    pub process: &'a str,
    pub rank: Option<u32>,
    #[serde(flatten)]
    pub held: Held,
}

/// One holder, which `Key` names, in all of a job's processes.
#[derive(Debug, Serialize)]
pub struct Group<'a, Key> {
    #[serde(flatten)]
    pub key: Key,
    #[serde(flatten)]
    pub total: Held,
    /// The median of each figure over the processes.
    pub typical: Held,
    /// The processes that differ from `typical`, the furthest first.
    pub differing: Vec<Differing<'a>>,
    /// A line's stack that grew the most, or else that held the most.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stack: Option<&'a CallStack>,
}

/// The key of a group of all that one library allocated.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Library<'a> {
    pub library: &'a str,
}

/// The group of all that one site allocated.
pub type Line<'a> = Group<'a, &'a Site>;

impl Held {
    fn add(&mut self, holding: &Holding) {
        let add = |sum: &mut u64, more| *sum = sum.saturating_add(more);
        add(&mut self.at_peak_bytes, holding.at_peak);
        add(&mut self.at_end_bytes, holding.at_end);
        add(&mut self.blocks_at_end, holding.blocks);
        add(&mut self.growing_bytes, holding.grown);
    }

    /// Gives the larger of the bytes at the peak and at the end.
    pub fn most(&self) -> u64 {
        self.at_peak_bytes.max(self.at_end_bytes)
    }

    pub fn differs_at_end(&self, other: &Held) -> bool {
        differ(self.at_end_bytes, other.at_end_bytes)
    }

    fn differs(&self, other: &Held) -> bool {
        self.differs_at_end(other) || differ(self.at_peak_bytes, other.at_peak_bytes)
    }
}

/// Whether two sizes are more than a tenth apart.
pub fn differ(one: u64, other: u64) -> bool {
    one.abs_diff(other) > one.max(other) / TOLERANCE
}

/// Merges the holdings of one sort of memory by site, with the growing first and then the largest.
pub fn by_line(traces: &[Summary], memory: Memory) -> Vec<Line<'_>> {
    merge(traces, memory, |holding| &*holding.site)
}

/// Merges the holdings of device buffers by library, with the growing first and then the largest.
pub fn by_library(traces: &[Summary]) -> Vec<Group<'_, Library<'_>>> {
    let mut groups = merge(traces, Memory::Buffers, |holding| Library {
        library: &holding.site.library,
    });
    groups.iter_mut().for_each(|group| group.stack = None);
    groups
}

/// Makes a group of the holdings that have each `key`, with the growing first and then the largest.
fn merge<'a, Key: Ord>(
    traces: &'a [Summary],
    memory: Memory,
    key: impl Fn(&'a Holding) -> Key,
) -> Vec<Group<'a, Key>> {
    let mut members = BTreeMap::<Key, Vec<(usize, &Holding)>>::new();
    for (index, trace) in traces.iter().enumerate() {
        let holdings = trace.figures.holdings.iter();
        for holding in holdings.filter(|holding| holding.place.memory == memory) {
            members
                .entry(key(holding))
                .or_default()
                .push((index, holding));
        }
    }
    let mut groups: Vec<_> = members
        .into_iter()
        .map(|(key, members)| group(traces, key, &members))
        .collect();
    groups.sort_by_key(|group| Reverse((group.total.growing_bytes, group.total.most())));
    groups
}

/// Sums up `members`, each of which is a holding with the index of its trace.
fn group<'a, Key>(
    traces: &'a [Summary],
    key: Key,
    members: &[(usize, &'a Holding)],
) -> Group<'a, Key> {
    let (mut total, mut each) = (Held::default(), vec![Held::default(); traces.len()]);
    for &(trace, holding) in members {
        total.add(holding);
        each[trace].add(holding);
    }
    let median = |figure: fn(&Held) -> u64| {
        let mut values: Vec<_> = each.iter().map(figure).collect();
        *values.select_nth_unstable((each.len() - 1) / 2).1
    };
    let typical = Held {
        at_peak_bytes: median(|held| held.at_peak_bytes),
        at_end_bytes: median(|held| held.at_end_bytes),
        blocks_at_end: median(|held| held.blocks_at_end),
        growing_bytes: median(|held| held.growing_bytes),
    };
    let differing = traces
        .iter()
        .zip(each)
        .filter(|(_, held)| held.differs(&typical));
    let mut differing: Vec<_> = differing
        .map(|(trace, held)| Differing {
            process: &trace.label,
            rank: trace.rank,
            held,
        })
        .collect();
    differing.sort_by_key(|process| Reverse(process.held.most().abs_diff(typical.most())));
    let with_stacks = members
        .iter()
        .map(|&(_, holding)| holding)
        .filter(|holding| !holding.stack.frames.is_empty());
    let heaviest = with_stacks.max_by_key(|holding| (holding.grown, holding.at_peak));
    Group {
        key,
        total,
        typical,
        differing,
        stack: heaviest.map(|holding| &holding.stack),
    }
}
