//! `gpumem report`: says from a job's traces who holds the memory, what grows, and what ran out.
//!
//! Each trace is read twice. The first pass reads only the stacks and their first sizes, to learn from
//! all traces which functions are wrappers. The second pass replays the events. The modules form a
//! pipeline:
//!
//! 1. `inputs` finds the files, and `reader` gives their records.
//! 2. `stacks` turns each stack into a `site`, which is the user's line and the library that allocated.
//!    It uses `symbols`, `libraries`, `packages` and `wrappers`.
//! 3. `analysis` replays one trace. `levels` follows each device's memory, `holders` each site's,
//!    `growth` judges their trends, and `totals` compares them with the driver's readings. The result
//!    is a `summary`.
//! 4. `findings` merges the summaries, by line in `groups` and by process in `alike`.
//! 5. `terminal` and `html` show the findings, with the words of `lead` and `tables`. `perfetto` is
//!    written during the replay.
//!
//! A trace may be damaged or still growing, so no record may cause a panic. Memory grows with the live
//! blocks and the distinct stacks, which have limits, and not with the events.
//! `docs/reference/report.md` states the rules and the limits.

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

/// The size of the shortest event record, by which a trace's events are estimated from its size.
const EVENT_BYTES: u64 = 56;
const BUFFER_BYTES: usize = 1 << 18;
/// The exit statuses of `--fail-on-growth`.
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

/// Reads the traces and writes every output that `options` ask for. Bad options fail before any trace
/// is read through.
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
    findings.notes.extend(note_on_missing_ranks(&inputs));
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

/// Gives the exit status for `--fail-on-growth`, and prints the reason unless that is success.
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

/// Makes a bar for both passes over the traces. The bar draws only on a terminal.
fn progress_bar(inputs: &[Input]) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("Reading {wide_bar} {percent}%, {eta} left")?;
    let bar = ProgressBar::new(inputs.iter().map(|input| 2 * input.bytes).sum());
    Ok(bar.with_style(style).with_finish(ProgressFinish::AndClear))
}

fn open(input: &Input, progress: &ProgressBar) -> Result<Reader<impl Read>> {
    let file = progress.wrap_read(File::open(&input.path)?.take(input.bytes));
    Reader::new(BufReader::with_capacity(BUFFER_BYTES, file))
}

/// Makes the first pass, which teaches `naming` the wrappers of all traces together so that the ranks
/// agree. Gives a note for each `--skip` that matches no function.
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

/// Makes the second pass, which gives one summary for each input.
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

/// Gives a note if one rank has two traces that do not overlap in time. `inputs` must be in order of
/// rank and then of start, and `traces` must be their summaries.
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

/// Gives a note if the traces' ranks have gaps. `inputs` must be in order of rank.
fn note_on_missing_ranks(inputs: &[Input]) -> Option<String> {
    let ranks: Vec<_> = inputs.iter().filter_map(|it| it.process.rank).collect();
    let gap = ranks.windows(2).find(|pair| pair[1] - pair[0] > 1)?;
    let missing = gap[0] + 1;
    Some(format!(
        "Rank {missing} has no trace among these, so this report may cover only a part of the job."
    ))
}

/// Makes the traces' labels differ where they are equal, as those of a rank and its child are.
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
