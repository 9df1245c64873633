//! Gives stock MPICH the setting that turns its handle cache off.
//!
//! The word for "off" depends on MPICH's version, and the wrong one fails `MPI_Init`. A library that
//! is opened late, as mpi4py's is, shows itself no sooner than when it reads the variable.

use std::ffi::{CStr, c_char, c_void};

const HANDLE_CACHE: &CStr = c"MPIR_CVAR_CH4_IPC_GPU_HANDLE_CACHE";

unsafe extern "C" {
    fn gpumem_preload_mpich_cache(reader: *const c_void) -> *const c_char;
    /// This function reaches the C library's own look-up with no `dlsym`, which an allocator that is reading
    /// its settings could not survive.
    fn secure_getenv(name: *const c_char) -> *const c_char;
}

/// As the C library's `getenv`, but answers MPICH about its handle cache. The return address shows who asks.
///
/// # Safety
/// As `getenv`.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub unsafe extern "C" fn getenv(name: *const c_char) -> *mut c_char {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("mov rsi, [rsp]", "jmp {}", sym read);
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("mov x1, x30", "b {}", sym read);
}

unsafe extern "C" fn read(name: *const c_char, reader: *const c_void) -> *const c_char {
    // SAFETY: the caller gave `getenv` a C string, and `reader` is its return address.
    unsafe {
        if CStr::from_ptr(name) == HANDLE_CACHE
            && let value = gpumem_preload_mpich_cache(reader)
            && !value.is_null()
        {
            return value;
        }
        secure_getenv(name)
    }
}
