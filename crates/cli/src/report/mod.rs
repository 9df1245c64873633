//! `gpumem report`: two passes over each trace, in memory that does not grow with its length.
//!
//! The first pass reads only the stacks and their first sizes, to learn which functions are wrappers. The second replays the events.

mod alike;
pub mod analysis;
mod chart;
mod failure;
pub mod findings;
mod frame;
mod groups;
mod growth;
mod holders;
pub mod html;
mod inputs;
mod lead;
mod levels;
mod libraries;
mod mappings;
mod markup;
mod packages;
mod pages;
pub mod perfetto;
pub mod reader;
mod site;
pub mod stacks;
pub mod summary;
mod symbols;
mod tables;
pub mod terminal;
mod timeline;
mod totals;
mod wrappers;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use rustc_hash::FxHashMap;

use crate::format::{MAX_STACKS, Record};
use crate::text;
use findings::Findings;
use inputs::Input;
use perfetto::Export;
use reader::Reader;
use site::Site;
use stacks::{Naming, Stacks};
use summary::{Growth, Summary};
use symbols::Symbols;
use wrappers::Wrappers;

const EVENT_BYTES: u64 = 56;
const BUFFER_BYTES: usize = 1 << 18;
const GROWTH_FOUND: u8 = 3;
const GROWTH_UNKNOWN: u8 = 4;

#[derive(clap::Args)]
pub struct Options {
    /// Trace files or folders of them; job.trace also stands for job.rank*.trace
    #[arg(required = true, value_name = "TRACE")]
    traces: Vec<PathBuf>,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    /// Also write one self-contained page, with memory over time
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also write a JSON file that Perfetto opens
    #[arg(long, value_name = "FILE")]
    perfetto: Option<PathBuf>,
    /// Also look in this folder for the job's binaries and their debug files
    #[arg(long, value_name = "FOLDER")]
    binaries: Vec<PathBuf>,
    /// Show the callers of this function instead of itself; * stands for any text
    #[arg(long, value_name = "FUNCTION", value_delimiter = ',')]
    skip: Vec<glob::Pattern>,
    /// Show a function that allocates for many callers as one line
    #[arg(long)]
    keep_wrappers: bool,
    /// Exit with 3 if a line's memory keeps growing, and with 4 if the traces cannot tell
    #[arg(long)]
    fail_on_growth: bool,
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let inputs = inputs::find(&options.traces)?;
    check_outputs(options, inputs.len())?;
    for folder in &options.binaries {
        ensure!(
            folder.is_dir(),
            "--binaries: {} is not a folder",
            folder.display()
        );
    }
    let page = options.html.as_deref().map(create).transpose()?;
    let real_path = |path: &Option<PathBuf>| path.as_ref()?.canonicalize().ok();
    ensure!(
        page.is_none() || real_path(&options.html) != real_path(&options.perfetto),
        "--html and --perfetto name the same file"
    );
    let mut export = options
        .perfetto
        .as_deref()
        .map(|path| start_export(path, &inputs))
        .transpose()?;

    let mut naming = Naming {
        symbols: Symbols::new(options.binaries.clone()),
        wrappers: Wrappers::new(options.skip.clone()),
        ..Naming::default()
    };
    let progress = progress_bar(&inputs)?;
    let unmatched = find_wrappers(&inputs, options, &mut naming, &progress)?;
    let mut traces = read_all(&inputs, &mut naming, export.as_mut(), progress)?;
    tell_apart(&mut traces);
    let mut findings = Findings::new(&traces, naming.symbols.notes());
    findings.notes.extend(unmatched);
    findings.notes.extend(note_on_runs(&inputs, &traces));
    for note in inputs::later_traces(&options.traces, &inputs) {
        findings.notes.push(note);
        findings.growth = findings.growth.max(Growth::Unknown);
    }

    if let Some((export, path)) = export.zip(options.perfetto.as_deref()) {
        finish_export(export, path)?;
    }
    if let Some((mut page, path)) = page.zip(options.html.as_deref()) {
        html::write(&mut page, &findings)
            .and_then(|()| page.flush())
            .with_context(|| cannot_write(path))?;
    }
    if options.json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&findings)?)?;
    } else {
        terminal::write(&mut anstream::stdout().lock(), &findings)?;
    }
    Ok(match options.fail_on_growth {
        true => judge(&findings),
        false => ExitCode::SUCCESS,
    })
}

fn judge(findings: &Findings) -> ExitCode {
    let (status, verdict) = match (findings.growth, findings.growing().next()) {
        (Growth::None, _) => return ExitCode::SUCCESS,
        (Growth::Found, Some((_, line))) => (
            GROWTH_FOUND,
            format!("memory keeps growing at {}", line.key.place()),
        ),
        _ => (
            GROWTH_UNKNOWN,
            "growth cannot be ruled out; the report's first lines say why".into(),
        ),
    };
    anstream::eprintln!("gpumem: {}", text::printable(&verdict));
    status.into()
}

