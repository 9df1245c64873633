//! The report's words and figures, which the terminal and the page both show.

use std::cmp::Reverse;

use super::analysis::{DeviceFigures, source_name};
use super::findings::Findings;
use super::summary::{Growth, Summary};
use crate::format::Source;
use crate::text::{Table, bytes, count, counted, duration, percent};

const LISTED_BLOCKS: usize = 10;

pub struct Headline {
    pub name: &'static str,
    pub value: String,
    pub detail: String,
}

fn total(values: impl Iterator<Item = u64>) -> u64 {
    values.fold(0, u64::saturating_add)
}

pub fn devices(traces: &[Summary]) -> impl Iterator<Item = (&Summary, &DeviceFigures)> {
    traces.iter().flat_map(|trace| {
        trace
            .figures
            .devices
            .iter()
            .map(move |device| (trace, device))
    })
}

fn has_cache(source: &str) -> bool {
    [Source::Nccl, Source::Malloc, Source::Managed]
        .map(source_name)
        .contains(&source)
}

pub fn subtitle(traces: &[Summary]) -> String {
    format!(
        "{}, {}, {}",
        counted(traces.len() as u64, "trace"),
        counted(
            total(traces.iter().map(|trace| trace.figures.events)),
            "event"
        ),
        duration(
            traces
                .iter()
                .map(|trace| trace.duration_ns)
                .max()
                .unwrap_or(0)
        )
    )
}

pub fn headlines(findings: &Findings) -> Vec<Headline> {
    let traces = findings.traces;
    let highest = |name, figure: fn(&DeviceFigures) -> u64| {
        let top = devices(traces).min_by_key(|(_, device)| Reverse(figure(device)));
        let top = top.filter(|(_, device)| figure(device) > 0);
        Headline {
            name,
            value: bytes(top.map_or(0, |(_, device)| figure(device))),
            detail: top.map_or(String::new(), |(trace, device)| {
                format!("{}, device {}", trace.label, device.device)
            }),
        }
    };
    vec![
        highest("Peak in use", |device| device.peak_in_use_bytes),
        growing(findings),
        left_at_exit(traces),
        highest("Peak rounding waste", |device| {
            device.peak_rounding_waste_bytes
        }),
        hit_rate(traces),
        time_saved(traces),
    ]
}

fn growing(findings: &Findings) -> Headline {
    let grown = findings
        .libraries
        .iter()
        .map(|group| group.total.growing_bytes);
    let lines = findings
        .lines
        .iter()
        .filter(|line| line.total.growing_bytes > 0);
    let (value, detail) = match findings.growth {
        Growth::Found => (
            bytes(total(grown)),
            format!("at {}", counted(lines.count() as u64, "line")),
        ),
        Growth::None => ("none".into(), "no line keeps growing".into()),
        Growth::Unknown => ("unknown".into(), "the traces cannot rule it out".into()),
    };
    Headline {
        name: "Growing",
        value,
        detail,
    }
}

fn left_at_exit(traces: &[Summary]) -> Headline {
    let exited = || devices(traces).filter(|(trace, _)| trace.leaked_bytes.is_some());
    let unfinished = traces
        .iter()
        .filter(|trace| trace.leaked_bytes.is_none())
        .count();
    let blocks = counted(
        total(exited().map(|(_, device)| device.unfreed_blocks)),
        "block",
    );
    let size = bytes(total(exited().map(|(_, device)| device.unfreed_bytes)));
    let (value, detail) = match unfinished {
        _ if traces.iter().any(|trace| !trace.incomplete.is_empty()) => {
            ("unknown".into(), format!("{size} in what the traces show"))
        }
        0 => (size, format!("{blocks}, growing or not")),
        all if all == traces.len() => ("unknown".into(), "no trace reaches its exit".into()),
        some => (
            size,
            format!(
                "{blocks}, not counting {}",
                counted(some as u64, "unfinished trace")
            ),
        ),
    };
    Headline {
        name: "Left at exit",
        value,
        detail,
    }
}

fn hit_rate(traces: &[Summary]) -> Headline {
    let sources = traces.iter().flat_map(|trace| &trace.figures.sources);
    let cached = sources.filter(|(name, _)| has_cache(name));
    let hits = total(cached.clone().map(|(_, source)| source.hits));
    let allocations = total(cached.map(|(_, source)| source.allocations));
    Headline {
        name: "Cache hit rate",
        value: percent(hits, allocations),
        detail: format!("{} of {}", count(hits), counted(allocations, "allocation")),
    }
}

