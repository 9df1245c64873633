//! The one error type. Its text names the cause; `capi` turns it into each interface's code.

use crate::driver::{self, sys};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    InvalidArgument(String),
    #[error("{0}")]
    OutOfMemory(String),
    #[error("{0}")]
    NoDevice(String),
    #[error("{call} failed with {}", driver::describe_code(*code))]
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

    /// For `map_err` on a system call.
    pub fn system(what: &'static str) -> impl Fn(rustix::io::Errno) -> Error {
        move |errno| Error::System { what, errno }
    }
}

/// An [`Error::InvalidArgument`] with `format!`'s arguments.
macro_rules! invalid {
    ($($text:tt)*) => { $crate::error::Error::InvalidArgument(format!($($text)*)) };
}
pub(crate) use invalid;
