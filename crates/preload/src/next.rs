//! Finds the `dlopen` that comes after this library's, beside tools that wrap the loader's functions.
//!
//! A wrapper of `dlsym` or `dlvsym` may call `dlopen` itself, and a search through it starts at that tool.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::mem::transmute;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};

use libc::RTLD_NEXT;

pub type Dlopen = unsafe extern "C" fn(*const c_char, c_int) -> *mut c_void;
type Dlsym = unsafe extern "C" fn(*mut c_void, *const c_char) -> *mut c_void;

/// The version of the loader's functions that every glibc for this architecture has.
const OLDEST_VERSION: &CStr = match cfg!(target_arch = "aarch64") {
    true => c"GLIBC_2.17",
    false => c"GLIBC_2.2.5",
};

pub fn real_dlopen() -> Dlopen {
    static REAL: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());
    if REAL.load(Relaxed).is_null() {
        REAL.store(find_dlopen(), Relaxed);
    }
    // SAFETY: the C library comes after a preloaded one, and this is its function's signature.
    unsafe { transmute::<*mut c_void, Dlopen>(REAL.load(Relaxed)) }
}

fn find_dlopen() -> *mut c_void {
    static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
    // A second search comes from a wrapper of `dlvsym`, or from another thread.
    let dlsym: Dlsym = match HAS_BEGUN.swap(true, Relaxed) {
        true => libc::dlsym,
        // SAFETY: this is that function's signature.
        false => unsafe { transmute::<*mut c_void, Dlsym>(from_c_library(c"dlsym")) },
    };
    // SAFETY: the name is a C string.
    let next = unsafe { dlsym(RTLD_NEXT, c"dlopen".as_ptr()) };
    match library_of(next) == library_of(find_dlopen as *const c_void) {
        true => from_c_library(c"dlopen"),
        false => next,
    }
}

/// Looks `name` up by its version, which passes over other libraries' wrappers.
fn from_c_library(name: &CStr) -> *mut c_void {
    // SAFETY: both names are C strings.
    unsafe { libc::dlvsym(RTLD_NEXT, name.as_ptr(), OLDEST_VERSION.as_ptr()) }
}

fn library_of(code: *const c_void) -> *mut c_void {
    // SAFETY: all-zero is a valid `Dl_info`.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(code, &mut info);
        info.dli_fbase
    }
}
