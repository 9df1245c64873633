//! `gpumem report`: one pass over each trace, in memory that does not grow with its length.

pub mod analysis;
pub mod html;
mod inputs;
pub mod perfetto;
pub mod reader;
mod savings;
pub mod summary;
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
use inputs::Input;
use perfetto::Export;
use reader::Reader;
use summary::Summary;

const EVENT_BYTES: u64 = 56;
const BUFFER_BYTES: usize = 1 << 18;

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
}

#[derive(serde::Serialize)]
struct Json<'a> {
    traces: &'a [Summary],
}

pub fn run(options: &Options) -> Result<ExitCode> {
    let inputs = inputs::find(&options.traces)?;
    check_outputs(options, inputs.len())?;
    let page = options.html.as_deref().map(create).transpose()?;
    let mut export = options
        .perfetto
        .as_deref()
        .map(|path| start_export(path, &inputs))
        .transpose()?;

    let mut traces = read_all(&inputs, export.as_mut())?;
    tell_apart(&mut traces);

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
        html::write(&mut page, &traces)
            .and_then(|()| page.flush())
            .with_context(|| cannot_write(path))?;
    }
    if options.json {
        writeln!(
            io::stdout(),
            "{}",
            serde_json::to_string_pretty(&Json { traces: &traces })?
        )?;
    } else {
        terminal::write(&mut anstream::stdout().lock(), &traces)?;
    }
    Ok(ExitCode::SUCCESS)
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

fn read_all(inputs: &[Input], mut export: Option<&mut Export>) -> Result<Vec<Summary>> {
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
            track,
        )?)
    };
    inputs
        .iter()
        .map(|input| read(input).with_context(|| input.path.display().to_string()))
        .collect()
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
