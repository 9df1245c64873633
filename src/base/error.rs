//! The one error type. Its text names the cause; `capi` turns it into each interface's code.

use std::sync::OnceLock;

use gpumem_cuda_types as sys;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    InvalidArgument(String),
    #[error("{0}")]
    OutOfMemory(String),
    #[error("{0}")]
    NoDevice(String),
    #[error("{call} failed with {}", describe_code(*code))]
    Driver { call: &'static str, code: i32 },
    #[error("{0}")]
    Unsupported(String),
    #[error("the IPC handle is stale: its buffer has been freed or remapped")]
    StaleHandle,
    #[error("{0}")]
    Peer(String),
    #[error("{0}")]
    Limit(String),
    #[error("{what}: {}", std::io::Error::from(*errno))]
    System {
        what: &'static str,
        errno: rustix::io::Errno,
    },
    #[error("internal error: {0}")]
    Internal(String),
}

/// The function that names a driver's error code. The driver layer sets it when the driver is loaded.
pub static DRIVER_CODE_NAMES: OnceLock<fn(i32) -> Option<String>> = OnceLock::new();

fn describe_code(code: i32) -> String {
    match DRIVER_CODE_NAMES.get().and_then(|name_of| name_of(code)) {
        Some(name) => format!("{name} ({code})"),
        None => format!("CUDA error {code}"),
    }
}

impl Error {
    pub fn driver_code(&self) -> Option<i32> {
        match self {
            Error::Driver { code, .. } => Some(*code),
            _ => None,
        }
    }

    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Error::OutOfMemory(_))
            || self.driver_code() == Some(sys::CUDA_ERROR_OUT_OF_MEMORY)
    }

    /// Gives a function for `map_err` that turns a system call's errno into an error about `what`.
    pub fn system(what: &'static str) -> impl Fn(rustix::io::Errno) -> Error {
        move |errno| Error::System { what, errno }
    }
}

/// An [`Error::InvalidArgument`] with `format!`'s arguments.
macro_rules! invalid {
    ($($text:tt)*) => { $crate::base::error::Error::InvalidArgument(format!($($text)*)) };
}
pub(crate) use invalid;

/// Runs `attempt`, and once more if it fails. This is for a step whose failure would lose something for good.
pub fn retry_once<T>(mut attempt: impl FnMut() -> Result<T>) -> Result<T> {
    attempt().or_else(|_| attempt())
}
