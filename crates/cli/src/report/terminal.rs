//! The report as text.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};

use super::summary::Summary;
use super::tables;
use crate::text::{printable, wrap};

const BOLD: Style = Style::new().bold();
const DIM: Style = Style::new().dimmed();
const NOTE: Style = AnsiColor::Yellow.on_default();

pub fn write(out: &mut impl Write, traces: &[Summary]) -> io::Result<()> {
    writeln!(out, "{BOLD}{}{BOLD:#}", tables::subtitle(traces))?;
    for headline in tables::headlines(traces) {
        let (name, value, detail) = (headline.name, headline.value, printable(&headline.detail));
        writeln!(
            out,
            "  {name:<20}{BOLD}{value:>9}{BOLD:#}  {DIM}{detail}{DIM:#}"
        )?;
    }
    for note in traces.iter().flat_map(Summary::notes) {
        writeln!(
            out,
            "\n{NOTE}Note:{NOTE:#} {}",
            wrap(&note, 74).join("\n      ")
        )?;
    }
    for table in tables::tables(traces) {
        writeln!(out, "\n{BOLD}{}{BOLD:#}", table.title)?;
        for (index, line) in table.lines().iter().enumerate() {
            let style = if index == 0 { DIM } else { Style::new() };
            writeln!(out, "  {style}{line}{style:#}")?;
        }
    }
    Ok(())
}
