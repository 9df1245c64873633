//! The settings as the library reads them. A child process asks it, so that its warnings about bad
//! values can be collected from standard error.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsStr;
use std::io::{self, Write};
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use rustix::fs::{Access, access};

use super::check::{Check, REINSTALL};
use super::native::Core;
use crate::layout::Layout;
use crate::run::MALLOC_CACHE;

const NAME: &str = "settings";
pub const TRACE: &str = "GPUMEM_TRACE";
pub const LOG: &str = "GPUMEM_LOG";
/// The variables that start with `GPUMEM_` and one of these are no mistakes. The Python package, the
/// simulator and the build read them, although the library does not.
const READ_ELSEWHERE: [&str; 5] = ["LIBDIR", "TRITON", "SIM_", "TEST_", "BUILD_"];

/// Describes a setting's default, if that depends on the machine or on how the program is started.
pub fn computed_default(name: &str) -> Option<&'static str> {
    Some(match name {
        "GPUMEM_CACHE_MAX" => {
            "a quarter of each device, and without --cache at most 4 GiB; a sixteenth of the rank's host memory"
        }
        "GPUMEM_IPC_CACHE_BYTES" => "an eighth of each device",
        "GPUMEM_SHARE" => "on under `gpumem run`",
        MALLOC_CACHE => "on under `gpumem run --cache`",
        _ => return None,
    })
}

/// Prints the library's settings, as the hidden subcommand `doctor-settings`.
pub fn print() -> Result<ExitCode> {
    io::stdout().write_all(Core::load(&Layout::find()?)?.settings()?.as_bytes())?;
    Ok(ExitCode::SUCCESS)
}

/// Gives the messages of the warnings in gpumem's log.
pub fn warnings_in(log: &str) -> Vec<String> {
    log.lines()
        .filter_map(|line| Some(line.split_once("] warning: ")?.1.to_owned()))
        .collect()
}

/// Gives the library's settings and its warnings about them, in this environment with `changes`.
fn ask(changes: &[(&str, &OsStr)]) -> Result<(BTreeMap<String, String>, Vec<String>)> {
    let output = Command::new(env::current_exe()?)
        .arg("doctor-settings")
        .envs(changes.iter().copied())
        .output()?;
    let (text, log) = (
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr),
    );
    ensure!(
        output.status.success(),
        "the library did not list them: {}",
        log.trim()
    );
    let settings = text.lines().filter_map(|line| line.split_once('='));
    Ok((
        settings
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
        warnings_in(&log),
    ))
}

/// Gives the settings in effect, and a warning for each bad value or unknown name. `hidden` are the
/// variables that the doctor took out of its own environment.
pub fn checks(hidden: &[(&str, &OsStr)]) -> (BTreeMap<String, String>, Vec<Check>) {
    // The cache is on by default only under a bare preload. Show it as `gpumem run` sets it, which is off.
    let is_unset = env::var_os(MALLOC_CACHE).is_none_or(|value| value.is_empty());
    let as_run = is_unset.then_some((MALLOC_CACHE, OsStr::new("off")));
    let (settings, mut warnings) = match ask(&[hidden, as_run.as_slice()].concat()) {
        Ok(answer) => answer,
        Err(error) => {
            return (BTreeMap::new(), vec![Check::failed(NAME, error, REINSTALL)]);
        }
    };
    if settings
        .get(LOG)
        .is_some_and(|level| ["off", "error"].contains(&&*level.to_lowercase()))
    {
        // That level hides the warnings, so ask again with a level that shows them.
        warnings = ask(&[(LOG, OsStr::new("warn"))]).unwrap_or_default().1;
    }
    let bad_value =
        |warning| Check::warning(NAME, warning, "Correct the value, or unset the variable.");
    let mut checks: Vec<Check> = warnings.into_iter().map(bad_value).collect();
    let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    checks.extend(names.filter_map(|name| unknown(&name, &settings)));
    checks.extend(unusable_socket_folder(&settings));
    if checks.is_empty() {
        checks.push(Check::ok(NAME, "every value is understood"));
    }
    (settings, checks)
}

/// Warns if `GPUMEM_SOCKET_DIR` cannot be written to. The live check would not notice, because sharing
/// within one network namespace works without the folder.
fn unusable_socket_folder(settings: &BTreeMap<String, String>) -> Option<Check> {
    let folder = settings
        .get("GPUMEM_SOCKET_DIR")
        .filter(|folder| !folder.is_empty())?;
    let errno = access(format!("{folder}/"), Access::WRITE_OK | Access::EXEC_OK).err()?;
    Some(Check::warning(
        NAME,
        format!(
            "GPUMEM_SOCKET_DIR={folder}: {errno}; ranks in other network namespaces cannot share memory"
        ),
        "Name a local folder that exists, and that every rank can write to.",
    ))
}

/// Warns if the variable `name` looks like one of gpumem's settings but is none.
fn unknown(name: &str, settings: &BTreeMap<String, String>) -> Option<Check> {
    let distance = |known: &String| strsim::damerau_levenshtein(&name.to_uppercase(), known);
    let meant = settings.keys().min_by_key(|known| distance(known))?;
    if name == meant {
        return None;
    }
    let is_read_elsewhere = |rest: &str| READ_ELSEWHERE.iter().any(|start| rest.starts_with(start));
    let fix = match name.strip_prefix("GPUMEM_") {
        _ if distance(meant) <= 2 => format!("Rename it to {meant}."),
        Some(rest) if !is_read_elsewhere(rest) => {
            "Unset it, or use one of the settings that are listed below.".into()
        }
        _ => return None,
    };
    Some(Check::warning(
        NAME,
        format!("{name} is not a setting"),
        fix,
    ))
}
