//! The `GPUMEM_*` settings, read once.

pub mod nccl;
pub mod parse;

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use log::LevelFilter;

use crate::base::{logging, program};

/// Which freed blocks the caches keep.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keep {
    /// Those of a size that the program has asked for again after a free.
    Reused,
    Always,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    On,
    Off,
    Auto,
}

#[derive(Debug)]
pub struct Settings {
    pub log: LevelFilter,
    pub cache: bool,
    /// For each device; `None` is a share of the device's memory.
    pub cache_max: Option<usize>,
    pub cache_idle: Duration,
    pub cache_keep: Keep,
    pub zero: bool,
    pub peer_access: bool,
    pub intercept: bool,
    /// See [`is_sharing`].
    share: Option<bool>,
    pub ipc_cache_max: usize,
    /// `None` is a share of the device's memory.
    pub ipc_cache_bytes: Option<usize>,
    pub ipc_timeout: Duration,
    pub socket_dir: Option<PathBuf>,
    /// Has an effect only under the preload library.
    pub malloc_cache: bool,
    pub malloc_wait: bool,
    pub pool: Mode,
    /// For each device; with `None` it is a fixed part of that device.
    pub pool_slack: Option<usize>,
    pub pool_timeout: Duration,
}

/// The settings. The first call also starts the log.
#[inline]
pub fn settings() -> &'static Settings {
    static SETTINGS: OnceLock<Settings> = OnceLock::new();
    SETTINGS.get_or_init(Settings::from_environment)
}

impl Settings {
    fn from_environment() -> Settings {
        let level = text_of("GPUMEM_LOG").and_then(|text| parse::level(&text));
        logging::start(level.unwrap_or(LevelFilter::Warn));
        Settings {
            log: read(
                "GPUMEM_LOG",
                "off, error, warn, info or debug",
                parse::level,
            )
            .unwrap_or(LevelFilter::Warn),
            cache: switch("GPUMEM_CACHE").unwrap_or(true),
            cache_max: size("GPUMEM_CACHE_MAX"),
            cache_idle: duration("GPUMEM_CACHE_IDLE").unwrap_or(Duration::from_secs(10)),
            cache_keep: read("GPUMEM_CACHE_KEEP", "reused or always", |text| {
                match text.to_ascii_lowercase().as_str() {
                    "reused" => Some(Keep::Reused),
                    "always" | "all" => Some(Keep::Always),
                    _ => None,
                }
            })
            .unwrap_or(Keep::Reused),
            zero: switch("GPUMEM_ZERO").unwrap_or(true),
            peer_access: switch("GPUMEM_PEER_ACCESS").unwrap_or(true),
            intercept: switch("GPUMEM_INTERCEPT").unwrap_or(true),
            share: switch("GPUMEM_SHARE"),
            ipc_cache_max: count("GPUMEM_IPC_CACHE_MAX").unwrap_or(1024),
            ipc_cache_bytes: size("GPUMEM_IPC_CACHE_BYTES"),
            ipc_timeout: read(
                "GPUMEM_IPC_TIMEOUT",
                "a time above zero, such as 5s",
                |text| parse::duration(text).filter(|timeout| !timeout.is_zero()),
            )
            .unwrap_or(Duration::from_secs(5)),
            socket_dir: path("GPUMEM_SOCKET_DIR"),
            malloc_cache: switch("GPUMEM_MALLOC_CACHE").unwrap_or(true),
            malloc_wait: switch("GPUMEM_MALLOC_WAIT").unwrap_or(true),
            pool: read(
                "GPUMEM_POOL",
                "on, off or auto",
                |text| match parse::switch(text) {
                    Some(true) => Some(Mode::On),
                    Some(false) => Some(Mode::Off),
                    None => text.eq_ignore_ascii_case("auto").then_some(Mode::Auto),
                },
            )
            .unwrap_or(Mode::Auto),
            pool_slack: size("GPUMEM_POOL_SLACK"),
            pool_timeout: duration("GPUMEM_POOL_TIMEOUT").unwrap_or(Duration::from_secs(30)),
        }
    }

