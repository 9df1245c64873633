//! Figures and tables as people read them.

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

pub fn bytes(count: u64) -> String {
    scaled(
        count as f64,
        1024.0,
        &["B", "KiB", "MiB", "GiB", "TiB", "PiB"],
    )
}

pub fn duration(nanoseconds: u64) -> String {
    let seconds = nanoseconds as f64 / 1e9;
    if seconds >= 120.0 {
        return scaled(seconds / 60.0, 60.0, &["min", "h"]);
    }
    scaled(nanoseconds as f64, 1000.0, &["ns", "µs", "ms", "s"])
}

/// Three significant digits, without trailing zeros.
fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value.round() >= step && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    let rounded: f64 = format!("{value:.decimals$}").parse().unwrap_or(value);
    format!("{rounded} {}", units[unit])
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

/// Rounded down, so that 100% means all.
pub fn percent(part: u64, whole: u64) -> String {
    match (u128::from(part) * 1000).checked_div(whole.into()) {
        Some(tenths) => format!("{}.{}%", tenths / 10, tenths % 10),
        None => "-".into(),
    }
}

pub struct Table {
    pub title: &'static str,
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_keep_three_digits() {
        assert_eq!(
            [0, 1023, 1536, (1 << 20) - 1, 100 << 30].map(bytes),
            ["0 B", "1023 B", "1.5 KiB", "1 MiB", "100 GiB"]
        );
        assert_eq!(
            [999, 12_345, 90_000_000_000, 5_400_000_000_000].map(duration),
            ["999 ns", "12.3 µs", "90 s", "1.5 h"]
        );
        assert_eq!([percent(99_999, 100_000), percent(0, 0)], ["99.9%", "-"]);
    }
}
