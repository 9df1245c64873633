//! The driver's calls for streams and pools, which gpumem's C API lacks. The driver is loaded on first use.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;
use std::sync::OnceLock;

use gpumem_cuda_types::{CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, CUDA_SUCCESS};

use crate::abi::{HostFn, Stream};
use crate::devices;
use crate::error::{Result, fail};
use crate::symbol::find;

pub type Code = c_int;
type Context = *mut c_void;

pub struct Driver {
    get_context_id: unsafe extern "C" fn(Context, *mut u64) -> Code,
    get_device: unsafe extern "C" fn(*mut c_int) -> Code,
    set_context: unsafe extern "C" fn(Context) -> Code,
    retain_primary: unsafe extern "C" fn(*mut Context, c_int) -> Code,
    pointer_attribute: unsafe extern "C" fn(*mut usize, c_int, *const c_void) -> Code,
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
                get_context_id: find(library, c"cuCtxGetId")?,
                get_device: find(library, c"cuCtxGetDevice")?,
                set_context: find(library, c"cuCtxSetCurrent")?,
                retain_primary: find(library, c"cuDevicePrimaryCtxRetain")?,
                pointer_attribute: find(library, c"cuPointerGetAttribute")?,
                query: find(library, c"cuStreamQuery")?,
                synchronize: find(library, c"cuStreamSynchronize")?,
                copy: find(library, c"cuMemcpyAsync")?,
                launch_host_fn: find(library, c"cuLaunchHostFunc")?,
                wait_value: find(library, c"cuStreamWaitValue32_v2"),
            })
        }
    }

    fn loaded() -> Option<&'static Self> {
        static DRIVER: OnceLock<Option<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Self::load).as_ref()
    }

    /// Gives the driver, with a context current. As with CUDA's runtime, a thread that has no context gets
    /// the first device's, and one whose device was reset gets that device's again.
    pub fn ready() -> Result<&'static Self> {
        if devices::global_ids()?.is_empty() {
            return Err(fail("a stream call needs a GPU, and none is visible"));
        }
        let Some(driver) = Self::loaded() else {
            return Err(fail("libcuda.so.1 lacks the stream calls of CUDA 12"));
        };
        let (mut context, mut device) = (null_mut(), 0);
        // SAFETY: the results go to locals.
        unsafe {
            if (driver.get_context_id)(null_mut(), &mut 0) != CUDA_SUCCESS {
                // With no context at all this fails, and leaves the first device.
                (driver.get_device)(&mut device);
                succeeded(
                    "cuDevicePrimaryCtxRetain",
                    (driver.retain_primary)(&mut context, device),
                )?;
                succeeded("cuCtxSetCurrent", (driver.set_context)(context))?;
            }
        }
        Ok(driver)
    }
}

/// Whether `ptr` lies in memory from a stream-ordered pool.
pub fn is_pooled(ptr: *const c_void) -> bool {
    let mut pool = 0;
    if let Some(driver) = Driver::loaded() {
        // SAFETY: the result goes to a local of a pool handle's size. A failure leaves it 0.
        unsafe { (driver.pointer_attribute)(&mut pool, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, ptr) };
    }
    pool != 0
}

pub fn succeeded(call: &str, code: Code) -> Result {
    if code == CUDA_SUCCESS {
        Ok(())
    } else {
        Err(fail(&format!("{call} failed with CUDA error {code}")))
    }
}
