//! The values of `GPUMEM_*` settings, and `CUDA_VISIBLE_DEVICES`.

use std::time::Duration;

use super::runner::{Fuzzer, text_of};
use crate::base::config::parse;
use crate::base::logging::one_line;
use crate::driver::devices::listed_indices;
use proptest::prelude::*;
use proptest::sample::select;

#[rustfmt::skip]
const PIECES: &[&str] = &[
    "0", "1", "4", "255", "256", "18446744073709551616", "000000000000000000000000000000000000001",
    ".", ",", "-", "+", " ", "\t", "\r", "\n", "\"", "'", "e3", "0x", "k", "M", "G", "T", "i", "B",
    "ms", "µs", "s", "h", "on", "OFF", "GPU-", "MIG-", "٣",
];

fn as_typed(value: String) -> impl Strategy<Value = String> {
    let (spaces, quotes) = (&["", " ", "\t", "\r"][..], &["", "\"", "'"][..]);
    let style = (select(spaces), select(quotes), any::<bool>());
    style.prop_map(move |(space, quote, is_upper)| {
        let text = format!("{space}{quote}{value}{quote}{space}");
        if is_upper { text.to_uppercase() } else { text }
    })
}

/// A number with two decimals and a unit as someone might type them, and their exact product.
fn quantities(units: &'static [(&str, u128)]) -> impl Strategy<Value = (String, Option<u64>)> {
    let hundredths = (any::<u64>(), 0..64u32).prop_map(|(bits, shift)| bits >> shift);
    let parts = (hundredths, select(&["", " "][..]), select(units));
    parts.prop_flat_map(|(hundredths, gap, (unit, scale))| {
        let text = format!("{}.{:02}{gap}{unit}", hundredths / 100, hundredths % 100);
        let product = u64::try_from(u128::from(hundredths) * scale / 100).ok();
        (as_typed(text), Just(product))
    })
}

#[test]
#[ignore = "needs a process of its own and the simulator: `make test-rust`"]
fn a_size_is_exact_or_refused_as_too_large() {
    #[rustfmt::skip]
    const UNITS: &[(&str, u128)] = &[
        ("", 1), ("B", 1), ("k", 1 << 10), ("MB", 1 << 20), ("GiB", 1 << 30), ("Ti", 1 << 40),
    ];
    Fuzzer::new().run(quantities(UNITS), |(text, bytes)| {
        let expected = bytes.map(|bytes| bytes as usize);
        prop_assert_eq!(parse::size(parse::tidy(&text)), expected);
        Ok(())
    });
}

#[test]
#[ignore = "needs a process of its own and the simulator: `make test-rust`"]
fn a_time_is_exact_or_refused_as_too_large() {
    #[rustfmt::skip]
    const UNITS: &[(&str, u128)] = &[
        ("us", 1), ("ms", 1_000), ("", 1_000_000), ("min", 60_000_000), ("h", 3_600_000_000),
    ];
    Fuzzer::new().run(quantities(UNITS), |(text, microseconds)| {
        let expected = microseconds.map(Duration::from_micros);
        prop_assert_eq!(parse::duration(parse::tidy(&text)), expected);
        Ok(())
    });
}

#[test]
#[ignore = "needs a process of its own and the simulator: `make test-rust`"]
fn only_a_plain_number_and_a_unit_make_a_quantity() {
    Fuzzer::new().run(text_of(PIECES), |text| {
        let text = parse::tidy(&text);
        let number = text.trim_end_matches(char::is_alphabetic).trim_end();
        let is_plain = number.chars().all(|c| c.is_ascii_digit() || c == '.');
        let is_number = is_plain && number.parse::<f64>().is_ok();
        if let Some(time) = parse::duration(text) {
            prop_assert!(is_number);
            // It becomes a deadline, and that sum must not overflow.
            prop_assert!(std::time::Instant::now().checked_add(time).is_some());
        }
        prop_assert!(is_number || parse::size(text).is_none());
        prop_assert!(parse::switch(text).is_none() || parse::level(text).is_some());
        prop_assert!(!one_line(text).contains(char::is_control));
        Ok(())
    });
}

#[test]
#[ignore = "needs a process of its own and the simulator: `make test-rust`"]
fn a_device_list_gives_its_first_numbers_whatever_follows() {
    let ids = prop::sample::subsequence(Vec::from_iter(0..80), 0..9).prop_shuffle();
    let inputs = (ids, select(&[",", ", ", " ,"][..]), text_of(PIECES));
    Fuzzer::new().run(inputs, |(ids, comma, rest)| {
        let list: String = ids.iter().map(|id| format!("{id}{comma}")).collect();
        prop_assert_eq!(listed_indices(&(list + &rest), ids.len()), Some(ids));
        Ok(())
    });
}

#[test]
#[ignore = "needs a process of its own and the simulator: `make test-rust`"]
fn any_device_list_gives_small_distinct_ids_or_none() {
    let entries = prop::collection::vec(prop_oneof![text_of(PIECES), "[0-3]"], 0..4);
    Fuzzer::new().run((entries, 0..4usize), |(entries, count)| {
        if let Some(ids) = listed_indices(&entries.join(","), count) {
            let distinct = std::collections::BTreeSet::from_iter(&ids);
            prop_assert_eq!((ids.len(), distinct.len()), (count, count));
            prop_assert!(ids.iter().all(|id| (0..256).contains(id)));
        }
        Ok(())
    });
}
