//! The report's words and figures, which the terminal and the page both show.

use std::cmp::Reverse;

use super::alike::{Alike, names};
use super::findings::Findings;
use super::levels::DeviceFigures;
use super::summary::{Growth, Summary, longest_duration};
use crate::format::Source;
use crate::text::{Table, bytes, count, counted, duration, percent};

const LISTED_BLOCKS: usize = 10;

/// One of the figures that sum up a job, with a short explanation in `detail`.
pub struct Headline {
    pub name: &'static str,
    pub value: String,
    pub detail: String,
}

fn total(values: impl Iterator<Item = u64>) -> u64 {
    values.fold(0, u64::saturating_add)
}

fn devices(traces: &[Summary]) -> impl Iterator<Item = (&Summary, &DeviceFigures)> {
    traces.iter().flat_map(|trace| {
        trace
            .figures
            .devices
            .iter()
            .map(move |device| (trace, device))
    })
}

/// Whether gpumem can cache the allocator of this name, so that its hit rate means something.
fn has_cache(source: &str) -> bool {
    [
        Source::Nccl,
        Source::Malloc,
        Source::Pitched,
        Source::Managed,
        Source::Pinned,
    ]
    .map(Source::name)
    .contains(&source)
}

/// Gives the size of the job, such as "4 traces, 1,200 events, 3.5 s".
pub fn subtitle(traces: &[Summary]) -> String {
    let events = total(traces.iter().map(|trace| trace.figures.events));
    format!(
        "{}, {}, {}",
        counted(traces.len() as u64, "trace"),
        counted(events, "event"),
        duration(longest_duration(traces))
    )
}

/// Gives the highest figure of any process and device, with all the processes that reach it.
fn highest(traces: &[Summary], name: &'static str, figure: fn(&DeviceFigures) -> u64) -> Headline {
    let most = devices(traces)
        .map(|(_, device)| figure(device))
        .max()
        .unwrap_or(0);
    let tied = Vec::from_iter(devices(traces).filter(|(_, device)| figure(device) == most));
    let mut processes = Vec::from_iter(tied.iter().map(|&(trace, _)| trace));
    processes.dedup_by(|one, other| std::ptr::eq(*one, *other));
    let detail = match tied[..] {
        _ if most == 0 => String::new(),
        [(trace, device)] => format!("{}, device {}", trace.label, device.device),
        _ if processes.len() == 1 => names(&processes),
        _ => format!("each of {}", names(&processes)),
    };
    let (value, detail) = match (is_incomplete(traces), most) {
        (true, 0) => ("unknown".into(), "the traces lack calls".into()),
        (true, _) => (bytes(most), format!("or more: {detail}")),
        (false, _) => (bytes(most), detail),
    };
    Headline {
        name,
        value,
        detail,
    }
}

fn is_incomplete(traces: &[Summary]) -> bool {
    traces.iter().any(|trace| !trace.incomplete.is_empty())
}

/// Gives the figures that sum up the job. A figure that the traces cannot give is "unknown", and never
/// 0.
pub fn headlines(findings: &Findings) -> Vec<Headline> {
    let traces = findings.traces;
    vec![
        highest(traces, "Peak in use", |device| device.peak_in_use_bytes),
        growing(findings),
        left_at_exit(traces),
        highest(traces, "Peak rounding waste", |device| {
            device.peak_waste_with_pages_bytes
        }),
        hit_rate(traces),
        time_saved(traces),
    ]
}

