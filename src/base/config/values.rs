//! The settings' own types, and how each value is shown.

use std::path::PathBuf;
use std::time::Duration;

use log::LevelFilter;

use super::parse;

/// Which freed blocks the caches keep.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// A block stays if the program allocates again after its frees, and near the program's own peak.
    Reused,
    /// Every block stays that the budget has room for.
    Always,
}

impl Keep {
    pub fn parse(text: &str) -> Option<Keep> {
        match text.to_ascii_lowercase().as_str() {
            "reused" => Some(Keep::Reused),
            "always" | "all" => Some(Keep::Always),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    On,
    Off,
    Auto,
}

impl Mode {
    pub fn parse(text: &str) -> Option<Mode> {
        match parse::switch(text) {
            Some(true) => Some(Mode::On),
            Some(false) => Some(Mode::Off),
            None => text.eq_ignore_ascii_case("auto").then_some(Mode::Auto),
        }
    }
}

bitflags::bitflags! {
    /// A set of the kinds of memory that `gpumem run --cache` can keep. Users write these names, in any case.
    #[derive(Debug, Clone, Copy, PartialEq, Eq)]
    pub struct Kinds: u8 {
        const DEVICE = 1;
        const PITCHED = 2;
        const PINNED = 4;
        const MANAGED = 8;
        const ALL = 15;
        const NONE = 0;
    }
}

impl Kinds {
    /// A name after `-` or `^` is taken away. A list that begins so starts from all kinds.
    pub fn parse(text: &str) -> Option<Kinds> {
        let mut set = None;
        for word in text.split([',', ';', ':', ' ']).filter(|it| !it.is_empty()) {
            let name = word.trim_start_matches(['-', '^']);
            let kinds = Kinds::from_name(&name.to_ascii_uppercase())?;
            set = Some(match name == word {
                true => set.unwrap_or(Kinds::NONE) | kinds,
                false => set.unwrap_or(Kinds::ALL) - kinds,
            });
        }
        set
    }
}

pub trait Show {
    /// Gives the value as a user would type it.
    fn show(&self) -> String;
}

macro_rules! show_as_debug {
    ($($type:ty),*) => {$(
        impl Show for $type {
            fn show(&self) -> String {
                format!("{self:?}").to_ascii_lowercase()
            }
        }
    )*};
}
show_as_debug!(usize, Duration, LevelFilter, Keep, Mode);

impl Show for Kinds {
    fn show(&self) -> String {
        let names: Vec<&str> = self.iter_names().map(|(name, _)| name).collect();
        match names.is_empty() {
            true => "none".to_owned(),
            false => names.join(",").to_ascii_lowercase(),
        }
    }
}

impl Show for bool {
    fn show(&self) -> String {
        if *self { "on" } else { "off" }.to_owned()
    }
}

impl Show for PathBuf {
    fn show(&self) -> String {
        self.display().to_string()
    }
}

impl<T: Show> Show for Option<T> {
    fn show(&self) -> String {
        self.as_ref().map_or_else(String::new, T::show)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kinds_are_named_or_ruled_out() {
        for (text, shown) in [
            ("Pinned, device", Some("device,pinned")),
            ("-managed", Some("device,pitched,pinned")),
            ("all ^pitched,-device", Some("pinned,managed")),
            ("none", Some("none")),
            ("pinned,host", None),
            (",", None),
        ] {
            assert_eq!(Kinds::parse(text).map(|it| it.show()).as_deref(), shown);
        }
    }
}
