//! The outcome of one check, and how it is printed.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use serde::Serialize;

use crate::text::wrap;

/// The fix for a broken installation.
pub const REINSTALL: &str =
    "Install gpumem again, so that the command and its libraries come from one build.";
pub const BOLD: Style = Style::new().bold();
const INDENT: usize = 26;
const WIDTH: usize = 100 - INDENT;

/// How a check ended. Only `Failed` makes the doctor's exit status a failure.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    /// The finding is usual, and a fault only for some uses.
    Note,
    /// gpumem works, but slower or with less.
    Warning,
    Failed,
    Skipped,
}

/// What one check found, and what the user can do about it. The fields are part of `--json`.
#[derive(Debug, Serialize)]
pub struct Check {
    name: String,
    pub status: Verdict,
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

    /// Makes a failed check. If `why` is an error, its causes are printed too.
    pub fn failed(name: &str, why: impl std::fmt::Display, fix: impl Into<String>) -> Check {
        Check::new(Verdict::Failed, name, format!("{why:#}")).fix(fix)
    }

    /// Adds advice on what to do.
    pub fn fix(self, fix: impl Into<String>) -> Check {
        Check {
            fix: Some(fix.into()),
            ..self
        }
    }

    /// Prints the check as a row, with its detail and its fix wrapped.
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
