//! Figures and tables as people read them.

pub use gpumem_verdict::figures::{bytes, duration, percent};

/// Escapes control characters, so that text from a file or the environment cannot move the cursor or
/// start a line.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Formats a number with commas, such as "2,000".
pub fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// Formats a number with its noun, such as "1 block" or "2,000 blocks".
pub fn counted(number: u64, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        count(number),
        if number == 1 { "" } else { "s" }
    )
}

/// A table that the terminal and the page can both show. Each row has a cell for each name in `header`.
pub struct Table {
    pub title: String,
    pub header: &'static [&'static str],
    /// The columns that hold figures, which align to the right.
    pub figures: std::ops::Range<usize>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// Gives the header and then the rows as printable lines of text, with their columns aligned.
    pub fn lines(&self) -> Vec<String> {
        let header = Vec::from_iter(self.header.iter().map(|&name| name.to_owned()));
        let mut rows = vec![header];
        for row in &self.rows {
            rows.push(row.iter().map(|cell| printable(cell)).collect());
        }
        let mut widths = vec![0; self.header.len()];
        for row in &rows {
            for (width, cell) in widths.iter_mut().zip(row) {
                *width = cell.chars().count().max(*width);
            }
        }
        rows.iter().map(|row| self.align(row, &widths)).collect()
    }

    fn align(&self, row: &[String], widths: &[usize]) -> String {
        let mut cells = Vec::new();
        for (column, (cell, &width)) in row.iter().zip(widths).enumerate() {
            cells.push(match self.figures.contains(&column) {
                true => format!("{cell:>width$}"),
                false => format!("{cell:<width$}"),
            });
        }
        cells.join("  ").trim_end().to_owned()
    }
}

/// Breaks `text` into lines of about `width` characters, never inside a quoted command.
pub fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in printable(text).split(' ') {
        match lines.last_mut() {
            Some(line)
                if line.chars().count() + word.chars().count() < width
                    || line.matches('`').count() % 2 == 1 =>
            {
                line.push(' ');
                line.push_str(word);
            }
            _ => lines.push(word.into()),
        }
    }
    lines
}
