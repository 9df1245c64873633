//! Memory over time for each process and device, with links to the lines that allocated it.

use std::collections::HashMap;
use std::io::{self, Write};

use super::alike::Alike;
use super::failure::Failure;
use super::findings::Findings;
use super::holders::{Memory, Place};
use super::levels::DeviceFigures;
use super::markup::{escape, link_to_line};
use super::site::Site;
use super::summary::{Summary, longest_duration};
use crate::text::{bytes, counted, duration};

/// The width and the height of a chart, in the units of its SVG.
const EXTENT: f64 = 1000.0;
const LISTED_HOLDERS: usize = 3;
const MAX_CHARTS: usize = 24;

/// The index of each site among the findings' lines.
pub type Lines<'a> = HashMap<(Memory, &'a Site), usize>;

/// An axis from 0 to `end`, with a mark at each multiple of `tick`.
struct Axis {
    end: u64,
    tick: u64,
}

impl Axis {
    /// Makes an axis with the first of `ticks` that divides `end` into at most `parts`.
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

/// One place of one process, which may stand for the processes that are like it.
struct Chart<'a> {
    alike: &'a Alike<'a>,
    place: Place,
    figures: &'a DeviceFigures,
}

impl<'a> Chart<'a> {
    fn all_of(alike: &'a Alike) -> impl Iterator<Item = Chart<'a>> {
        let figures = &alike.trace.figures;
        let devices = figures.devices.iter().map(|it| (Place::on(it.device), it));
        let places = devices.chain(figures.pinned.iter().map(|it| (Place::PINNED, it)));
        places.map(|(place, figures)| Chart {
            alike,
            place,
            figures,
        })
    }

    fn failures(&self) -> impl Iterator<Item = &'a Failure> {
        let all = self.alike.trace.out_of_memory.iter();
        all.filter(|failure| Place::on(failure.device) == self.place)
    }

    /// Gives the bytes that the chart must have room for. A device that ran out is drawn up to its
    /// capacity.
    fn height(&self) -> u64 {
        let capacities = self.failures().map(|failure| failure.capacity_bytes);
        capacities.fold(self.figures.peak_held_bytes, u64::max)
    }

    /// Gives the start of each step with an allocation, its line, and whether that memory stayed for at
    /// least half of the rest of the run.
    fn allocations(&self, lines: &Lines) -> Vec<(u64, usize, bool)> {
        let (trace, timeline) = (self.alike.trace, &self.figures.timeline);
        let mut allocations = Vec::new();
        for (index, largest) in (0..).zip(&timeline.largest) {
            let Some(largest) = largest else {
                continue;
            };
            let site = &*trace.figures.sites[largest.site as usize];
            let Some(&line) = lines.get(&(self.place.memory, site)) else {
                continue;
            };
            let start = index * timeline.step_nanoseconds();
            let stays =
                largest.is_unfreed || largest.nanoseconds >= (trace.duration_ns - start) / 2;
            allocations.push((start, line, stays));
        }
        allocations
    }

    /// Gives the start of each step at which the level changes, with the bytes in use and the bytes held.
    fn changes(&self) -> Vec<[u64; 3]> {
        let timeline = &self.figures.timeline;
        let mut changes = Vec::new();
        for (index, level) in (0..).zip(&timeline.steps) {
            changes.push([
                index * timeline.step_nanoseconds(),
                level.in_use,
                level.held,
            ]);
        }
        changes.dedup_by_key(|&mut [_, in_use, held]| (in_use, held));
        changes
    }
}

