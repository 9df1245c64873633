//! What the checks find, and how it is printed.

use std::collections::BTreeMap;
use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use serde::Serialize;

use super::devices::Device;
use crate::text::{counted, printable, wrap};

const BOLD: Style = Style::new().bold();
const INDENT: usize = 26;
const WIDTH: usize = 100 - INDENT;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// Usual, and a fault only for some uses.
    Note,
    /// gpumem works, but slower or with less.
    Warning,
    Failed,
    Skipped,
}

#[derive(Debug, Serialize)]
pub struct Check {
    name: String,
    status: Verdict,
    detail: String,
    fix: Option<String>,
}

impl Check {
    pub fn new(status: Verdict, name: &str, detail: impl Into<String>) -> Check {
        Check {
            name: name.into(),
            status,
            detail: detail.into(),
            fix: None,
        }
    }

    pub fn ok(name: &str, detail: impl Into<String>) -> Check {
        Check::new(Verdict::Ok, name, detail)
    }

    pub fn warning(name: &str, detail: impl Into<String>, fix: impl Into<String>) -> Check {
        Check::new(Verdict::Warning, name, detail).fix(fix)
    }

    pub fn failed(name: &str, why: impl std::fmt::Display, fix: impl Into<String>) -> Check {
        Check::new(Verdict::Failed, name, format!("{why:#}")).fix(fix)
    }

    pub fn fix(self, fix: impl Into<String>) -> Check {
        Check {
            fix: Some(fix.into()),
            ..self
        }
    }

    pub fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let (word, colour) = match self.status {
            Verdict::Ok => ("ok", AnsiColor::Green.on_default()),
            Verdict::Note => ("note", AnsiColor::Cyan.on_default()),
            Verdict::Warning => ("warning", AnsiColor::Yellow.on_default().bold()),
            Verdict::Failed => ("FAILED", AnsiColor::Red.on_default().bold()),
            Verdict::Skipped => ("skipped", Style::new().dimmed()),
        };
        let next_line = format!("\n{:INDENT$}", "");
        write!(
            out,
            "{colour}{word:<8}{colour:#} {:<16} {}",
            self.name,
            wrap(&self.detail, WIDTH).join(&next_line)
        )?;
        if let Some(fix) = &self.fix {
            write!(
                out,
                "{next_line}{BOLD}Fix:{BOLD:#} {}",
                wrap(fix, WIDTH - 5).join(&format!("{next_line}     "))
            )?;
        }
        writeln!(out)
    }
}

pub enum Finding {
    Check(Check),
    Simulated,
    Device(Device),
    Settings(BTreeMap<String, String>),
    /// What runs next, to be named if it never ends.
    Starting(&'static str),
    Finished,
}

/// The shape of `--json`.
#[derive(Debug, Default, Serialize)]
pub struct Findings {
    pub ok: bool,
    pub simulated: bool,
    pub checks: Vec<Check>,
    pub devices: Vec<Device>,
    pub settings: BTreeMap<String, String>,
}

impl Findings {
    pub fn count(&self, status: Verdict) -> u64 {
        self.checks
            .iter()
            .filter(|check| check.status == status)
            .count() as u64
    }

    /// What follows the checks, which are printed as they come.
    pub fn write_rest(&self, out: &mut impl Write) -> io::Result<()> {
        if self.devices.len() > 1 {
            self.write_peers(out)?;
        }
        if !self.settings.is_empty() {
            writeln!(out, "\n{BOLD}Settings in effect{BOLD:#}")?;
        }
        for (name, value) in &self.settings {
            // The doctor has taken the trace's name out of its own environment.
            let is_hidden = name == super::TRACE && !value.is_empty();
            let origin = match super::settings::computed_default(name) {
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