    /// A line `NAME=value` for each.
    pub fn describe(&self) -> String {
        let switch = |on: bool| if on { "on" } else { "off" }.to_owned();
        let unset = String::new;
        let lines = [
            ("LOG", self.log.as_str().to_ascii_lowercase()),
            ("CACHE", switch(self.cache)),
            (
                "CACHE_MAX",
                self.cache_max.map_or_else(unset, |bytes| bytes.to_string()),
            ),
            ("CACHE_IDLE", format!("{:?}", self.cache_idle)),
            (
                "CACHE_KEEP",
                format!("{:?}", self.cache_keep).to_ascii_lowercase(),
            ),
            ("ZERO", switch(self.zero)),
            ("PEER_ACCESS", switch(self.peer_access)),
            ("INTERCEPT", switch(self.intercept)),
            ("SHARE", self.share.map_or_else(unset, switch)),
            ("IPC_CACHE_MAX", self.ipc_cache_max.to_string()),
            (
                "IPC_CACHE_BYTES",
                self.ipc_cache_bytes
                    .map_or_else(unset, |bytes| bytes.to_string()),
            ),
            ("IPC_TIMEOUT", format!("{:?}", self.ipc_timeout)),
            (
                "SOCKET_DIR",
                self.socket_dir
                    .as_ref()
                    .map_or_else(unset, |path| path.display().to_string()),
            ),
            ("MALLOC_CACHE", switch(self.malloc_cache)),
            ("MALLOC_WAIT", switch(self.malloc_wait)),
            ("POOL", format!("{:?}", self.pool).to_ascii_lowercase()),
            (
                "POOL_SLACK",
                self.pool_slack
                    .map_or_else(unset, |bytes| bytes.to_string()),
            ),
            ("POOL_TIMEOUT", format!("{:?}", self.pool_timeout)),
            (
                "TRACE",
                path("GPUMEM_TRACE").map_or_else(unset, |path| path.display().to_string()),
            ),
        ];
        lines
            .map(|(name, value)| format!("GPUMEM_{name}={}\n", logging::one_line(&value)))
            .concat()
    }
}

/// Whether gpumem is to answer the driver's IPC calls and pointer queries.
#[inline]
pub fn is_sharing() -> bool {
    settings().share.unwrap_or_else(program::is_preloaded)
}

/// For use while the library loads, when the program may not have set the rest yet.
pub fn interception_is_turned_off() -> bool {
    text_of("GPUMEM_INTERCEPT").and_then(|text| parse::switch(&text)) == Some(false)
}

pub fn switch(name: &str) -> Option<bool> {
    read(name, "on or off", parse::switch)
}

pub fn count(name: &str) -> Option<usize> {
    read(name, "a whole number", parse::count)
}

pub fn size(name: &str) -> Option<usize> {
    read(name, "a size such as 512M or 4 GiB", parse::size)
}

pub fn duration(name: &str) -> Option<Duration> {
    read(name, "a time such as 200ms or 10s", parse::duration)
}

/// Absolute, so that a later `chdir` does not move it.
pub fn path(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name)?;
    let path = value
        .to_str()
        .map_or(&*value, |text| parse::tidy(text).as_ref());
    std::path::absolute(path).ok()
}

/// `None` if the variable is unset or empty, and after one warning if it cannot be read.
pub fn read<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Option<T> {
    let text = text_of(name)?;
    let value = parse(&text);
    if value.is_none() {
        let shown: String = text.chars().take(80).collect();
        log::warn!("{name}={shown:?} is not {expected}; using the default");
    }
    value
}

fn text_of(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    let text = parse::tidy(&value.to_string_lossy()).to_owned();
    (!text.is_empty()).then_some(text)
}
