//! What the terminal and the page both lead with: the failures, and who holds the memory.

use std::collections::BTreeMap;

use super::alike::{names, some_of};
use super::failure::{Failure, OtherProcess};
use super::findings::{Failures, Findings};
use super::groups::{Group, Held};
use super::holders::Memory;
use super::summary::Summary;
use crate::format::OutOfMemory;
use crate::text::{Table, bytes, count, counted, duration};

const LISTED_PROCESSES: usize = 8;
const LISTED_STAGED: usize = 12;
const FUNCTION_CHARACTERS: usize = 32;

impl Findings<'_> {
    /// Adds to a table's title that its figures are sums, if the report has several processes.
    fn summed(&self, title: &str) -> String {
        match self.traces.len() as u64 {
            1 => title.into(),
            processes => format!("{title}, summed over {} processes", count(processes)),
        }
    }

    /// Lists up to `most` lines that hold one sort of memory. Row N shows line N of [`Self::lines_of`].
    pub fn line_table(&self, memory: Memory, most: usize) -> Table {
        let held = self
            .lines_of(memory)
            .iter()
            .take_while(|line| line.total.most() > 0 || line.total.growing_bytes > 0);
        let rows = held.take(most).map(|line| {
            let names = [
                line.key.place(),
                shortened(line.key.function()),
                line.key.library.clone(),
            ];
            names.into_iter().chain(figures(line)).collect()
        });
        Table {
            title: self.summed(match memory {
                Memory::Buffers => "Who holds the memory, by line",
                Memory::Pinned => "Who holds pinned host memory",
                Memory::Driver => "Who made the contexts and loaded the modules",
            }),
            header: &[
                "Line", "Function", "Library", "At peak", "At end", "Blocks", "",
            ],
            figures: 3..6,
            rows: rows.collect(),
        }
    }

    /// Lists the lines whose buffers an MPI staged, the largest first.
    pub fn staged_table(&self) -> Table {
        let mut sums = BTreeMap::<_, (u64, u64)>::new();
        for staged in self.traces.iter().flat_map(|trace| &trace.figures.staged) {
            let sum = sums.entry((&staged.site, staged.source)).or_default();
            *sum = (
                sum.0.saturating_add(staged.bytes),
                sum.1.saturating_add(staged.buffers),
            );
        }
        let mut sums = Vec::from_iter(sums);
        sums.sort_by_key(|&(_, sum)| std::cmp::Reverse(sum));
        let rows = sums
            .into_iter()
            .take(LISTED_STAGED)
            .map(|((site, source), (size, buffers))| {
                vec![site.place(), source.into(), count(buffers), bytes(size)]
            });
        Table {
            title: self.summed("Buffers that the MPI staged through the host"),
            header: &["Line", "Allocator", "Buffers", "Size"],
            figures: 2..4,
            rows: rows.collect(),
        }
    }

    /// Lists the libraries that hold device buffers.
    pub fn library_table(&self) -> Table {
        let rows = self.libraries.iter().map(|group| {
            [group.key.library.into()]
                .into_iter()
                .chain(figures(group))
                .collect()
        });
        Table {
            title: self.summed("Who holds the memory, by library"),
            header: &["Library", "At peak", "At end", "Blocks", ""],
            figures: 1..4,
            rows: rows.collect(),
        }
    }
}

/// Drops a function's template arguments, and keeps the end of a name that is still too long.
fn shortened(name: &str) -> String {
    let name = match name.split_once('<') {
        Some((start, _)) if !start.is_empty() => start,
        _ => name,
    };
    match name.char_indices().nth_back(FUNCTION_CHARACTERS) {
        Some((index, before)) => format!("…{}", &name[index + before.len_utf8()..]),
        None => name.into(),
    }
}

/// Gives the last four cells of a holder's row: at peak, at end, blocks, and the remarks.
fn figures<Key>(group: &Group<Key>) -> [String; 4] {
    let mut remarks = Vec::new();
    if group.total.growing_bytes > 0 {
        remarks.push("growing".to_owned());
    }
    if !group.differing.is_empty() {
        remarks.push(describe_differing(group));
    }
    [
        bytes(group.total.at_peak_bytes),
        bytes(group.total.at_end_bytes),
        count(group.total.blocks_at_end),
        remarks.join("; "),
    ]
}

