//! `gpumem run` and `gpumem bench`. Each becomes its program by `exec`, so signals, the exit status
//! and a launcher's descriptors need no passing on.

use std::env;
use std::ffi::{OsStr, OsString};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{Access, access};

use crate::layout::{CORE, Layout, PRELOAD};
use crate::text::printable;

/// The exit status when `gpumem run` itself fails. `env` and `timeout` use these three statuses too.
pub const OWN_FAILURE: u8 = 125;
const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;

/// The setting that `--cache` turns on.
pub const MALLOC_CACHE: &str = "GPUMEM_MALLOC_CACHE";
const ASAN_OPTIONS: &str = "ASAN_OPTIONS";

/// The disposition of `SIGPIPE` that the launcher gave this process, which the program must inherit.
/// Rust changes the disposition before `main`, and again before `exec`.
static INHERITED_SIGPIPE: AtomicUsize = AtomicUsize::new(libc::SIG_DFL);

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn save_sigpipe() {
        // A preloaded LeakSanitizer starts at the first allocation, and its `signal` crashes before that.
        std::hint::black_box(Box::new(0));
        // SAFETY: ignoring the signal is what Rust's start-up is about to do.
        INHERITED_SIGPIPE.store(
            unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) },
            Relaxed,
        );
    }
    save_sigpipe
};

#[derive(clap::Args)]
#[command(
    after_help = "Under a launcher:\n  mpiexec -n 4 gpumem run --trace job.trace -- ./solver input"
)]
pub struct Options {
    /// Also cache device, pitched, pinned and managed memory
    #[arg(long)]
    cache: bool,
    /// Use the simulated GPU instead of the driver
    #[arg(long)]
    sim: bool,
    /// Write a trace for `gpumem report`; job.trace becomes job.rank3.trace for rank 3
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// Print at exit what allocation cost the job, and whether --cache helps it
    #[arg(long)]
    summary: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

/// Replaces this process with the program, with gpumem preloaded. Returns only on failure.
pub fn run(options: &Options) -> Result<ExitCode> {
    let layout = Layout::find()?;
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]);

    let mut search_first = Vec::new();
    if options.sim {
        search_first.push(layout.simulator()?);
    }
    // The core is preloaded too. As a mere dependency, its symbols would lose to the program's own NCCL.
    let mut preloads = [layout.library(PRELOAD)?, layout.library(CORE)?];
    if has_any_of(&layout.lib, b" :") {
        // LD_PRELOAD splits at spaces, but LD_LIBRARY_PATH does not.
        preloads = [PRELOAD, CORE].map(PathBuf::from);
        search_first.push(layout.lib);
    }
    let existing = env::var_os("LD_PRELOAD").unwrap_or_default();
    command.env("LD_PRELOAD", with_preloads(existing, &preloads));
    if !search_first.is_empty() {
        command.env("LD_LIBRARY_PATH", search_path(&search_first)?);
    }

    // The preload library sets this default too, but a program's own AddressSanitizer defaults hide that.
    let mut asan_options = OsString::from("verify_asan_link_order=0:");
    asan_options.extend(env::var_os(ASAN_OPTIONS));
    command.env(ASAN_OPTIONS, asan_options);

    if options.cache {
        command.env(MALLOC_CACHE, "on");
    } else if env::var_os(MALLOC_CACHE).is_none_or(|value| value.is_empty()) {
        command.env(MALLOC_CACHE, "off");
    }
    if options.summary {
        command.env("GPUMEM_SUMMARY", "on");
    }
    if let Some(path) = &options.trace {
        let path = writable_trace(path)
            .with_context(|| format!("cannot write a trace at {}", path.display()))?;
        command.env("GPUMEM_TRACE", path);
    }
    Ok(become_program(&mut command))
}

/// Replaces this process with the benchmark program. Returns only on failure.
pub fn bench(arguments: &[OsString]) -> Result<ExitCode> {
    Ok(become_program(
        Command::new(Layout::find()?.bench()?).args(arguments),
    ))
}

/// Replaces this process with `command`. If that fails, prints why and gives the exit status to use.
pub fn become_program(command: &mut Command) -> ExitCode {
    let restore_sigpipe = || {
        // SAFETY: an inherited disposition is "default" or "ignore", and never a function.
        unsafe { libc::signal(libc::SIGPIPE, INHERITED_SIGPIPE.load(Relaxed)) };
        Ok(())
    };
    // SAFETY: `exec` does not fork, so the closure runs in this process as it is.
    let error = unsafe { command.pre_exec(restore_sigpipe) }.exec();
    let program = command.get_program().to_string_lossy();
    anstream::eprintln!("gpumem: cannot run {}: {error}", printable(&program));
    ExitCode::from(match error.kind() {
        ErrorKind::NotFound => NOT_FOUND,
        _ => CANNOT_EXECUTE,
    })
}

fn has_any_of(path: &Path, separators: &[u8]) -> bool {
    let bytes = path.as_os_str().as_bytes();
    bytes.iter().any(|byte| separators.contains(byte))
}

/// Appends `libraries` to an `LD_PRELOAD` list, unless it has them. Existing entries stay in front,
/// because sanitizers and profilers must be first.
fn with_preloads(mut list: OsString, libraries: &[PathBuf]) -> OsString {
    for library in libraries {
        let mut entries = list.as_bytes().split(|byte| b" :".contains(byte));
        // A second copy from another folder would be a second registry.
        if entries
            .any(|entry| Path::new(OsStr::from_bytes(entry)).file_name() == library.file_name())
        {
            continue;
        }
        if !list.is_empty() {
            list.push(":");
        }
        list.push(library);
    }
    list
}

/// Gives this process's `LD_LIBRARY_PATH` with `folders` in front. Fails for a folder whose name the
/// loader would split.
pub fn search_path(folders: &[PathBuf]) -> Result<OsString> {
    let mut entries: Vec<&OsStr> = Vec::new();
    for folder in folders {
        ensure!(
            !has_any_of(folder, b":;"),
            "the dynamic loader cannot use {}: its name has a colon or a semicolon",
            folder.display()
        );
        entries.push(folder.as_os_str());
    }
    // An empty entry would mean the working directory.
    let existing = env::var_os("LD_LIBRARY_PATH").filter(|list| !list.is_empty());
    entries.extend(existing.as_deref());
    Ok(entries.join(OsStr::new(":")))
}

/// Gives the absolute path of the trace, if it can be written. Otherwise the user would learn of the
/// fault only from a warning that scrolls past at the start of a long job.
fn writable_trace(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let folder = match path.metadata() {
        Ok(found) if found.is_dir() => &path,
        Ok(found) if !found.is_file() => bail!("it is not a file or a folder"),
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error.into()),
        Err(error) if path.as_os_str().as_bytes().ends_with(b"/") => return Err(error.into()),
        _ => path.parent().unwrap_or(&path),
    };
    access(folder, Access::WRITE_OK | Access::EXEC_OK)?;
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn existing_preloads_stay_first_and_none_is_repeated() {
        let ours = ["/p/a.so", "/p/b.so"].map(PathBuf::from);
        assert_eq!(with_preloads("".into(), &ours), "/p/a.so:/p/b.so");
        assert_eq!(
            with_preloads("asan.so /q/b.so".into(), &ours),
            "asan.so /q/b.so:/p/a.so"
        );
    }
}
