//! Text and tables as HTML.

use std::io::{self, Write};

use crate::text::{Table, printable};

/// Makes any text safe in an HTML element, or in an attribute in double quotes.
pub fn escape(text: &str) -> String {
    let text = printable(text).replace('&', "&amp;");
    text.replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

/// Links `text` to the line with this index among the findings' lines, if it has one.
pub fn link_to_line(line: Option<usize>, text: &str) -> String {
    match line {
        Some(index) => format!(r##"<a href="#line-{index}">{}</a>"##, escape(text)),
        None => escape(text),
    }
}

/// Writes a table with its title, unless it has no rows. `line_of` gives for a row's index the line, if
/// any, to which the row's first cell links.
pub fn write_table(
    out: &mut impl Write,
    table: &Table,
    line_of: impl Fn(usize) -> Option<usize>,
) -> io::Result<()> {
    if table.rows.is_empty() {
        return Ok(());
    }
    // A phone has room for a line's sizes only without its function and its library.
    let lines = if table.header.get(1) == Some(&"Function") {
        r#" class="lines""#
    } else {
        ""
    };
    let class = |column| {
        if table.figures.contains(&column) {
            r#" class="figure""#
        } else {
            ""
        }
    };
    write!(
        out,
        r#"<h2>{}</h2><div class="scroll"><table{lines}><thead><tr>"#,
        table.title
    )?;
    for (column, name) in table.header.iter().enumerate() {
        write!(out, "<th{}><button>{name}</button>", class(column))?;
    }
    write!(out, "<tbody>")?;
    for (index, row) in table.rows.iter().enumerate() {
        write!(out, "\n<tr>")?;
        let is_growing = row.last().is_some_and(|it| it.starts_with("growing"));
        for (column, cell) in row.iter().enumerate() {
            let line = line_of(index).filter(|_| column == 0);
            write!(out, "<td{}>{}", class(column), link_to_line(line, cell))?;
            // A narrow screen does not reach the last column, so the first column shows growth too.
            if column == 0 && is_growing {
                write!(out, r#" <b class="growing">growing</b>"#)?;
            }
        }
    }
    writeln!(out, "</table></div>")
}
