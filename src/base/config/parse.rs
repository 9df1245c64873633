//! Values of settings, as people type them. Each parser gives `None` for text it cannot read.

use std::time::Duration;

use log::LevelFilter;

/// Drops spaces, and the quotes that a job script or an env file left in the value.
pub fn tidy(text: &str) -> &str {
    let text = text.trim();
    ['"', '\'']
        .iter()
        .find_map(|&quote| text.strip_prefix(quote)?.strip_suffix(quote))
        .map_or(text, str::trim)
}

pub fn switch(text: &str) -> Option<bool> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "on" | "true" | "yes" | "y" | "enable" | "enabled" => Some(true),
        "0" | "off" | "false" | "no" | "n" | "disable" | "disabled" => Some(false),
        _ => None,
    }
}

pub fn count(text: &str) -> Option<usize> {
    text.parse().ok()
}

/// Bytes. `K`, `KB` and `KiB` all mean 1,024, as they do to NCCL and Slurm.
pub fn size(text: &str) -> Option<usize> {
    let bytes = quantity(text, |unit| {
        let prefix = ["ib", "bytes", "b", "i"]
            .iter()
            .find_map(|suffix| unit.strip_suffix(suffix))
            .unwrap_or(unit);
        let power = ["", "k", "m", "g", "t"].iter().position(|&p| p == prefix)?;
        (power > 0 || !unit.starts_with('i')).then_some(1 << (10 * power))
    })?;
    usize::try_from(bytes).ok()
}

/// A bare number is seconds.
pub fn duration(text: &str) -> Option<Duration> {
    const SECOND: u64 = 1_000_000;
    quantity(text, |unit| match unit {
        "us" | "µs" => Some(1),
        "ms" => Some(1_000),
        "" | "s" | "sec" | "secs" | "second" | "seconds" => Some(SECOND),
        "m" | "min" | "mins" | "minute" | "minutes" => Some(60 * SECOND),
        "h" | "hour" | "hours" => Some(3_600 * SECOND),
        _ => None,
    })
    .map(Duration::from_micros)
}

pub fn timeout(text: &str) -> Option<Duration> {
    duration(text).filter(|time| !time.is_zero())
}

pub fn level(text: &str) -> Option<LevelFilter> {
    match (text.to_ascii_lowercase().as_str(), switch(text)) {
        ("warning", _) => Some(LevelFilter::Warn),
        ("none" | "quiet", _) | (_, Some(false)) => Some(LevelFilter::Off),
        (_, Some(true)) => Some(LevelFilter::Info),
        (name, None) => name.parse().ok(),
    }
}

/// A decimal number times its unit, computed exactly.
fn quantity(text: &str, scale_of: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let unit_at = text
        .find(|c: char| !c.is_ascii_digit() && c != '.')
        .unwrap_or(text.len());
    let (number, unit) = text.split_at(unit_at);
    let scale = u128::from(scale_of(&unit.trim().to_ascii_lowercase())?);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(u32::try_from(fraction.len()).ok()?)?;
    u64::try_from(digits.checked_mul(scale)? / divisor).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_unit_is_refused() {
        assert_eq!(["4X", "4ib"].map(size), [None, None]);
    }

    #[test]
    fn levels_ignore_case() {
        assert_eq!(level("WARNING"), Some(LevelFilter::Warn));
        assert_eq!(level("Debug"), Some(LevelFilter::Debug));
        assert_eq!(level("0"), Some(LevelFilter::Off));
    }
}
