//! What the terminal and the page both lead with: the failures, and who holds the memory.

use std::collections::BTreeMap;

use super::alike::{names, some_of};
use super::failure::{Failure, OtherProcess};
use super::findings::{Failures, Findings};
use super::groups::{self, Group};
use super::holders::Memory;
use crate::format::OutOfMemory;
use crate::text::{Table, bytes, count, counted, duration};

const LISTED_PROCESSES: usize = 8;
const LISTED_STAGED: usize = 12;
const FUNCTION_CHARACTERS: usize = 32;

impl Findings<'_> {
    /// Says in a table's title that its figures are sums, where they are.
    fn summed(&self, title: &str) -> String {
        match self.traces.len() as u64 {
            1 => title.into(),
            processes => format!("{title}, summed over {} processes", count(processes)),
        }
    }

    /// The table's rows are the first of [`Self::lines_of`].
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

fn shortened(name: &str) -> String {
    let name = name
        .split_once('<')
        .map(|(start, _)| start)
        .filter(|start| !start.is_empty())
        .unwrap_or(name);
    match name.char_indices().nth_back(FUNCTION_CHARACTERS) {
        Some((index, before)) => format!("…{}", &name[index + before.len_utf8()..]),
        None => name.into(),
    }
}

fn figures<Key>(group: &Group<Key>) -> [String; 4] {
    let growing = (group.total.growing_bytes > 0).then(|| "growing".to_owned());
    let at_end = group
        .differing
        .iter()
        .any(|process| process.held.differs_at_end(&group.typical));
    let figure = |held: &groups::Held| {
        bytes(if at_end {
            held.at_end_bytes
        } else {
            held.at_peak_bytes
        })
    };
    let differing = (!group.differing.is_empty()).then(|| {
        let each = group
            .differing
            .iter()
            .map(|process| format!("{}: {}", process.process, figure(&process.held)));
        let when = if at_end { "" } else { " at peak" };
        format!(
            "{}{when} (others {})",
            some_of(each),
            figure(&group.typical)
        )
    });
    [
        bytes(group.total.at_peak_bytes),
        bytes(group.total.at_end_bytes),
        count(group.total.blocks_at_end),
        Vec::from_iter(growing.into_iter().chain(differing)).join("; "),
    ]
}

/// What failed and where, and then the state of the device.
pub fn describe_failure(Failures { traces, failure }: &Failures) -> [String; 2] {
    let trace = traces[0];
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
    if failure.device == OutOfMemory::HOST {
        let (time, place) = (duration(failure.time_ns), failure.site.place());
        let pinned = trace
            .figures
            .pinned
            .as_ref()
            .map_or(0, |it| it.peak_in_use_bytes);
        return [
            format!(
                "{}, at {time}: {request} of pinned host memory failed at {place}.{also}",
                trace.label
            ),
            format!(
                "This process had pinned {} at most. Check the node's memory and the job's limit.",
                bytes(pinned)
            ),
        ];
    }
    if failure.device == OutOfMemory::NO_DEVICE {
        return [
            format!("{}, at {}: {request} failed at {}.{also}", trace.label, duration(failure.time_ns), failure.site.place()),
            "It had no context, so other processes may have filled the device before this one started.".into(),
        ];
    }
    let what = format!(
        "{}, device {}, at {}: {request} failed at {} ({}).{also}",
        trace.label,
        failure.device,
        duration(failure.time_ns),
        failure.site.place(),
        failure.site.library,
    );
    let device = match failure.free_bytes {
        Some(free) => format!(
            "The device had {} free of {}.",
            bytes(free),
            bytes(failure.capacity_bytes)
        ),
        None => format!("The device has {}.", bytes(failure.capacity_bytes)),
    };
    let earlier = match trace.out_of_memory_count - 1 {
        0 => String::new(),
        earlier => format!(" {} had failed before.", counted(earlier, "request")),
    };
    let ending = if failure.allocated_later {
        " The process went on to allocate."
    } else {
        ""
    };
    let state = format!(
        "{device} This process had {} in use, gpumem's caches held {} until they gave way, and peers still mapped {} that it had freed.{}{earlier}{ending}",
        bytes(failure.in_use_bytes),
        bytes(failure.cached_bytes),
        bytes(failure.held_by_peers_bytes),
        describe_others(failure),
    );
    [what, state]
}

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
