//! Memory over time for each process and device, with links to the lines that allocated it.

use std::collections::HashMap;
use std::io::{self, Write};

use super::analysis::DeviceFigures;
use super::findings::Findings;
use super::markup::{escape, link_to_line};
use super::site::Site;
use super::summary::{Failure, Summary};
use super::tables;
use super::timeline::Level;
use crate::text::{bytes, duration};

/// The charts' own units, across and down.
const EXTENT: f64 = 1000.0;
const LISTED_HOLDERS: usize = 3;

/// The index of each site among the findings' lines.
pub type Lines<'a> = HashMap<&'a Site, usize>;

struct Axis {
    end: u64,
    tick: u64,
}

impl Axis {
    /// The first of `ticks` that divides `end` into at most `parts`.
    fn new(end: u64, parts: u64, mut ticks: impl Iterator<Item = u64>) -> Axis {
        let end = end.max(1);
        let tick = ticks
            .find(|&tick| end.div_ceil(tick) <= parts)
            .unwrap_or(end);
        Axis { end, tick }
    }

    fn of_bytes(highest: u64) -> Axis {
        let Axis { end, tick } = Axis::new(highest, 5, (0..64).map(|power| 1 << power));
        Axis {
            end: end.checked_next_multiple_of(tick).unwrap_or(end),
            tick,
        }
    }

    fn of_time(end: u64) -> Axis {
        let decimal = (0..10).flat_map(|power| [1, 2, 5].map(|digit| digit * 10u64.pow(power)));
        let seconds = [10, 20, 30, 60, 120, 300, 600, 1800].into_iter();
        let hours = [1, 2, 3, 6, 12, 24, 48, 96, 240].map(|hours| hours * 3600);
        let long = seconds.chain(hours).map(|seconds| seconds * 1_000_000_000);
        Axis::new(end, 6, decimal.chain(long))
    }

    fn ticks(&self) -> impl Iterator<Item = u64> {
        (0..=self.end / self.tick).map(|index| index * self.tick)
    }

    fn share(&self, value: u64) -> f64 {
        value as f64 / self.end as f64
    }
}

fn failures_on(trace: &Summary, device: i32) -> impl Iterator<Item = &Failure> {
    trace
        .out_of_memory
        .iter()
        .filter(move |failure| failure.device == device)
}

/// A device that ran out is drawn up to its capacity.
fn height(trace: &Summary, device: &DeviceFigures) -> u64 {
    let capacities = failures_on(trace, device.device).map(|failure| failure.capacity_bytes);
    capacities.fold(device.peak_held_bytes, u64::max)
}

pub fn write_all(out: &mut impl Write, findings: &Findings, lines: &Lines) -> io::Result<()> {
    let traces = findings.traces;
    let charted = || tables::devices(traces).filter(|(trace, device)| height(trace, device) > 0);
    let Some(highest) = charted().map(|(trace, device)| height(trace, device)).max() else {
        return Ok(());
    };
    let memory = Axis::of_bytes(highest);
    let time = Axis::of_time(
        traces
            .iter()
            .map(|trace| trace.duration_ns)
            .max()
            .unwrap_or(0),
    );
    writeln!(
        out,
        r#"<h2>Memory over time</h2>
<p class="muted"><span class="key in-use"></span>In use <span class="key held"></span>Cached &emsp; All charts share their scales. Click a rise to see the line that allocated it.</p>
<div class="charts">"#
    )?;
    for (trace, device) in charted() {
        write_chart(out, trace, device, &time, &memory, lines)?;
    }
    writeln!(out, "</div>")
}

