//! Parses the command line, runs the subcommand, and prints its error, if any, as one line.

use std::ffi::OsString;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use gpumem_cli::{build_mpich, doctor, report, run, text};

/// Checks, runs and measures programs under gpumem, the GPU memory layer for MPI and NCCL
#[derive(Parser)]
#[command(name = "gpumem", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Check the driver, the devices and the installation, and say how to fix what fails
    Doctor(doctor::Options),
    /// Run a program with gpumem preloaded
    Run(run::Options),
    /// Show from traces which lines hold the memory, what grows, and what ran out
    Report(report::Options),
    /// Measure gpumem beside the stock calls on this machine's GPU
    #[command(disable_help_flag = true)]
    Bench {
        /// Options and benchmark names; `gpumem bench --help` lists them
        #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<OsString>,
    },
    /// Build and install MPICH from its source, relinked on gpumem
    BuildMpich(build_mpich::Options),
    #[command(hide = true)]
    DoctorPeer { device: i32 },
    #[command(hide = true)]
    DoctorSettings,
    #[command(hide = true)]
    DoctorStart,
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    let failure = match command {
        Command::Run(_) => ExitCode::from(run::OWN_FAILURE),
        _ => ExitCode::FAILURE,
    };
    let result = match command {
        Command::Doctor(options) => doctor::run(&options),
        Command::Run(options) => run::run(&options),
        Command::Report(options) => report::run(&options),
        Command::Bench { arguments } => run::bench(&arguments),
        Command::BuildMpich(options) => build_mpich::run(&options),
        Command::DoctorPeer { device } => doctor::sharing::serve(device),
        Command::DoctorSettings => doctor::settings::print(),
        Command::DoctorStart => doctor::interception::start(),
    };
    result.unwrap_or_else(|error| {
        let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
        if kind != Some(ErrorKind::BrokenPipe) {
            let _ = writeln!(
                io::stderr(),
                "gpumem: {}",
                text::printable(&format!("{error:#}"))
            );
        }
        failure
    })
}
