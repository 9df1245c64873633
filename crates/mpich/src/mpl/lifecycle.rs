//! MPL's initialisation and finalisation, and the registration of its free hook.

use std::ffi::{CStr, c_int};
use std::io::{Write, stdout};

use crate::abi::{FreeHook, MPL_GPU_TYPE_CUDA};
use crate::error::{Result, mpl_call, null_argument, required};
use crate::gpumem::{self, Level, gpumem_version};
use crate::{devices, frees, libmpi, series};

pub fn init(debug_summary: c_int) -> Result {
    // SAFETY: the version is a constant C string.
    let version = unsafe { CStr::from_ptr(gpumem_version()) }.to_string_lossy();
    let summary = format!(
        "MPICH {} runs on gpumem {version}; visible devices: {}",
        series::current().name,
        devices::global_ids()?.len()
    );
    gpumem::log(Level::Info, &summary);
    if debug_summary != 0 {
        // A closed stdout is no reason to fail MPI_Init.
        let _ = writeln!(stdout(), "{summary}");
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn MPL_gpu_finalize() -> c_int {
    mpl_call(|| {
        frees::forget_all();
        libmpi::finalize();
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_query_support(kind: *mut c_int) -> c_int {
    mpl_call(|| {
        // SAFETY: the caller's contract.
        *unsafe { required(kind, "MPL_gpu_query_support: type") }? = MPL_GPU_TYPE_CUDA;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn MPL_gpu_free_hook_register(hook: Option<FreeHook>) -> c_int {
    mpl_call(|| {
        hook.map(frees::add_hook)
            .ok_or_else(|| null_argument("MPL_gpu_free_hook_register: free_hook"))
    })
}
