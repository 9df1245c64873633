//! The driver's stream calls, loaded on first use. gpumem itself has no notion of a user's stream.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use crate::abi::{HostFn, Stream};
use crate::devices;
use crate::error::{Result, fail};
use crate::symbol::find;

pub type Code = c_int;
pub const CUDA_SUCCESS: Code = 0;
pub const CUDA_ERROR_INVALID_VALUE: Code = 1;
pub const CUDA_ERROR_NO_DEVICE: Code = 100;
pub const CUDA_ERROR_INVALID_HANDLE: Code = 400;
pub const CU_STREAM_PER_THREAD: Stream = 2 as Stream;
pub const CU_STREAM_WAIT_VALUE_GEQ: c_uint = 0;

type Context = *mut c_void;

pub struct Driver {
    get_context: unsafe extern "C" fn(*mut Context) -> Code,
    set_context: unsafe extern "C" fn(Context) -> Code,
    retain_primary: unsafe extern "C" fn(*mut Context, c_int) -> Code,
    pub query: unsafe extern "C" fn(Stream) -> Code,
    pub synchronize: unsafe extern "C" fn(Stream) -> Code,
    pub copy: unsafe extern "C" fn(*mut c_void, *const c_void, usize, Stream) -> Code,
    pub launch_host_fn: unsafe extern "C" fn(Stream, HostFn, *mut c_void) -> Code,
    pub wait_value: Option<unsafe extern "C" fn(Stream, usize, u32, c_uint) -> Code>,
}

impl Driver {
    fn load() -> Option<Self> {
        // SAFETY: each field has the signature that `cuda.h` gives its function, and the library
        // is never closed.
        unsafe {
            let library = libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW);
            if library.is_null() {
                return None;
            }
            Some(Self {
                get_context: find(library, c"cuCtxGetCurrent")?,
                set_context: find(library, c"cuCtxSetCurrent")?,
                retain_primary: find(library, c"cuDevicePrimaryCtxRetain")?,
                query: find(library, c"cuStreamQuery")?,
                synchronize: find(library, c"cuStreamSynchronize")?,
                copy: find(library, c"cuMemcpyAsync")?,
                launch_host_fn: find(library, c"cuLaunchHostFunc")?,
                wait_value: find(library, c"cuStreamWaitValue32_v2"),
            })
        }
    }

    /// The driver, with a context current. As with CUDA's runtime, a thread that has none gets
    /// the first device's.
    pub fn ready() -> Result<&'static Self> {
        static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
        if devices::global_ids()?.is_empty() {
            return Err(fail("a stream call needs a GPU, and none is visible"));
        }
        let Some(driver) = DRIVER.get_or_init(Self::load) else {
            return Err(fail("libcuda.so.1 lacks the stream calls of CUDA 12"));
        };
        let mut context = null_mut();
        // SAFETY: the results go to a local.
        unsafe {
            succeeded("cuCtxGetCurrent", (driver.get_context)(&mut context))?;
            if context.is_null() {
                succeeded(
                    "cuDevicePrimaryCtxRetain",
                    (driver.retain_primary)(&mut context, 0),
                )?;
                succeeded("cuCtxSetCurrent", (driver.set_context)(context))?;
            }
        }
        Ok(driver)
    }
}

pub fn succeeded(call: &str, code: Code) -> Result {
    if code == CUDA_SUCCESS {
        Ok(())
    } else {
        Err(fail(&format!("{call} failed with CUDA error {code}")))
    }
}