/// Writes the section of charts, unless no process held any memory.
pub fn write_all(out: &mut impl Write, findings: &Findings, lines: &Lines) -> io::Result<()> {
    let charts = findings.alike.iter().flat_map(Chart::all_of);
    let charts = Vec::from_iter(charts.filter(|chart| chart.height() > 0));
    if charts.is_empty() {
        return Ok(());
    }
    let axis_of = |memory| {
        let alike = charts.iter().filter(|chart| chart.place.memory == memory);
        Axis::of_bytes(alike.map(Chart::height).max().unwrap_or(0))
    };
    let time = Axis::of_time(longest_duration(findings.traces));
    writeln!(
        out,
        r#"<h2>Memory over time</h2>
<p class="muted"><span class="key in-use"></span>In use <span class="key held"></span>Cached &emsp; The charts of one sort of memory share their scales. Click a rise to see the line whose memory stays.</p>
<div class="charts">"#
    )?;
    for chart in charts.iter().take(MAX_CHARTS) {
        write_chart(out, chart, &time, &axis_of(chart.place.memory), lines)?;
    }
    writeln!(out, "</div>")?;
    if charts.len() > MAX_CHARTS {
        let more = counted((charts.len() - MAX_CHARTS) as u64, "more chart");
        writeln!(
            out,
            r#"<p class="muted">The page leaves out {more}. Make a page of fewer traces to see them.</p>"#
        )?;
    }
    Ok(())
}

fn write_chart(
    out: &mut impl Write,
    chart: &Chart,
    time: &Axis,
    memory: &Axis,
    lines: &Lines,
) -> io::Result<()> {
    let (trace, device) = (chart.alike.trace, chart.figures);
    let name = escape(&match chart.place.memory {
        Memory::Pinned => format!("{}, pinned", chart.alike.label),
        _ => format!("{}, device {}", chart.alike.label, device.device),
    });
    let peak = format!(
        "peak {} at {}",
        bytes(device.peak_in_use_bytes),
        duration(device.peak_time_ns)
    );
    let data = chart.changes();
    write!(
        out,
        r#"<figure><figcaption><b>{name}</b><output>{peak}</output></figcaption>
<div class="plot" data-axis="{}" data-end="{}" data-changes="{}" data-allocations="{}">"#,
        time.end,
        trace.duration_ns,
        serde_json::to_string(&data)?,
        serde_json::to_string(&chart.allocations(lines))?,
    )?;
    write_ticks(out, time, memory)?;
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
    write_failures(out, chart.failures().collect(), time, memory, lines)?;
    write!(out, "</div>")?;
    write_holders(out, trace, chart.place, lines)?;
    writeln!(out, "</figure>")
}

fn write_ticks(out: &mut impl Write, time: &Axis, memory: &Axis) -> io::Result<()> {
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
    Ok(())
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
        let side = if time.share(failure.time_ns) < 0.5 {
            " early"
        } else {
            ""
        };
        let target = lines
            .get(&(Memory::Buffers, &*failure.site))
            .map_or("failures".into(), |index| format!("line-{index}"));
        write!(
            out,
            r##"<a class="failure{side}" href="#{target}" style="left:{:.1}%" title="Out of memory at {}"><span>out of memory</span></a>"##,
            100.0 * time.share(failure.time_ns),
            escape(&failure.site.place()),
        )?;
    }
    Ok(())
}

fn write_holders(
    out: &mut impl Write,
    trace: &Summary,
    place: Place,
    lines: &Lines,
) -> io::Result<()> {
    let holdings = trace.figures.holdings.iter();
    let mut holders: Vec<_> = holdings
        .filter(|holding| {
            holding.place == place && holding.at_peak > 0 && holding.site.at.is_some()
        })
        .collect();
    if holders.is_empty() {
        return Ok(());
    }
    holders.sort_by_key(|holding| std::cmp::Reverse(holding.at_peak));
    let links = holders.iter().take(LISTED_HOLDERS).map(|holding| {
        let link = link_to_line(
            lines.get(&(place.memory, &*holding.site)).copied(),
            &holding.site.place(),
        );
        format!("{link} {}", bytes(holding.at_peak))
    });
    let links = Vec::from_iter(links).join(" · ");
    write!(out, r#"<p class="muted">At the peak: {links}</p>"#)
}
