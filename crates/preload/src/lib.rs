//! `libgpumem-preload.so`: tells the core when the driver arrives. All state is in the core.
//!
//! A program with a static runtime never calls gpumem, and loading the driver ourselves would slow every
//! shell and launcher. So the three ways in are watched instead: linked by the program (the constructor),
//! opened by a runtime (`dlopen`), and linked by a plug-in (`cuInit`).
//!
//! The library needs glibc's loader, and does not watch `dlmopen` or a driver's path with `$ORIGIN` in it.

mod environment;
mod next;
mod search;

use std::ffi::{CStr, CString, c_char, c_int, c_uint, c_void};

use gpumem_cuda_types::CUDA_ERROR_NO_DEVICE;
use next::{Dlopen, real_dlopen};

unsafe extern "C" {
    safe fn gpumem_preload();
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        gpumem_preload();
    }
    construct
};

/// Intercepts a load of the driver, and then jumps to the real `dlopen`. A call would not do, since the real
/// one reads its return address to search the caller's run path.
///
/// # Safety
/// As `dlopen`.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub unsafe extern "C" fn dlopen(name: *const c_char, flags: c_int) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!(
        "mov rdx, [rsp]", "push rdi", "push rsi", "push rdx", "call {}",
        "pop rdx", "pop rsi", "pop rdi", "jmp rax",
        sym before_dlopen,
    );
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!(
        "stp x0, x1, [sp, #-32]!", "str x30, [sp, #16]", "mov x2, x30", "bl {}", "mov x16, x0",
        "ldr x30, [sp, #16]", "ldp x0, x1, [sp], #32", "br x16",
        sym before_dlopen,
    );
}

/// Loads the driver and has it intercepted, if `name` asks for it. Gives the real `dlopen` in any case.
unsafe extern "C" fn before_dlopen(name: *const c_char, flags: c_int, caller: usize) -> Dlopen {
    if !name.is_null() && flags & libc::RTLD_NOLOAD == 0 {
        // SAFETY: the caller gave `dlopen` a C string.
        let name = unsafe { CStr::from_ptr(name) };
        if names_the_driver(name) && load_for(caller, name, flags) {
            gpumem_preload();
        }
    }
    real_dlopen()
}

fn names_the_driver(path: &CStr) -> bool {
    let file = path.to_bytes().rsplit(|&byte| byte == b'/').next();
    file.is_some_and(|file| file.starts_with(b"libcuda.so"))
}

/// Loads, for good, the file that `name` means to the code at `caller`.
fn load_for(caller: usize, name: &CStr, flags: c_int) -> bool {
    // SAFETY: the name is a C string, and the program asked for this library with these flags.
    let open = |name: &CStr, flags| unsafe { !real_dlopen()(name.as_ptr(), flags).is_null() };
    let text = name.to_bytes();
    if text.contains(&b'/') {
        // `$ORIGIN` would be our folder.
        return !text.contains(&b'$') && open(name, flags);
    }
    let in_folder = |folder: &Vec<u8>| {
        CString::new([folder, &b"/"[..], text].concat()).is_ok_and(|path| open(&path, flags))
    };
    open(name, flags | libc::RTLD_NOLOAD)
        || search::folders_first_for(caller).iter().any(in_folder)
        || open(name, flags)
}

/// Turns off AddressSanitizer's check that no library comes before its own. The check guards against a
/// replaced `malloc`, and gpumem replaces none.
#[unsafe(no_mangle)]
pub extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

/// Hides gpumem's C library calls from ThreadSanitizer, which cannot see its locks and would report races.
#[unsafe(no_mangle)]
pub extern "C" fn __tsan_default_suppressions() -> *const c_char {
    c"called_from_lib:libgpumem.so\n".as_ptr()
}

/// Has the driver intercepted, and calls its `cuInit`. `exports.txt` hides this function from `dlsym`, so
/// only linked calls reach it.
#[unsafe(no_mangle)]
pub extern "C" fn cuInit(flags: c_uint) -> c_int {
    // SAFETY: the names are C strings, and the symbol is a `cuInit`.
    unsafe {
        // A weak reference also arrives here, from a program that has no driver to go on with.
        let driver = real_dlopen()(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        // Another preloaded library may stand before the driver, which a plug-in keeps out of sight.
        let mut init = libc::dlsym(libc::RTLD_NEXT, c"cuInit".as_ptr());
        if init.is_null() && !driver.is_null() {
            init = libc::dlsym(driver, c"cuInit".as_ptr());
        }
        if init.is_null() {
            libc::dlerror();
            return CUDA_ERROR_NO_DEVICE;
        }
        gpumem_preload();
        std::mem::transmute::<*mut c_void, extern "C" fn(c_uint) -> c_int>(init)(flags)
    }
}
