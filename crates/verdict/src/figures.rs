//! Sizes, times and shares as people read them.

/// Formats a size in binary units, such as "1.5 KiB".
pub fn bytes(count: u64) -> String {
    scaled(
        count as f64,
        1024.0,
        &["B", "KiB", "MiB", "GiB", "TiB", "PiB"],
    )
}

/// Formats a time, such as "12.3 µs" or "1.5 h".
pub fn duration(nanoseconds: u64) -> String {
    let seconds = nanoseconds as f64 / 1e9;
    if seconds >= 120.0 {
        return scaled(seconds / 60.0, 60.0, &["min", "h"]);
    }
    scaled(nanoseconds as f64, 1000.0, &["ns", "µs", "ms", "s"])
}

/// Formats `value` in the largest unit that fits, with about three digits and no trailing zeros.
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

/// Formats a share, rounded down so that 100% means all. Gives "-" if `whole` is 0.
pub fn percent(part: u64, whole: u64) -> String {
    match (u128::from(part) * 1000).checked_div(whole.into()) {
        Some(tenths) => format!("{}.{}%", tenths / 10, tenths % 10),
        None => "-".into(),
    }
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
