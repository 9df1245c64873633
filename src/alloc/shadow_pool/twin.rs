//! The host side of an object.

use crate::base::error::{Error, Result};

/// Zeroed host memory that only the program reads and writes.
#[derive(Debug)]
pub struct Twin(usize);

impl Twin {
    pub fn new(size: usize) -> Result<Twin> {
        // Unlike a `Vec`, this reports a size that cannot be had, and does not abort.
        // SAFETY: `calloc` accepts any size.
        match unsafe { libc::calloc(1, size) } as usize {
            0 => Err(Error::OutOfMemory(format!(
                "out of host memory for a twin of {size} bytes"
            ))),
            address => Ok(Twin(address)),
        }
    }

    pub fn address(&self) -> usize {
        self.0
    }
}

impl Drop for Twin {
    fn drop(&mut self) {
        // SAFETY: the address came from `calloc`, and is freed only here.
        unsafe { libc::free(self.0 as *mut libc::c_void) };
    }
}
