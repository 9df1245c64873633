//! Symbols that are looked up at run time, so that the adapters link neither CUDA nor MPICH.

use std::ffi::{CStr, c_void};

/// Finds `name` in `library`, a handle from `dlopen` or `RTLD_DEFAULT`.
///
/// # Safety
/// `T` is a pointer to the symbol's true type.
pub unsafe fn find<T>(library: *mut c_void, name: &CStr) -> Option<T> {
    const { assert!(size_of::<T>() == size_of::<*mut c_void>()) };
    // SAFETY: the handle and the name are valid.
    let address = unsafe { libc::dlsym(library, name.as_ptr()) };
    // SAFETY: the caller's contract.
    (!address.is_null()).then(|| unsafe { std::mem::transmute_copy(&address) })
}
