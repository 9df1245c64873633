//! Figures and tables as people read them.

pub use gpumem_verdict::figures::{bytes, duration, percent};

/// Text from a file or the environment cannot move the cursor or start a line.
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

pub fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

/// "1 block", "2,000 blocks".
pub fn counted(number: u64, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        count(number),
        if number == 1 { "" } else { "s" }
    )
}

pub struct Table {
    pub title: String,
    pub header: &'static [&'static str],
    /// These columns hold figures, and align to the right.
    pub figures: std::ops::Range<usize>,
    pub rows: Vec<Vec<String>>,
}

impl Table {
    /// The header, then the rows.
    pub fn lines(&self) -> Vec<String> {
        let mut rows = vec![
            self.header
                .iter()
                .map(|&name| name.to_owned())
                .collect::<Vec<_>>(),
        ];
        rows.extend(
            self.rows
                .iter()
                .map(|row| row.iter().map(|cell| printable(cell)).collect()),
        );
        let widths: Vec<usize> = (0..self.header.len())
            .map(|column| {
                rows.iter()
                    .map(|row| row[column].chars().count())
                    .max()
                    .unwrap_or(0)
            })
            .collect();
        let line = |row: &Vec<String>| {
            let cells = row
                .iter()
                .zip(&widths)
                .enumerate()
                .map(|(column, (cell, &width))| {
                    if !self.figures.contains(&column) {
                        format!("{cell:<width$}")
                    } else {
                        format!("{cell:>width$}")
                    }
                });
            cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
        };
        rows.iter().map(line).collect()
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
