//! The report as one page that needs no other file. Its script only adds pointing at the charts,
//! opening a line by its link, and sorting the tables.

use std::io::{self, Write};

use super::chart::{self, Lines};
use super::findings::Findings;
use super::holders::Memory;
use super::lead::describe_failure;
use super::markup::{escape, link_to_line, write_table};
use super::site::Site;
use super::stacks::CallStack;
use super::tables;
use crate::text::{bytes, counted};

/// The most traces that one page may have. The caller refuses more.
pub const MAX_TRACES: usize = 1024;
const LISTED_LINES: usize = 12;

/// Writes the whole page. All text that comes from a trace is escaped.
pub fn write(out: &mut impl Write, findings: &Findings) -> io::Result<()> {
    let traces = findings.traces;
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
<h1>GPU memory of {program}</h1>"#,
        include_str!("page.css"),
    )?;
    for sentence in &findings.incomplete {
        writeln!(out, r#"<p class="alert">{}</p>"#, escape(sentence))?;
    }
    writeln!(
        out,
        r#"<p class="muted">{}</p><ul id="verdict">"#,
        tables::subtitle(traces)
    )?;
    for sentence in &findings.verdict.sentences {
        writeln!(out, "<li>{}", escape(sentence))?;
    }
    writeln!(out, "</ul>")?;
    let sites = findings
        .all_lines()
        .map(|(memory, line)| (memory, line.key));
    let lines = match findings.has_stacks() {
        true => sites.zip(0..).collect(),
        false => Lines::new(),
    };
    write_failures(out, findings, &lines)?;
    write!(out, "<dl>")?;
    for headline in tables::headlines(findings) {
        let (name, value, detail) = (headline.name, headline.value, escape(&headline.detail));
        writeln!(
            out,
            r#"<div><dt>{name}<dd class="value">{value}<dd class="muted">{detail}</div>"#
        )?;
    }
    writeln!(out, "</dl>")?;
    for note in &findings.notes {
        writeln!(out, r#"<p class="note">{}</p>"#, escape(note))?;
    }
    let write_line_table = |out: &mut _, memory| {
        let line_of = |row: usize| {
            lines
                .get(&(memory, findings.lines_of(memory)[row].key))
                .copied()
        };
        write_table(out, &findings.line_table(memory, LISTED_LINES), line_of)
    };
    if findings.has_stacks() {
        write_line_table(out, Memory::Buffers)?;
        write_line_table(out, Memory::Pinned)?;
    }
    chart::write_all(out, findings, &lines)?;
    if findings.has_stacks() {
        write_table(out, &findings.library_table(), |_| None)?;
        write_line_table(out, Memory::Driver)?;
        write_table(out, &findings.staged_table(), |_| None)?;
        write_lines(out, findings)?;
    }
    for table in tables::tables(findings) {
        write_table(out, &table, |_| None)?;
    }
    writeln!(out, "{}</main>", include_str!("terms.html"))?;
    writeln!(out, "<script>{}</script>\n</html>", include_str!("page.js"))
}

fn write_failures(out: &mut impl Write, findings: &Findings, lines: &Lines) -> io::Result<()> {
    write!(out, r#"<div id="failures">"#)?;
    let all = findings.failures();
    for (index, failures) in all.iter().enumerate() {
        // The first screen has room for one failure, so the others are folded away.
        if index == 1 {
            let more = all[1..].iter().map(|it| it.traces.len() as u64).sum();
            write!(
                out,
                "<details><summary>Memory also ran out in {}.</summary>",
                counted(more, "other trace")
            )?;
        }
        let ([what, state], failure) = (describe_failure(failures), failures.failure);
        let what = link_to_line(
            lines.get(&(Memory::Buffers, &*failure.site)).copied(),
            &what,
        );
        write!(
            out,
            r#"<div class="alert"><b>Out of memory:</b> {what}<br>{}"#,
            escape(&state)
        )?;
        write!(out, "<details><summary>Call stack</summary>")?;
        write_stack(out, &failure.stack, &failure.site)?;
        writeln!(out, "</details></div>")?;
    }
    let end = if all.len() > 1 { "</details>" } else { "" };
    writeln!(out, "{end}</div>")
}

/// Writes each line's call stack, folded, as the target of the links to that line.
fn write_lines(out: &mut impl Write, findings: &Findings) -> io::Result<()> {
    writeln!(out, "<h2>Call stacks</h2>")?;
    for (index, (memory, line)) in findings.all_lines().enumerate() {
        let sort = match memory {
            Memory::Buffers => "",
            Memory::Pinned => ", pinned",
            Memory::Driver => ", contexts and modules",
        };
        write!(
            out,
            r#"<details id="line-{index}" class="line"><summary><b>{}</b> <span class="muted">{}{sort}: {} at peak, {} at end{}</span></summary>"#,
            escape(&line.key.place()),
            escape(&line.key.library),
            bytes(line.total.at_peak_bytes),
            bytes(line.total.at_end_bytes),
            if line.total.growing_bytes > 0 {
                ", growing"
            } else {
                ""
            },
        )?;
        if let Some(stack) = line.stack {
            write_stack(out, stack, line.key)?;
        }
        writeln!(out, "</details>")?;
    }
    Ok(())
}

fn write_stack(out: &mut impl Write, stack: &CallStack, site: &Site) -> io::Result<()> {
    write!(out, "<ol>")?;
    for frame in stack.python_first() {
        let is_named = site
            .at
            .iter()
            .chain(&site.python)
            .any(|named| named == frame);
        let class = if is_named { r#" class="named""# } else { "" };
        write!(out, "<li{class}>{}", escape(&frame.in_full()))?;
    }
    let cut = if stack.is_cut {
        "<li>The outer calls were beyond the limit on depth."
    } else {
        ""
    };
    write!(out, "{cut}</ol>")
}
