//! gpumem's own calls to `libcuda`, as safe functions and as handles that undo themselves when dropped.
//!
//! The driver is loaded on first use and called by exact symbol name (`loader.rs`), so one binary serves CUDA
//! 12 and 13, and loads where there is no CUDA. An entry point that the driver lacks is an error at its call.
//! The interception passes over these calls, unless they are declared `observed`.
//!
//! Addresses on the device are plain `usize`s. Nothing here updates the registry: that is the caller's job.

pub mod api;
pub mod context;
pub mod copy;
pub mod device;
pub mod devices;
pub mod graph;
mod handles;
pub mod kernel;
pub mod loader;
pub mod nvml;
pub mod pointer;
pub mod pool;
pub mod sharing;
pub mod stream;
pub mod vmm;

use std::ffi::{CStr, c_char};

pub use gpumem_cuda_types as sys;
pub use handles::{Context, Device, Pool, StreamRef};

use crate::base::error::{DRIVER_CODE_NAMES, Result};
use crate::base::symbols::Library;
use loader::{entry_points, output};

/// The size of the pages in which the driver takes device memory. Small `cuMemAlloc` buffers share one, and
/// no device has a finer granularity of VMM memory.
pub const PAGE: usize = 2 << 20;
/// The largest allocation that shares a page with others.
pub const LARGEST_SMALL: usize = PAGE / 2;

entry_points! { unobserved;
    fn cuDriverGetVersion(version: &mut i32);
    fn cuGetErrorName(code: i32, name: &mut usize);
    unsafe fn cuGetProcAddress_v2(name: *const c_char, address: &mut usize, version: i32, flags: u64, status: Option<&mut i32>);
}

pub fn init() -> Result<()> {
    api::cuInit(0)
}

/// Whether anybody has called `cuInit`. Asking does not initialise the driver.
pub fn is_initialized() -> bool {
    !Device::count()
        .is_err_and(|error| error.driver_code() == Some(sys::CUDA_ERROR_NOT_INITIALIZED))
}

/// The driver's CUDA version: 12040 for CUDA 12.4.
pub fn version() -> Result<i32> {
    output(cuDriverGetVersion)
}

/// The address that a CUDA 12.0 runtime is given for `name`.
pub fn address_for_runtime(name: &CStr) -> Result<usize> {
    // SAFETY: the name is a C string.
    output(|address| unsafe { cuGetProcAddress_v2(name.as_ptr(), address, 12000, 0, None) })
}

/// Loads the driver and looks up all that gpumem calls, so that nothing needs the loader later.
pub fn load() -> Result<Library> {
    let driver = loader::library()?;
    loader::resolve_all(driver);
    DRIVER_CODE_NAMES.get_or_init(|| name_of_code);
    Ok(driver)
}

fn name_of_code(code: i32) -> Option<String> {
    let name = output(|name| cuGetErrorName(code, name)).ok()?;
    if name == 0 {
        return None;
    }
    // SAFETY: the driver gave the address of a static C string.
    let name = unsafe { CStr::from_ptr(name as *const c_char) };
    Some(name.to_string_lossy().into_owned())
}
