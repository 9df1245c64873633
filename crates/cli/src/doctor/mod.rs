//! `gpumem doctor`: checks that gpumem can work on this node, and says how to fix what fails.
//!
//! The checks go from the installation to the settings, the MPI, the limits, the driver and the
//! devices, and end by using gpumem on one device. A failure skips the checks that depend on it. The
//! checks run on a thread of their own and send their findings to the main thread, so that a driver
//! that hangs is reported instead of waited for.
//!
//! The doctor sees only its own environment and node. It starts no MPI job, and learns about an MPI
//! from the tools that are on the path.

mod check;
mod devices;
mod driver;
mod findings;
pub mod interception;
mod limits;
mod live;
mod mpi;
mod native;
pub mod settings;
pub mod sharing;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::{Command, ExitCode};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{env, thread};

use anyhow::Result;

use crate::layout::{CORE, Layout, PRELOAD};
use crate::run::{become_program, search_path};
use check::{Check, REINSTALL, Verdict};
use findings::{Finding, Findings};
use native::{Core, Driver};
use settings::TRACE;

#[derive(clap::Args)]
pub struct Options {
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
    /// Check the simulated GPU instead of the driver
    #[arg(long)]
    sim: bool,
    /// The device for the live checks
    #[arg(long, value_name = "N", default_value_t = 0)]
    device: u16,
    /// How long one check may take
    #[arg(long, value_name = "SECONDS", default_value_t = 60, value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
}

