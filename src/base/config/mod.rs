//! The `GPUMEM_*` settings, read once.

pub mod nccl;
pub mod parse;
mod values;

use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use log::LevelFilter;
use values::Show;
pub use values::{Keep, Kinds, Mode};

use crate::base::{logging, program};

/// Each row has a field, its variable, how that is read, and its default. A row without a default
/// is `None` while its variable is unset.
macro_rules! settings {
    ($($(#[$doc:meta])* $field:ident: $type:ty = $read:ident($name:literal) $(or $default:expr)?;)*) => {
        #[derive(Debug)]
        pub struct Settings {
            $($(#[$doc])* pub $field: $type,)*
        }

        impl Settings {
            fn from_environment() -> Settings {
                Settings { $($field: $read($name)$(.unwrap_or($default))?,)* }
            }

            /// Gives a line `NAME=value` for each setting.
            pub fn describe(&self) -> String {
                let line = |name, value: String| format!("{name}={}\n", logging::one_line(&value));
                [$(line($name, self.$field.show()),)*].concat()
            }
        }
    };
}

settings! {
    log: LevelFilter = level("GPUMEM_LOG") or LevelFilter::Warn;
    cache: bool = switch("GPUMEM_CACHE") or true;
    /// The budget of each device, and of pinned memory. `None` is a share of that memory.
    cache_max: Option<usize> = size("GPUMEM_CACHE_MAX");
    cache_idle: Duration = duration("GPUMEM_CACHE_IDLE") or Duration::from_secs(10);
    cache_keep: Keep = keep("GPUMEM_CACHE_KEEP") or Keep::Reused;
    cache_kinds: Kinds = kinds("GPUMEM_CACHE_KINDS") or Kinds::ALL;
    zero: bool = switch("GPUMEM_ZERO") or true;
    peer_access: bool = switch("GPUMEM_PEER_ACCESS") or true;
    intercept: bool = switch("GPUMEM_INTERCEPT") or true;
    /// Callers use [`is_sharing`], which knows the default.
    share: Option<bool> = switch("GPUMEM_SHARE");
    ipc_cache_max: usize = count("GPUMEM_IPC_CACHE_MAX") or 1024;
    /// `None` is a share of the device's memory.
    ipc_cache_bytes: Option<usize> = size("GPUMEM_IPC_CACHE_BYTES");
    ipc_timeout: Duration = timeout("GPUMEM_IPC_TIMEOUT") or Duration::from_secs(5);
    socket_dir: Option<PathBuf> = path("GPUMEM_SOCKET_DIR");
    /// This has an effect only under the preload library.
    malloc_cache: bool = switch_or_off("GPUMEM_MALLOC_CACHE") or true;
    malloc_wait: bool = switch("GPUMEM_MALLOC_WAIT") or true;
    pool: Mode = mode("GPUMEM_POOL") or Mode::Auto;
    pool_timeout: Duration = duration("GPUMEM_POOL_TIMEOUT") or Duration::from_secs(30);
    trace: Option<PathBuf> = path("GPUMEM_TRACE");
    summary: bool = switch("GPUMEM_SUMMARY") or false;
    summary_file: Option<PathBuf> = path("GPUMEM_SUMMARY_FILE");
}

/// Gives the settings. The first call also starts the log.
#[inline]
pub fn settings() -> &'static Settings {
    static SETTINGS: OnceLock<Settings> = OnceLock::new();
    SETTINGS.get_or_init(|| {
        let level = text_of("GPUMEM_LOG").and_then(|text| parse::level(&text));
        logging::start(level.unwrap_or(LevelFilter::Warn));
        Settings::from_environment()
    })
}

/// Whether gpumem is to answer the driver's IPC calls and pointer queries.
#[inline]
pub fn is_sharing() -> bool {
    settings().share.unwrap_or_else(program::is_preloaded)
}

/// Whether the process runs under `--cache`.
pub fn is_caching() -> bool {
    program::is_preloaded() && settings().malloc_cache
}

/// For use while the library loads, when the program may not have set the rest yet.
pub fn interception_is_turned_off() -> bool {
    text_of("GPUMEM_INTERCEPT").and_then(|text| parse::switch(&text)) == Some(false)
}

/// Each row makes a function that [`read`]s a variable: its parser, and what its warning says is expected.
macro_rules! readers {
    ($($visibility:vis $reader:ident -> $type:ty: $parse:path, $expected:literal;)*) => {$(
        $visibility fn $reader(name: &str) -> Option<$type> {
            read(name, $expected, $parse)
        }
    )*};
}

readers! {
    pub switch -> bool: parse::switch, "on or off";
    pub count -> usize: parse::count, "a whole number";
    pub size -> usize: parse::size, "a size such as 512M or 4 GiB";
    pub duration -> Duration: parse::duration, "a time such as 200ms or 10s";
    timeout -> Duration: parse::timeout, "a time above zero, such as 5s";
    level -> LevelFilter: parse::level, "off, error, warn, info or debug";
    keep -> Keep: Keep::parse, "reused or always";
    kinds -> Kinds: Kinds::parse, "a list of device, pitched, pinned and managed, or one such as -managed";
    mode -> Mode: Mode::parse, "on, off or auto";
}

/// Takes a value that cannot be read for "off", which is the default of `gpumem run` and of the module.
fn switch_or_off(name: &str) -> Option<bool> {
    text_of(name).map(|_| switch(name) == Some(true))
}

/// Gives an absolute path, so that a later `chdir` does not move it. A value such as `off` or `0` names none.
pub fn path(name: &str) -> Option<PathBuf> {
    let value = std::env::var_os(name)?;
    let path = value
        .to_str()
        .map_or(&*value, |text| parse::tidy(text).as_ref());
    let is_off = path.to_str().and_then(parse::switch) == Some(false);
    std::path::absolute(path).ok().filter(|_| !is_off)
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
