//! `gpumem report`: one pass over each trace, in memory that does not grow with its length.

pub mod analysis;
mod chart;
pub mod findings;
mod frame;
mod groups;
mod growth;
mod holders;
pub mod html;
mod inputs;
mod lead;
mod libraries;
mod markup;
pub mod perfetto;
pub mod reader;
mod savings;
mod site;
mod stacks;
pub mod summary;
pub mod symbols;
mod tables;
pub mod terminal;
mod timeline;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::text;
use findings::Findings;
use inputs::Input;
use perfetto::Export;
use reader::Reader;
use summary::{Growth, Summary};
use symbols::Symbols;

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

    let mut symbols = Symbols::new(options.binaries.clone());
    let mut traces = read_all(&inputs, &mut symbols, export.as_mut())?;
    tell_apart(&mut traces);
    let mut findings = Findings::new(&traces, symbols.notes());
    findings.notes.extend(note_on_runs(&inputs, &traces));
    for note in inputs::later_traces(&options.traces, &inputs) {
        findings.notes.push(note);
        findings.growth = findings.growth.max(Growth::Unknown);
    }

    if let Some((export, path)) = export.zip(options.perfetto.as_deref()) {
        if !export.has_calls() {
            let limit = text::count(perfetto::MAX_EVENTS);
            anstream::eprintln!(
                "gpumem: with over {limit} events, the export shows memory but not each call"
            );
        }
        export.finish().with_context(|| cannot_write(path))?;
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
    let (status, verdict) = match (findings.growth, findings.lines.first()) {
        (Growth::None, _) => return ExitCode::SUCCESS,
        (Growth::Found, Some(line)) => (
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
    // `--html *.trace` is an easy slip.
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

fn read_all(
    inputs: &[Input],
    symbols: &mut Symbols,
    mut export: Option<&mut Export>,
) -> Result<Vec<Summary>> {
    // It draws only on a terminal.
    let progress = ProgressBar::new(inputs.iter().map(|input| input.bytes).sum())
        .with_style(ProgressStyle::with_template(
            "Reading {wide_bar} {bytes} of {total_bytes}, {eta} left",
        )?)
        .with_finish(ProgressFinish::AndClear);
    let mut read = |input: &Input| -> Result<Summary> {
        let file = progress.wrap_read(File::open(&input.path)?.take(input.bytes));
        let reader = Reader::new(BufReader::with_capacity(BUFFER_BYTES, file))?;
        let track = export.as_mut().map(|export| export.track(&reader.process));
        Ok(Summary::read(
            input.path.display().to_string(),
            reader,
            symbols,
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
    let ends = (inputs.iter().zip(traces)).zip(inputs.iter().skip(1));
    let mut of_one_rank = ends.filter(|((one, _), next)| one.process.rank == next.process.rank);
    let ((earlier, _), later) = of_one_rank.find(|((one, trace), next)| {
        let end = one.process.started.saturating_add(trace.duration_ns);
        one.process.rank.is_some() && end < next.process.started
    })?;
    Some(format!(
        "{} began after {} of the same rank had ended, so this report may add up several runs; name the files of one.",
        later.path.display(),
        earlier.path.display()
    ))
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
