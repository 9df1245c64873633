//! The report as text.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};

use super::findings::Findings;
use super::holders::Memory;
use super::lead::describe_failure;
use super::stacks::CallStack;
use super::tables;
use crate::text::{Table, counted, printable, wrap};

const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const NOTE: Style = AnsiColor::Yellow.on_default();
const ALERT: Style = AnsiColor::Red.on_default().bold();

const WIDTH: usize = 92;
const LISTED_LINES: usize = 12;
const LISTED_FAILURES: usize = 4;
const LISTED_STACKS: usize = 3;
const LISTED_FRAMES: usize = 6;

/// Writes the whole report, with ANSI styles that `out` may strip. All text that comes from a trace is
/// escaped.
pub fn write(out: &mut impl Write, findings: &Findings) -> io::Result<()> {
    let traces = findings.traces;
    for sentence in &findings.incomplete {
        write_paragraph(out, ALERT, "Incomplete:", sentence)?;
    }
    writeln!(out, "{BOLD}Verdict{BOLD:#}")?;
    for sentence in &findings.verdict.sentences {
        writeln!(out, "  {}", wrap(sentence, WIDTH).join("\n    "))?;
    }
    writeln!(out)?;
    write_failures(out, findings)?;
    for note in &findings.notes {
        write_paragraph(out, NOTE, "Note:", note)?;
    }
    if findings.has_stacks() {
        write_holders(out, findings)?;
    }
    writeln!(out, "{BOLD}{}{BOLD:#}", tables::subtitle(traces))?;
    for headline in tables::headlines(findings) {
        let (name, value, detail) = (headline.name, headline.value, printable(&headline.detail));
        writeln!(
            out,
            "  {name:<20}{BOLD}{value:>9}{BOLD:#}  {DIM}{detail}{DIM:#}"
        )?;
    }
    for table in tables::tables(findings) {
        writeln!(out)?;
        write_table(out, &table)?;
    }
    Ok(())
}

fn write_failures(out: &mut impl Write, findings: &Findings) -> io::Result<()> {
    let failures = findings.failures();
    for failures in failures.iter().take(LISTED_FAILURES) {
        let [what, state] = describe_failure(failures);
        writeln!(out, "{ALERT}Out of memory:{ALERT:#} {}", printable(&what))?;
        writeln!(out, "  {}", wrap(&state, WIDTH).join("\n  "))?;
        for frame in failures.failure.stack.python_first() {
            writeln!(out, "    {}", printable(&frame.in_full()))?;
        }
        writeln!(out)?;
    }
    let unlisted = failures.iter().skip(LISTED_FAILURES);
    let more: u64 = unlisted.map(|it| it.traces.len() as u64).sum();
    if more > 0 {
        writeln!(
            out,
            "Memory also ran out in {}.\n",
            counted(more, "other trace")
        )?;
    }
    Ok(())
}

fn write_paragraph(out: &mut impl Write, style: Style, label: &str, text: &str) -> io::Result<()> {
    let lines = wrap(text, WIDTH - label.len());
    writeln!(out, "{style}{label}{style:#} {}\n", lines.join("\n  "))
}

fn write_holders(out: &mut impl Write, findings: &Findings) -> io::Result<()> {
    let tables = [
        findings.line_table(Memory::Buffers, LISTED_LINES),
        findings.library_table(),
        findings.line_table(Memory::Pinned, LISTED_LINES / 2),
        findings.line_table(Memory::Driver, LISTED_LINES / 2),
        findings.staged_table(),
    ];
    for table in tables.iter().filter(|table| !table.rows.is_empty()) {
        write_table(out, table)?;
        writeln!(out)?;
    }
    for (_, line) in findings.growing().take(LISTED_STACKS) {
        writeln!(
            out,
            "{ALERT}Growing:{ALERT:#} {}",
            printable(&line.key.place())
        )?;
        if let Some(stack) = line.stack {
            write_stack(out, stack)?;
        }
        writeln!(out)?;
    }
    Ok(())
}

/// Writes a stack's innermost frames. If it has Python frames, only those are written, since the native
/// ones beneath them are a framework's.
fn write_stack(out: &mut impl Write, stack: &CallStack) -> io::Result<()> {
    let has_python = stack.frames.iter().any(|frame| frame.is_python());
    let shown = stack
        .frames
        .iter()
        .filter(|frame| frame.is_python() == has_python);
    for frame in shown.take(LISTED_FRAMES) {
        writeln!(out, "  {}", printable(&frame.in_full()))?;
    }
    Ok(())
}

fn write_table(out: &mut impl Write, table: &Table) -> io::Result<()> {
    writeln!(out, "{BOLD}{}{BOLD:#}", table.title)?;
    for (index, line) in table.lines().iter().enumerate() {
        let style = if index == 0 { DIM } else { Style::new() };
        writeln!(out, "  {style}{line}{style:#}")?;
    }
    Ok(())
}
