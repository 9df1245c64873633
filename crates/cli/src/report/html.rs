//! The report as one page that needs no other file, and no script but for the charts' read-out.

use std::io::{self, Write};

use super::analysis::DeviceFigures;
use super::summary::Summary;
use super::tables;
use super::timeline::Level;
use crate::text::{Table, bytes, duration, printable};

pub const MAX_TRACES: usize = 1024;
/// The charts' own units, across and down.
const EXTENT: f64 = 1000.0;

fn escape(text: &str) -> String {
    let text = printable(text).replace('&', "&amp;");
    text.replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

pub fn write(out: &mut impl Write, traces: &[Summary]) -> io::Result<()> {
    let program = escape(traces.first().map_or("", |trace| &trace.program));
    write!(
        out,
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<title>{program}: GPU memory</title>
<style>{}</style>
<main>
<h1>GPU memory of {program}</h1>
<p class="muted">{}</p>
<dl>"#,
        include_str!("page.css"),
        tables::subtitle(traces),
    )?;
    for headline in tables::headlines(traces) {
        let (name, value, detail) = (headline.name, headline.value, escape(&headline.detail));
        writeln!(
            out,
            r#"<div><dt>{name}<dd class="value">{value}<dd class="muted">{detail}</div>"#
        )?;
    }
    writeln!(out, "</dl>")?;
    for note in traces.iter().flat_map(Summary::notes) {
        writeln!(out, r#"<p class="note">{}</p>"#, escape(&note))?;
    }
    write_charts(out, traces)?;
    for table in tables::tables(traces) {
        write_table(out, &table)?;
    }
    writeln!(out, "{}</main>", include_str!("terms.html"))?;
    writeln!(out, "<script>{}</script>\n</html>", include_str!("page.js"))
}

fn write_table(out: &mut impl Write, table: &Table) -> io::Result<()> {
    let class = |column| {
        if column < table.first_figure {
            ""
        } else {
            r#" class="figure""#
        }
    };
    write!(
        out,
        r#"<h2>{}</h2><div class="scroll"><table><thead><tr>"#,
        table.title
    )?;
    for (column, name) in table.header.iter().enumerate() {
        write!(out, "<th{}>{name}", class(column))?;
    }
    write!(out, "<tbody>")?;
    for row in &table.rows {
        write!(out, "\n<tr>")?;
        for (column, cell) in row.iter().enumerate() {
            write!(out, "<td{}>{}", class(column), escape(cell))?;
        }
    }
    writeln!(out, "</table></div>")
}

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

fn write_charts(out: &mut impl Write, traces: &[Summary]) -> io::Result<()> {
    let charted = || tables::devices(traces).filter(|(_, device)| device.peak_held_bytes > 0);
    let Some(highest) = charted().map(|(_, device)| device.peak_held_bytes).max() else {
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
<p class="muted"><span class="key in-use"></span>In use <span class="key held"></span>Cached &emsp; All charts share their scales.</p>
<div class="charts">"#
    )?;
    for (trace, device) in charted() {
        write_chart(out, trace, device, &time, &memory)?;
    }
    writeln!(out, "</div>")
}

fn write_chart(
    out: &mut impl Write,
    trace: &Summary,
    device: &DeviceFigures,
    time: &Axis,
    memory: &Axis,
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
    write!(
        out,
        r#"<figure><figcaption><b>{name}</b><output>{peak}</output></figcaption>
<div class="plot" data-axis="{}" data-end="{}" data-changes="{}">"#,
        time.end,
        trace.duration_ns,
        serde_json::to_string(&data)?,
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
    writeln!(
        out,
        r#"</svg><div class="cursor" hidden></div></div></figure>"#
    )
}