fn time_saved(traces: &[Summary]) -> Headline {
    let known = traces
        .iter()
        .filter_map(|trace| trace.figures.time_saved_ns);
    let detail = match traces.len() - known.clone().count() {
        0 => "a low estimate, summed over processes".into(),
        all if all == traces.len() => "too few timed misses to compare with".into(),
        some => format!(
            "a low estimate, not counting {}",
            counted(some as u64, "trace")
        ),
    };
    Headline {
        name: "Time saved",
        value: signed_duration(known.reduce(i64::saturating_add)),
        detail,
    }
}

fn signed_duration(nanoseconds: Option<i64>) -> String {
    match nanoseconds {
        None => "unknown".into(),
        Some(saved) => format!(
            "{}{}",
            if saved < 0 { "-" } else { "" },
            duration(saved.unsigned_abs())
        ),
    }
}

pub fn tables(traces: &[Summary]) -> Vec<Table> {
    let mut tables = vec![
        processes(traces),
        memory(traces),
        allocations(traces),
        sharing(traces),
        unfreed(traces),
    ];
    tables.retain(|table| !table.rows.is_empty());
    tables
}

fn processes(traces: &[Summary]) -> Table {
    let row = |trace: &Summary| {
        vec![
            trace.label.clone(),
            trace.program.clone(),
            trace.host.clone(),
            count(trace.figures.events),
            duration(trace.duration_ns),
            signed_duration(trace.figures.time_saved_ns),
        ]
    };
    Table {
        title: "Processes",
        header: &[
            "Process",
            "Program",
            "Host",
            "Events",
            "Duration",
            "Time saved",
        ],
        figures: 3..6,
        rows: traces.iter().map(row).collect(),
    }
}

fn memory(traces: &[Summary]) -> Table {
    let row = |(trace, device): (&Summary, &DeviceFigures)| {
        vec![
            trace.label.clone(),
            device.device.to_string(),
            bytes(device.peak_in_use_bytes),
            bytes(device.peak_held_bytes),
            bytes(device.peak_rounding_waste_bytes),
            bytes(device.unfreed_bytes),
            count(device.unfreed_blocks),
        ]
    };
    Table {
        title: "Memory",
        header: &[
            "Process",
            "Device",
            "Peak in use",
            "With cache",
            "Peak waste",
            "Unfreed",
            "Blocks",
        ],
        figures: 1..7,
        rows: devices(traces).map(row).collect(),
    }
}

fn allocations(traces: &[Summary]) -> Table {
    let mut rows = Vec::new();
    for trace in traces {
        rows.extend(trace.figures.sources.iter().map(|(&name, source)| {
            vec![
                trace.label.clone(),
                name.into(),
                count(source.allocations),
                count(source.frees),
                percent(
                    source.hits,
                    if has_cache(name) {
                        source.allocations
                    } else {
                        0
                    },
                ),
                bytes(source.allocated_bytes),
                percent(source.rounding_waste_bytes, source.allocated_bytes),
            ]
        }));
    }
    Table {
        title: "Allocations",
        header: &[
            "Process",
            "Allocator",
            "Calls",
            "Frees",
            "Hit rate",
            "Allocated",
            "Waste",
        ],
        figures: 2..7,
        rows,
    }
}

fn sharing(traces: &[Summary]) -> Table {
    let row = |trace: &Summary| {
        let ipc = &trace.figures.ipc;
        (ipc.exports + ipc.maps > 0).then(|| {
            vec![
                trace.label.clone(),
                count(ipc.exports),
                count(ipc.maps),
                percent(ipc.map_hits, ipc.maps),
                count(ipc.unmaps),
            ]
        })
    };
    Table {
        title: "Sharing between processes",
        header: &["Process", "Exports", "Maps", "Hit rate", "Unmaps"],
        figures: 1..5,
        rows: traces.iter().filter_map(row).collect(),
    }
}

fn unfreed(traces: &[Summary]) -> Table {
    let mut blocks = Vec::new();
    for trace in traces {
        blocks.extend(
            trace
                .figures
                .largest_unfreed
                .iter()
                .map(|block| (trace, block)),
        );
    }
    // A killed rank's working memory would crowd out what the others left at exit.
    blocks.sort_by_key(|(trace, block)| (trace.leaked_bytes.is_none(), Reverse(block.bytes)));
    let rows = blocks.iter().take(LISTED_BLOCKS).map(|(trace, block)| {
        vec![
            trace.label.clone(),
            block.source.into(),
            block.address.clone(),
            block.device.to_string(),
            bytes(block.bytes),
            duration(block.allocated_ns),
        ]
    });
    Table {
        title: "Largest unfreed blocks",
        header: &[
            "Process",
            "Allocator",
            "Address",
            "Device",
            "Size",
            "Allocated at",
        ],
        figures: 3..6,
        rows: rows.collect(),
    }
}
