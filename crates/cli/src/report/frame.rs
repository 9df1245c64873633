//! One call in a stack, as far as it could be resolved.

use serde::Serialize;

use super::libraries::{Role, file_name};
use crate::format::PythonFrame;

/// One call in a stack. The fields that are not skipped are part of `--json`.
#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Frame {
    pub file: Option<String>,
    pub line: Option<u32>,
    pub function: Option<String>,
    /// The file name of the program or library; `None` for a Python frame.
    pub binary: Option<String>,
    /// The return address in the binary, if no line is known.
    pub offset: Option<u64>,
    #[serde(skip)]
    pub role: Role,
}

impl Frame {
    /// Makes the frame of a Python call.
    pub fn python(frame: PythonFrame, role: Role) -> Frame {
        Frame {
            file: Some(frame.file),
            line: Some(frame.line),
            function: Some(frame.function),
            role,
            ..Frame::default()
        }
    }

    pub fn is_python(&self) -> bool {
        self.binary.is_none()
    }

    /// Gives the short name of the call's place, such as "solver.c:42" or "libsolver.so+0x1a2b".
    pub fn place(&self) -> String {
        self.place_with(file_name)
    }

    fn place_with(&self, shorten: fn(&str) -> &str) -> String {
        let binary = self.binary.as_deref().unwrap_or_default();
        match self.file.as_deref().zip(self.line) {
            Some((file, line)) => format!("{}:{line}", shorten(file)),
            None => format!("{binary}+{:#x}", self.offset.unwrap_or(0)),
        }
    }

    /// Gives the whole path and the function, such as "/src/solver.c:42 in step".
    pub fn in_full(&self) -> String {
        let place = self.place_with(|path| path);
        match &self.function {
            Some(function) => format!("{place} in {function}"),
            None => place,
        }
    }
}
