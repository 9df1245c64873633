//! All that the doctor has found, and how the part after the checks is printed.

use std::collections::BTreeMap;
use std::io::{self, Write};

use serde::Serialize;

use super::check::{BOLD, Check, Verdict};
use super::devices::Device;
use super::settings::{TRACE, computed_default};
use crate::text::{counted, printable};

/// A message from the thread that runs the checks.
pub enum Finding {
    Check(Check),
    Simulated,
    Device(Device),
    Settings(BTreeMap<String, String>),
    /// The name of the check that runs next, which is reported if it never ends.
    Starting(&'static str),
    Finished,
}

/// All that the doctor has found. This is also the shape of `--json`.
#[derive(Debug, Default, Serialize)]
pub struct Findings {
    pub ok: bool,
    pub simulated: bool,
    pub checks: Vec<Check>,
    pub devices: Vec<Device>,
    pub settings: BTreeMap<String, String>,
}

impl Findings {
    /// Counts the checks that ended with `status`.
    pub fn count(&self, status: Verdict) -> u64 {
        self.checks
            .iter()
            .filter(|check| check.status == status)
            .count() as u64
    }

    /// Prints what follows the checks: the table of peer access, the settings, and the totals.
    pub fn write_rest(&self, out: &mut impl Write) -> io::Result<()> {
        if self.devices.len() > 1 {
            self.write_peers(out)?;
        }
        if !self.settings.is_empty() {
            writeln!(out, "\n{BOLD}Settings in effect{BOLD:#}")?;
        }
        for (name, value) in &self.settings {
            // The doctor has taken the trace's name out of its own environment.
            let is_hidden = name == TRACE && !value.is_empty();
            let origin = match computed_default(name) {
                _ if is_hidden || std::env::var_os(name).is_some() => "  (set)".into(),
                Some(default) => format!("  ({default})"),
                None if value.is_empty() => "  (unset)".into(),
                None => String::new(),
            };
            writeln!(out, "  {}={}{origin}", printable(name), printable(value))?;
        }
        let (failures, warnings) = (self.count(Verdict::Failed), self.count(Verdict::Warning));
        let on = if self.simulated {
            ", on the simulator"
        } else {
            ""
        };
        writeln!(
            out,
            "\n{BOLD}{}, {}{on}.{BOLD:#}",
            counted(failures, "failure"),
            counted(warnings, "warning")
        )
    }

    fn write_peers(&self, out: &mut impl Write) -> io::Result<()> {
        write!(
            out,
            "\n{BOLD}Peer access{BOLD:#}, from each row's device to each column's\n    "
        )?;
        for device in &self.devices {
            write!(out, "{:>5}", device.ordinal)?;
        }
        for from in &self.devices {
            write!(out, "\n{:>4}", from.ordinal)?;
            for to in &self.devices {
                let answer = match from.peers.contains(&to.ordinal) {
                    true => "yes",
                    false if from.ordinal == to.ordinal => "-",
                    false => "no",
                };
                write!(out, "{answer:>5}")?;
            }
        }
        writeln!(out)
    }
}
