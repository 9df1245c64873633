//! MPICH's own buffers.

use std::ffi::{c_int, c_void};

use crate::error::{check, mpl_call};
use crate::gpumem;

macro_rules! forward {
    ($($name:ident($($argument:ident: $type:ty),*) => $target:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: gpumem's function has the same contract, and checks its arguments.
            mpl_call(|| check(unsafe { gpumem::$target($($argument),*) }))
        }
    )*};
}

forward! {
    MPL_gpu_malloc(ptr: *mut *mut c_void, size: usize, device: c_int) => gpumem_device_alloc;
    MPL_gpu_free(ptr: *mut c_void) => gpumem_device_free;
    MPL_gpu_malloc_host(ptr: *mut *mut c_void, size: usize) => gpumem_host_alloc;
    MPL_gpu_free_host(ptr: *mut c_void) => gpumem_host_free;
    MPL_gpu_register_host(ptr: *const c_void, size: usize) => gpumem_host_register;
    MPL_gpu_unregister_host(ptr: *const c_void) => gpumem_host_unregister;
}
