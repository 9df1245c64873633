//! What the terminal and the page both lead with: the failures, and who holds the memory.

use super::findings::{Findings, some_of};
use super::groups::{self, Group};
use super::summary::{Failure, Summary};
use crate::format::OutOfMemory;
use crate::text::{Table, bytes, count, counted, duration};

const FUNCTION_CHARACTERS: usize = 32;

impl Findings<'_> {
    /// Its rows are those of the first [`Self::lines`].
    pub fn line_table(&self, most: usize) -> Table {
        let held = self
            .lines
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
            title: "Who holds the memory, by line",
            header: &[
                "Line", "Function", "Library", "At peak", "At end", "Blocks", "",
            ],
            figures: 3..6,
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
            title: "Who holds the memory, by library",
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
pub fn describe_failure(trace: &Summary, failure: &Failure) -> [String; 2] {
    let request = match failure.requested_bytes {
        0 => "a call".into(),
        size => format!("a request for {}", bytes(size)),
    };
    if failure.device == OutOfMemory::NO_DEVICE {
        return [
            format!("{}, at {}: {request} failed at {}.", trace.label, duration(failure.time_ns), failure.site.place()),
            "It had no context, so other processes may have filled the device before this one started.".into(),
        ];
    }
    let what = format!(
        "{}, device {}, at {}: {request} failed at {} ({}).",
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
        "{device} This process had {} in use, gpumem's caches held {} until they gave way, and peers still mapped {} that it had freed.{earlier}{ending}",
        bytes(failure.in_use_bytes),
        bytes(failure.cached_bytes),
        bytes(failure.held_by_peers_bytes),
    );
    [what, state]
}
