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
