//! The only code that calls `libcuda`. Addresses on the device are plain `usize`s.

pub mod context;
pub mod copy;
pub mod device;
pub mod kernel;
pub mod loader;
pub mod nvml;
pub mod pointer;
pub mod pool;
pub mod program;
pub mod sharing;
pub mod stream;
pub mod sys;
pub mod vmm;

use std::ffi::{CStr, c_char};

pub use context::Context;
pub use device::Device;

use crate::error::Result;
use loader::{entry_points, output};

entry_points! { unobserved;
    fn cuInit(flags: u32);
    fn cuDriverGetVersion(version: &mut i32);
    fn cuGetErrorName(code: i32, name: &mut usize);
    unsafe fn cuGetProcAddress_v2(name: *const c_char, address: &mut usize, version: i32, flags: u64, status: Option<&mut i32>);
}

pub fn init() -> Result<()> {
    cuInit(0)
}

/// Whether anybody has called `cuInit`; does not call it.
pub fn is_initialized() -> bool {
    !Device::count()
        .is_err_and(|error| error.driver_code() == Some(sys::CUDA_ERROR_NOT_INITIALIZED))
}

/// 12040 for CUDA 12.4.
pub fn version() -> Result<i32> {
    output(cuDriverGetVersion)
}

/// The address that a CUDA 12.0 runtime is given for `name`.
pub fn address_for_runtime(name: &CStr) -> Result<usize> {
    // SAFETY: the name is a C string.
    output(|address| unsafe { cuGetProcAddress_v2(name.as_ptr(), address, 12000, 0, None) })
}

pub fn describe_code(code: i32) -> String {
    match output(|name| cuGetErrorName(code, name)) {
        Ok(name) if name != 0 => {
            // SAFETY: the driver gave the address of a static C string.
            let name = unsafe { CStr::from_ptr(name as *const c_char) };
            format!("{} ({code})", name.to_string_lossy())
        }
        _ => format!("CUDA error {code}"),
    }
}