/// Names the processes that differ, with what they hold at the end, or at the peak if only that differs.
fn describe_differing<Key>(group: &Group<Key>) -> String {
    let differing = || group.differing.iter();
    let at_end = differing().any(|it| it.held.differs_at_end(&group.typical));
    let figure = |held: &Held| match at_end {
        true => bytes(held.at_end_bytes),
        false => bytes(held.at_peak_bytes),
    };
    let each = some_of(differing().map(|it| format!("{}: {}", it.process, figure(&it.held))));
    let when = if at_end { "" } else { " at peak" };
    format!("{each}{when} (others {})", figure(&group.typical))
}

/// Gives two paragraphs: what failed and where, and then who had the memory.
pub fn describe_failure(Failures { traces, failure }: &Failures) -> [String; 2] {
    let trace = traces[0];
    let (label, time, place) = (
        &trace.label,
        duration(failure.time_ns),
        failure.site.place(),
    );
    let also = match traces.len() {
        1 => String::new(),
        all => format!(
            " {} processes failed at that line: {}.",
            count(all as u64),
            names(traces)
        ),
    };
    let request = match failure.requested_bytes {
        0 => "a call".into(),
        size => format!("a request for {}", bytes(size)),
    };
    let library = &failure.site.library;
    match failure.device {
        OutOfMemory::HOST => [
            format!("{label}, at {time}: {request} of pinned host memory failed at {place}.{also}"),
            format!(
                "This process had pinned {} at most. Check the node's memory and the job's limit.",
                bytes(trace.pinned_peak())
            ),
        ],
        OutOfMemory::NO_DEVICE => [
            format!("{label}, at {time}: {request} failed at {place}.{also}"),
            "It had no context, so other processes may have filled the device before this one started.".into(),
        ],
        device => [
            format!("{label}, device {device}, at {time}: {request} failed at {place} ({library}).{also}"),
            describe_device(trace, failure),
        ],
    }
}

/// Says who held the device's memory at the failure, and how the process fared before and after it.
fn describe_device(trace: &Summary, failure: &Failure) -> String {
    let capacity = bytes(failure.capacity_bytes);
    let device = match failure.free_bytes {
        Some(free) => format!("The device had {} free of {capacity}.", bytes(free)),
        None => format!("The device has {capacity}."),
    };
    let earlier = match trace.out_of_memory_count - 1 {
        0 => String::new(),
        earlier => format!(" {} had failed before.", counted(earlier, "request")),
    };
    let ending = match failure.allocated_later {
        true => " The process went on to allocate.",
        false => "",
    };
    format!(
        "{device} This process had {} in use, gpumem's caches held {} until they gave way, and peers still mapped {} that it had freed.{}{earlier}{ending}",
        bytes(failure.in_use_bytes),
        bytes(failure.cached_bytes),
        bytes(failure.held_by_peers_bytes),
        describe_others(failure),
    )
}

/// Says what other processes held, in a sentence that starts with a space. It is empty if that is
/// unknown.
fn describe_others(failure: &Failure) -> String {
    let describe = |other: &OtherProcess| {
        let name = if other.name.is_empty() {
            "a process"
        } else {
            &other.name
        };
        let job = if other.is_same_job {
            ", of this job"
        } else {
            ""
        };
        format!("{name} (pid {}{job}) had {}", other.pid, bytes(other.bytes))
    };
    match (failure.other_processes.as_deref(), failure.held_elsewhere()) {
        (Some([]), _) => " No other process had memory there.".into(),
        (Some(all), _) => {
            let rest = all
                .iter()
                .skip(LISTED_PROCESSES)
                .map(|it| it.bytes)
                .reduce(u64::saturating_add);
            let rest = rest.map(|rest| format!("the others had {}", bytes(rest)));
            let each = all.iter().take(LISTED_PROCESSES).map(describe).chain(rest);
            format!(" Beside it, {}.", Vec::from_iter(each).join(", "))
        }
        (None, Some(rest)) => format!(
            " Contexts and other processes, which NVML did not list, had {}.",
            bytes(rest)
        ),
        (None, None) => String::new(),
    }
}