fn growing(findings: &Findings) -> Headline {
    let holdings = findings
        .traces
        .iter()
        .flat_map(|trace| &trace.figures.holdings);
    let (grown, lines) = (holdings.map(|holding| holding.grown), findings.growing());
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
        _ if is_incomplete(traces) => ("unknown".into(), "the traces lack calls".into()),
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
    let known = traces.iter().filter_map(saved_by);
    let detail = match traces.len() - known.clone().count() {
        0 if known.clone().all(|saved| saved == 0) => "no cache served a call".into(),
        0 => "a low estimate, summed over processes".into(),
        _ if is_incomplete(traces) => "the traces lack calls".into(),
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

/// Gives the time that the caches saved in a process, unless that is unknown or its trace is
/// incomplete.
fn saved_by(trace: &Summary) -> Option<i64> {
    trace
        .figures
        .time_saved_ns
        .filter(|_| trace.incomplete.is_empty())
}

fn signed_duration(nanoseconds: Option<i64>) -> String {
    match nanoseconds {
        None => "unknown".into(),
        Some(0) => "none".into(),
        Some(saved) => format!(
            "{}{}",
            if saved < 0 { "-" } else { "" },
            duration(saved.unsigned_abs())
        ),
    }
}

/// Gives the tables about processes and devices, without those that have no rows.
pub fn tables(findings: &Findings) -> Vec<Table> {
    let alike = &findings.alike[..];
    let mut tables = vec![
        totals(alike),
        processes(alike),
        memory(alike),
        allocations(alike),
        sharing(alike),
        unfreed(alike),
    ];
    tables.retain(|table| !table.rows.is_empty());
    tables
}

fn or_unknown(size: Option<u64>) -> String {
    size.map_or("unknown".into(), bytes)
}

fn totals(alike: &[Alike]) -> Table {
    let mut rows = Vec::new();
    for Alike { trace, label } in alike {
        for device in &trace.figures.devices {
            rows.extend(device.totals.iter().map(|totals| {
                let buffers = totals.buffers_bytes + totals.cached_bytes;
                let sizes = [
                    totals.device_bytes,
                    totals.process_bytes,
                    Some(buffers),
                    Some(totals.page_waste_bytes + totals.unused_in_pools_bytes),
                    totals.contexts_and_modules_bytes,
                    totals.unexplained_bytes,
                ];
                [label.clone(), device.device.to_string()]
                    .into_iter()
                    .chain(sizes.map(or_unknown))
                    .collect()
            }));
        }
    }
    Table {
        title: "What the driver says, at its highest reading".into(),
        header: &[
            "Process",
            "Device",
            "All processes",
            "This one",
            "Buffers",
            "Pages, pools",
            "Contexts",
            "Unexplained",
        ],
        figures: 1..8,
        rows,
    }
}

fn processes(alike: &[Alike]) -> Table {
    let row = |Alike { trace, label }: &Alike| {
        vec![
            label.clone(),
            trace.program.clone(),
            trace.host.clone(),
            count(trace.figures.events),
            duration(trace.duration_ns),
            signed_duration(saved_by(trace)),
        ]
    };
    Table {
        title: "Processes".into(),
        header: &[
            "Process",
            "Program",
            "Host",
            "Events",
            "Duration",
            "Time saved",
        ],
        figures: 3..6,
        rows: alike.iter().map(row).collect(),
    }
}

fn memory(alike: &[Alike]) -> Table {
    let mut rows = Vec::new();
    for Alike { trace, label } in alike {
        let devices = trace
            .figures
            .devices
            .iter()
            .map(|it| (it.device.to_string(), it));
        for (name, place) in
            devices.chain(trace.figures.pinned.iter().map(|it| ("pinned".into(), it)))
        {
            // A 0 in an incomplete trace may only mean that the calls were missed.
            let size = |size| match size {
                0 if !trace.incomplete.is_empty() => "unknown".into(),
                _ => bytes(size),
            };
            rows.push(vec![
                label.clone(),
                name,
                size(place.peak_in_use_bytes),
                size(place.peak_held_bytes),
                size(place.peak_waste_with_pages_bytes),
                size(place.unfreed_bytes),
                count(place.unfreed_blocks),
            ]);
        }
    }
    Table {
        title: "Memory".into(),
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
        rows,
    }
}

fn allocations(alike: &[Alike]) -> Table {
    let mut rows = Vec::new();
    for Alike { trace, label } in alike {
        rows.extend(trace.figures.sources.iter().map(|(&name, source)| {
            vec![
                label.clone(),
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
        title: "Allocations".into(),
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

fn sharing(alike: &[Alike]) -> Table {
    let row = |Alike { trace, label }: &Alike| {
        let ipc = &trace.figures.ipc;
        (ipc.exports + ipc.maps > 0).then(|| {
            vec![
                label.clone(),
                count(ipc.exports),
                count(ipc.maps),
                percent(ipc.map_hits, ipc.maps),
                count(ipc.unmaps),
            ]
        })
    };
    Table {
        title: "Sharing between processes".into(),
        header: &["Process", "Exports", "Maps", "Hit rate", "Unmaps"],
        figures: 1..5,
        rows: alike.iter().filter_map(row).collect(),
    }
}

fn unfreed(alike: &[Alike]) -> Table {
    let mut blocks = Vec::new();
    for Alike { trace, .. } in alike {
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
        title: "Largest unfreed blocks".into(),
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
