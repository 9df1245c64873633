//! `GPUMEM_SUMMARY` and `GPUMEM_SUMMARY_FILE`: the verdict at exit, from a tally of the events.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use gpumem_trace_format::{Event, Process};
use gpumem_verdict::{Tally, Verdict};

use super::node_file::NodeFile;
use super::recorder::LAUNCHES;
use super::writer::this_process;
use crate::base::config::{self, settings};
use crate::base::sync::{Mutex, Rank};
use crate::base::{launcher, logging, process};

struct Summary {
    started: Instant,
    /// The processes that the launcher has started on this node, or 1 if that is not known.
    ranks: u64,
    node_file: Option<NodeFile>,
    tally: Mutex<Tally>,
}

/// One line of `GPUMEM_SUMMARY_FILE`.
#[derive(serde::Serialize)]
struct Line<'a> {
    /// The start of CUDA in the reporting process, in seconds since 1970.
    started: u64,
    host: &'a str,
    uid: u32,
    job: Option<String>,
    program: &'a str,
    gpumem_version: &'a str,
    sentences: Vec<String>,
    #[serde(flatten)]
    verdict: &'a Verdict,
}

static SUMMARY: OnceLock<Summary> = OnceLock::new();
static STANDARD_ERROR: AtomicU64 = AtomicU64::new(0);
static FAILURES: AtomicU64 = AtomicU64::new(0);
static HAS_GAP: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// The free that the driver is making for this thread.
    static FREEING: Cell<Option<Event>> = const { Cell::new(None) };
}

/// Returns whether the settings ask for a summary.
pub fn start() -> bool {
    if settings().summary || settings().summary_file.is_some() {
        SUMMARY.get_or_init(|| {
            process::at_exit(report);
            let place = launcher::placement_or_workers();
            Summary {
                started: Instant::now(),
                ranks: place.map_or(1, |place| place.ranks as u64),
                node_file: place.and_then(NodeFile::join),
                tally: Mutex::new(Rank::TraceFile, Tally::new(config::is_caching())),
            }
        });
    }
    SUMMARY.get().is_some()
}

/// Call this as the library loads. A program that closes standard error gets its number again for a file
/// of its own, and the summary must not end up there.
pub fn note_standard_error() {
    STANDARD_ERROR.store(process::identity_of(libc::STDERR_FILENO), Relaxed);
}

pub fn note_failure() {
    FAILURES.fetch_add(1, Relaxed);
}

pub fn note_gap() {
    HAS_GAP.store(true, Relaxed);
}

fn of_this_process() -> Option<&'static Summary> {
    SUMMARY.get().filter(|_| !process::is_forked_child())
}

pub fn add(event: &Event) {
    if let Some(summary) = of_this_process() {
        summary.tally.lock().add(event, LAUNCHES.load(Relaxed));
    }
}

/// Tells the forecast that a context has ended, and with it the blocks that a cache would hold.
pub fn end_context() {
    if let Some(summary) = of_this_process() {
        summary.tally.lock().end_context();
    }
}

/// Holds back a free until its time is known. If one call frees several buffers, the last gets that
/// time.
pub fn begin_free(event: Event) {
    if let Some(earlier) = FREEING.replace(Some(event)) {
        add(&earlier);
    }
}

/// Counts this thread's free, which took `duration`. Without a duration the free failed, and is
/// dropped.
pub fn end_free(duration: Option<Duration>) {
    if let (Some(mut event), Some(duration)) = (FREEING.take(), duration) {
        event.nanoseconds = duration.as_nanos() as u64;
        add(&event);
    }
}

extern "C" fn report() {
    let Some(summary) = of_this_process() else {
        return;
    };
    let Some(verdict) = verdict_to_report(summary) else {
        return;
    };
    let process = this_process(summary.started);
    if settings().summary
        && STANDARD_ERROR.load(Relaxed) == process::identity_of(libc::STDERR_FILENO)
    {
        print(&process, &verdict, summary.ranks);
    }
    if let Some(path) = &settings().summary_file
        && let Err(error) = append(path, &process, &verdict)
    {
        let path = path.display();
        log::warn!("GPUMEM_SUMMARY_FILE: cannot append to {path}: {error}");
    }
}

/// Gives `None` if a process that exits later will report for this one.
fn verdict_to_report(summary: &Summary) -> Option<Verdict> {
    let run_ns = summary.started.elapsed().as_nanos() as u64;
    let mut own = process::retry_briefly(|| summary.tally.try_lock())?.verdict(run_ns);
    own.out_of_memory = FAILURES.load(Relaxed);
    own.incomplete = HAS_GAP.load(Relaxed);
    let Some(file) = &summary.node_file else {
        return Some(own);
    };
    let lines = file.leave(serde_json::to_string(&own).ok()? + "\n");
    let verdicts = lines
        .lines()
        .filter_map(|line| serde_json::from_str(line).ok());
    verdicts.reduce(Verdict::merge)
}

fn sentences(verdict: &Verdict) -> Vec<String> {
    if verdict.out_of_memory == 0 {
        return verdict.sentences(Vec::new());
    }
    let failures = verdict.out_of_memory;
    let failed = format!("Memory ran out for {failures} of this job's requests.");
    let advice = vec!["run with --trace to see who held the memory"];
    [vec![failed], verdict.sentences(advice)].concat()
}

/// Prints the block with one write, so that other output does not split it.
fn print(process: &Process, verdict: &Verdict, ranks: u64) {
    let processes = match verdict.processes {
        counted if counted < ranks => format!("{counted} of the {ranks} ranks"),
        1 => "1 process".into(),
        counted => format!("{counted} processes"),
    };
    let title = format!("{}, {processes} on {}", process.program, process.host);
    let sentences = sentences(verdict).join("\ngpumem:   ");
    logging::write_text(&format!(
        "gpumem: summary of {}\ngpumem:   {sentences}\n",
        logging::one_line(&title)
    ));
}

/// Appends the line with one write, so that the lines of jobs that end together do not mix.
fn append(path: &Path, process: &Process, verdict: &Verdict) -> io::Result<()> {
    let job = ["SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"]
        .iter()
        .find_map(|name| std::env::var(name).ok());
    let line = Line {
        started: process.started / 1_000_000_000,
        host: &process.host,
        uid: rustix::process::getuid().as_raw(),
        job,
        program: &process.program,
        gpumem_version: &process.version,
        sentences: sentences(verdict),
        verdict,
    };
    let line = serde_json::to_string(&line)? + "\n";
    // Opening a pipe that nobody reads would otherwise keep the process from exiting.
    let file = File::options()
        .append(true)
        .create(true)
        .custom_flags(libc::O_NONBLOCK)
        .open(path)?;
    if file.metadata()?.len() + line.len() as u64 > process::max_file_bytes() {
        return Err(io::ErrorKind::FileTooLarge.into());
    }
    match logging::write_without_signal(file.as_fd(), &line)? == line.len() {
        true => Ok(()),
        false => Err(io::ErrorKind::WriteZero.into()),
    }
}