fn check_outputs(options: &Options, traces: usize) -> Result<()> {
    ensure!(
        options.html.is_none() || traces <= html::MAX_TRACES,
        "a page holds at most {} traces, not {traces}; choose some of the ranks",
        html::MAX_TRACES
    );
    ensure!(
        options.html.is_none() || options.html != options.perfetto,
        "--html and --perfetto name the same file"
    );
    // The shell turns `--html *.trace` into an output that is the first trace.
    for path in options.html.iter().chain(&options.perfetto) {
        ensure!(
            !inputs::is_trace(path),
            "will not overwrite the trace {}",
            path.display()
        );
    }
    Ok(())
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

fn create(path: &Path) -> Result<BufWriter<File>> {
    let file = File::create(path).with_context(|| cannot_write(path))?;
    Ok(BufWriter::with_capacity(BUFFER_BYTES, file))
}

fn start_export(path: &Path, inputs: &[Input]) -> Result<Export> {
    let starts = inputs.iter().map(|input| input.process.started);
    let origin = starts.filter(|&start| start > 0).min().unwrap_or(0);
    let events = inputs.iter().map(|input| input.bytes / EVENT_BYTES).sum();
    Ok(Export::new(Box::new(create(path)?), origin, events))
}

fn finish_export(export: Export, path: &Path) -> Result<()> {
    if !export.has_calls() {
        let limit = text::count(perfetto::MAX_EVENTS);
        anstream::eprintln!(
            "gpumem: with over {limit} events, the export shows memory but not each call"
        );
    }
    export.finish().with_context(|| cannot_write(path))
}

/// The bar draws only on a terminal.
fn progress_bar(inputs: &[Input]) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("Reading {wide_bar} {percent}%, {eta} left")?;
    let bar = ProgressBar::new(inputs.iter().map(|input| 2 * input.bytes).sum());
    Ok(bar.with_style(style).with_finish(ProgressFinish::AndClear))
}

fn open(input: &Input, progress: &ProgressBar) -> Result<Reader<impl Read>> {
    let file = progress.wrap_read(File::open(&input.path)?.take(input.bytes));
    Reader::new(BufReader::with_capacity(BUFFER_BYTES, file))
}

/// Learns from all traces together, so that the ranks agree. Gives a note for each `--skip` that
/// matches no function.
fn find_wrappers(
    inputs: &[Input],
    options: &Options,
    naming: &mut Naming,
    progress: &ProgressBar,
) -> Result<Vec<String>> {
    let mut unmatched = options.skip.clone();
    for input in inputs {
        let (stacks, first_sizes) = read_stacks(input, naming, progress)
            .with_context(|| input.path.display().to_string())?;
        for (id, callers) in stacks.all() {
            unmatched.retain(|pattern| !callers.iter().any(|it| wrappers::matches(pattern, it)));
            if !options.keep_wrappers
                && let Some(&size) = first_sizes.get(&id)
            {
                let site = Site::innermost(&callers, &naming.wrappers);
                let chain = site.chain(&callers, &naming.wrappers);
                naming.wrappers.learn(&chain, size);
            }
        }
    }
    let note = |pattern| format!("--skip {pattern} matches no function in the traces' stacks.");
    Ok(unmatched.into_iter().map(note).collect())
}

/// Gives a trace's stacks, and the first size that was asked for at each of them.
fn read_stacks(
    input: &Input,
    naming: &mut Naming,
    progress: &ProgressBar,
) -> Result<(Stacks, FxHashMap<u32, usize>)> {
    let mut reader = open(input, progress)?;
    let (mut stacks, mut first_sizes) = (Stacks::default(), FxHashMap::default());
    while let Some(record) = reader.read()? {
        match record {
            Record::Event { event, .. } if (1..=MAX_STACKS).contains(&event.stack) => {
                first_sizes.entry(event.stack).or_insert(event.requested);
            }
            definition => stacks.define(definition, naming),
        }
    }
    Ok((stacks, first_sizes))
}

fn read_all(
    inputs: &[Input],
    naming: &mut Naming,
    mut export: Option<&mut Export>,
    progress: ProgressBar,
) -> Result<Vec<Summary>> {
    let mut read = |input: &Input| -> Result<Summary> {
        let reader = open(input, &progress)?;
        let track = export.as_mut().map(|export| export.track(&reader.process));
        Ok(Summary::read(
            input.path.display().to_string(),
            reader,
            naming,
            track,
        )?)
    };
    inputs
        .iter()
        .map(|input| read(input).with_context(|| input.path.display().to_string()))
        .collect()
}

/// The inputs are in order of rank and then of start, each with its summary.
fn note_on_runs(inputs: &[Input], traces: &[Summary]) -> Option<String> {
    for ((earlier, trace), later) in inputs.iter().zip(traces).zip(inputs.iter().skip(1)) {
        let is_same_rank =
            earlier.process.rank.is_some() && earlier.process.rank == later.process.rank;
        let end = earlier.process.started.saturating_add(trace.duration_ns);
        if is_same_rank && end < later.process.started {
            return Some(format!(
                "{} began after {} of the same rank had ended, so this report may add up several runs; name the files of one.",
                later.path.display(),
                earlier.path.display()
            ));
        }
    }
    None
}

/// A rank's children, or a second run, have the same rank.
fn tell_apart(traces: &mut [Summary]) {
    let mut uses = HashMap::<String, usize>::new();
    for trace in &*traces {
        *uses.entry(trace.label.clone()).or_default() += 1;
    }
    for trace in traces.iter_mut().filter(|trace| uses[&trace.label] > 1) {
        trace.label = match trace.rank {
            Some(rank) => format!("rank {rank}, pid {}", trace.pid),
            None => trace.file.clone(),
        };
    }
}