fn write_chart(
    out: &mut impl Write,
    trace: &Summary,
    device: &DeviceFigures,
    time: &Axis,
    memory: &Axis,
    lines: &Lines,
) -> io::Result<()> {
    let name = escape(&format!("{}, device {}", trace.label, device.device));
    let peak = format!(
        "peak {} at {}",
        bytes(device.peak_in_use_bytes),
        duration(device.peak_time_ns)
    );
    let step = device.timeline.step_nanoseconds();
    let mut changes: Vec<(u64, Level)> = (0..)
        .zip(&device.timeline.steps)
        .map(|(index, &level)| (index * step, level))
        .collect();
    changes.dedup_by_key(|(_, level)| *level);
    let data: Vec<_> = changes
        .iter()
        .map(|(at, level)| [*at, level.in_use, level.held])
        .collect();
    let mut allocations: Vec<(u64, Option<&usize>)> = (0..)
        .zip(&device.timeline.largest)
        .filter_map(|(index, largest)| {
            let site = &trace.figures.sites[largest.as_ref()?.site as usize];
            Some((index * step, lines.get(&**site)))
        })
        .collect();
    allocations.dedup_by_key(|(_, line)| *line);
    write!(
        out,
        r#"<figure><figcaption><b>{name}</b><output>{peak}</output></figcaption>
<div class="plot" data-axis="{}" data-end="{}" data-changes="{}" data-allocations="{}">"#,
        time.end,
        trace.duration_ns,
        serde_json::to_string(&data)?,
        serde_json::to_string(&allocations)?,
    )?;
    for tick in memory.ticks() {
        write!(
            out,
            r#"<div class="y" style="bottom:{:.1}%"><span>{}</span></div>"#,
            100.0 * memory.share(tick),
            bytes(tick)
        )?;
    }
    for tick in time.ticks() {
        let text = if tick == 0 {
            "0".into()
        } else {
            duration(tick)
        };
        write!(
            out,
            r#"<span class="x" style="left:{:.1}%">{text}</span>"#,
            100.0 * time.share(tick)
        )?;
    }
    write!(
        out,
        r#"<svg viewBox="0 0 {EXTENT} {EXTENT}" preserveAspectRatio="none" role="img" aria-label="{name}: {peak}">"#
    )?;
    for (class, column) in [("held", 2), ("in-use", 1)] {
        write!(out, r#"<path class="{class}" d="M0 {EXTENT}"#)?;
        for change in &data {
            write!(
                out,
                "H{:.1}V{:.0}",
                EXTENT * time.share(change[0]),
                EXTENT * (1.0 - memory.share(change[column]))
            )?;
        }
        write!(
            out,
            r#"H{:.1}V{EXTENT}Z"/>"#,
            EXTENT * time.share(trace.duration_ns)
        )?;
    }
    write!(out, r#"</svg><div class="cursor" hidden></div>"#)?;
    write_failures(
        out,
        failures_on(trace, device.device).collect(),
        time,
        memory,
        lines,
    )?;
    write!(out, "</div>")?;
    write_holders(out, trace, device.device, lines)?;
    writeln!(out, "</figure>")
}

fn write_failures(
    out: &mut impl Write,
    failures: Vec<&Failure>,
    time: &Axis,
    memory: &Axis,
    lines: &Lines,
) -> io::Result<()> {
    let Some(capacity) = failures.iter().map(|failure| failure.capacity_bytes).max() else {
        return Ok(());
    };
    write!(
        out,
        r#"<div class="capacity" style="bottom:{:.1}%"><span>capacity {}</span></div>"#,
        100.0 * memory.share(capacity),
        bytes(capacity)
    )?;
    for failure in failures {
        let target = lines
            .get(&*failure.site)
            .map_or("failures".into(), |index| format!("line-{index}"));
        write!(
            out,
            r##"<a class="failure" href="#{target}" style="left:{:.1}%" title="Out of memory at {}"><span>out of memory</span></a>"##,
            100.0 * time.share(failure.time_ns),
            escape(&failure.site.place()),
        )?;
    }
    Ok(())
}

fn write_holders(
    out: &mut impl Write,
    trace: &Summary,
    device: i32,
    lines: &Lines,
) -> io::Result<()> {
    let holdings = trace.figures.holdings.iter();
    let mut holders: Vec<_> = holdings
        .filter(|holding| {
            holding.device == device && holding.at_peak > 0 && holding.site.at.is_some()
        })
        .collect();
    holders.sort_by_key(|holding| std::cmp::Reverse(holding.at_peak));
    let links = holders.iter().take(LISTED_HOLDERS).map(|holding| {
        let link = link_to_line(lines.get(&*holding.site).copied(), &holding.site.place());
        format!("{link} {}", bytes(holding.at_peak))
    });
    match Vec::from_iter(links).join(" · ") {
        links if links.is_empty() => Ok(()),
        links => write!(out, r#"<p class="muted">At the peak: {links}</p>"#),
    }
}