/// Runs and prints all checks. The exit status is a failure only if a check failed; warnings do not
/// count.
pub fn run(options: &Options) -> Result<ExitCode> {
    if options.sim {
        // The loader reads its search path only when a process starts, so the doctor starts itself again.
        let mut again = Command::new(env::current_exe()?);
        again.args(
            env::args_os()
                .skip(1)
                .filter(|argument| argument != "--sim"),
        );
        again.env(
            "LD_LIBRARY_PATH",
            search_path(&[Layout::find()?.simulator()?])?,
        );
        return Ok(become_program(&mut again));
    }
    // The checks' own allocations must not take the name of the user's trace.
    let trace = env::var_os(TRACE);
    // SAFETY: the command has started no other thread.
    unsafe { env::remove_var(TRACE) };

    let (sender, receiver) = mpsc::channel();
    let device = options.device.into();
    let examination = Examination {
        sender,
        device,
        trace,
    };
    let thread = thread::Builder::new().spawn(move || examination.run())?;
    let (findings, finished) = collect(&receiver, options)?;
    if options.json {
        writeln!(io::stdout(), "{}", serde_json::to_string_pretty(&findings)?)?;
    } else {
        findings.write_rest(&mut anstream::stdout())?;
    }
    if !finished {
        // SAFETY: it only ends the process, without the exit handlers of a driver that hangs.
        unsafe { libc::_exit(1) };
    }
    let _ = thread.join();
    Ok(if findings.ok {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// Gathers the findings, and prints each check as it arrives unless JSON is wanted. Also returns
/// whether the examination finished; if it did not, the findings end with a failure that names the
/// check.
fn collect(receiver: &Receiver<Finding>, options: &Options) -> Result<(Findings, bool)> {
    let mut findings = Findings::default();
    let add = |findings: &mut Findings, check: Check| {
        let written = if options.json {
            Ok(())
        } else {
            check.write(&mut anstream::stdout())
        };
        findings.checks.push(check);
        written
    };
    let mut running = "library";
    let finished = loop {
        match receiver.recv_timeout(Duration::from_secs(options.timeout.into())) {
            Ok(Finding::Check(check)) => add(&mut findings, check)?,
            Ok(Finding::Simulated) => findings.simulated = true,
            Ok(Finding::Device(device)) => findings.devices.push(device),
            Ok(Finding::Settings(settings)) => findings.settings = settings,
            Ok(Finding::Starting(name)) => running = name,
            Ok(Finding::Finished) => break true,
            Err(_) => {
                let why = format!("no answer within {} s", options.timeout);
                let fix = match running {
                    mpi::NAME => mpi::FIND_THE_SLOW_TOOL,
                    _ => driver::LOOK_AT_THE_GPU,
                };
                add(&mut findings, Check::failed(running, why, fix))?;
                break false;
            }
        }
    };
    findings.ok = findings.count(Verdict::Failed) == 0;
    Ok((findings, finished))
}

/// The thread that runs the checks.
struct Examination {
    sender: Sender<Finding>,
    device: usize,
    /// The user's `GPUMEM_TRACE`, which the doctor has taken out of its own environment.
    trace: Option<OsString>,
}

impl Examination {
    fn send(&self, finding: Finding) {
        // Nobody listens any more after a timeout.
        let _ = self.sender.send(finding);
    }

    fn report(&self, checks: impl IntoIterator<Item = Check>) {
        checks
            .into_iter()
            .for_each(|check| self.send(Finding::Check(check)));
    }

    /// Gives the value of `result`, or reports its failed check and gives `None`.
    fn unless_failed<T>(&self, result: Result<T, Check>) -> Option<T> {
        result.map_err(|check| self.report([check])).ok()
    }

    fn run(self) {
        let core = self.unless_failed(self.library());
        if core.is_some() {
            self.send(Finding::Starting("settings"));
            let hidden = self.trace.as_deref().map(|path| (TRACE, path));
            let (settings, checks) = settings::checks(hidden.as_slice());
            self.send(Finding::Settings(settings.clone()));
            self.report(checks);
            self.send(Finding::Starting(mpi::NAME));
            self.report(mpi::checks(&settings));
        }
        self.report(limits::checks());
        let machine = self.unless_failed(self.machine());
        match core.zip(machine) {
            Some((core, (driver, device))) => self.use_device(driver, core, &device),
            None => {
                let names = [
                    interception::NAME,
                    live::ALLOCATION,
                    live::TWO_PROCESSES,
                    live::DESCRIPTORS,
                ];
                let why = if core.is_some() {
                    "needs a working GPU"
                } else {
                    "needs the library"
                };
                self.report(names.map(|name| Check::new(Verdict::Skipped, name, why)));
            }
        }
        self.send(Finding::Finished);
    }

    /// Loads the core, and checks that it belongs with this command.
    fn library(&self) -> Result<Core, Check> {
        const NAME: &str = "library";
        let failed = |error: anyhow::Error| Check::failed(NAME, error, REINSTALL);
        let layout = Layout::find().map_err(failed)?;
        let core = Core::load(&layout).map_err(failed)?;
        let version = core.version().map_err(failed)?;
        let detail = format!("{version} at {}", layout.lib.join(CORE).display());
        self.report([match env!("CARGO_PKG_VERSION") {
            own if own == version => Check::ok(NAME, detail),
            own => Check::warning(
                NAME,
                format!("{detail}, but this command is {own}"),
                REINSTALL,
            ),
        }]);
        if let Err(error) = layout.library(PRELOAD) {
            self.report([Check::failed("preload", error, REINSTALL)]);
        }
        Ok(core)
    }

    /// Checks the driver and the devices. Gives the device for the live checks, with its context
    /// current.
    fn machine(&self) -> Result<(Driver, devices::Device), Check> {
        self.send(Finding::Starting("driver"));
        let driver = driver::load()?;
        let simulated = driver.has("gpumem_sim_calls");
        if simulated {
            self.send(Finding::Simulated);
        }
        self.report([driver::start(driver, simulated)?]);

        self.send(Finding::Starting("devices"));
        let failed =
            |error: anyhow::Error| Check::failed("devices", error, driver::LOOK_AT_THE_GPU);
        let devices = devices::probe(driver).map_err(failed)?;
        self.report(devices::checks(&devices));
        devices
            .iter()
            .for_each(|device| self.send(Finding::Device(device.clone())));
        let device = devices.get(self.device).ok_or_else(|| {
            let fix = format!("Give --device a number below {}.", devices.len());
            Check::failed(
                "devices",
                format!("there is no device {}", self.device),
                fix,
            )
        })?;
        driver.enter(device.ordinal).map_err(|error| {
            failed(error.context(format!("no context on device {}", self.device)))
        })?;
        Ok((driver, device.clone()))
    }

    fn use_device(&self, driver: Driver, core: Core, device: &devices::Device) {
        self.send(Finding::Starting(interception::NAME));
        self.report([interception::check(driver, core)]);
        self.send(Finding::Starting(live::ALLOCATION));
        self.report([live::allocation(driver, core)]);
        self.send(Finding::Starting(live::TWO_PROCESSES));
        self.report(live::sharing(driver, core, device));
    }
}
