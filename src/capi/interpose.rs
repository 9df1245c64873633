//! The CUDA functions that gpumem exports under their own names. The frees make hooks fire even where the
//! driver cannot be intercepted, and the query is faster than the driver's. Each returns CUDA's own code.

use std::ffi::{c_int, c_void};

use super::guard::{guard, silently};
use crate::base::error::{Error, Result};
use crate::base::trace;
use crate::driver::api::observed;
use crate::driver::{Context, sys};
use crate::interpose::{self, forward, startup};
use crate::lifecycle::free;
use crate::order::contexts;
use crate::patch::{self, Trust};

/// Runs when the library is loaded. It is here so that a link of any of these symbols includes it.
#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = {
    extern "C" fn construct() {
        trace::note_standard_error();
        let _ = std::panic::catch_unwind(startup::patch_if_loaded);
    }
    construct
};

fn code_of(result: Result<()>) -> c_int {
    match result {
        Ok(()) => sys::CUDA_SUCCESS,
        Err(Error::NoDevice(_)) => sys::CUDA_ERROR_NO_DEVICE,
        Err(error) => error.driver_code().unwrap_or(sys::CUDA_ERROR_UNKNOWN),
    }
}

/// Calls `real` within the free sequence, or by itself if gpumem cannot start. A failed free logs nothing.
#[inline(never)]
fn with_hooks(name: &str, address: usize, may_start: bool, real: impl Fn() -> c_int) -> c_int {
    if !may_start || silently(startup::start).is_err() {
        return real();
    }
    let release = || match real() {
        sys::CUDA_SUCCESS => Ok(()),
        code => Err(code),
    };
    let free = || {
        free::unless_intercepted(address, release)
            .err()
            .unwrap_or(sys::CUDA_SUCCESS)
    };
    guard(name, || Ok(free())).unwrap_or(sys::CUDA_ERROR_UNKNOWN)
}

/// Forwards to the runtime's `cudaFree`. The return address tells which runtime the caller meant.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub extern "C" fn cudaFree(ptr: *mut c_void) -> c_int {
    #[cfg(target_arch = "x86_64")]
    std::arch::naked_asm!("mov rsi, [rsp]", "jmp {}", sym runtime_free);
    #[cfg(target_arch = "aarch64")]
    std::arch::naked_asm!("mov x1, x30", "b {}", sym runtime_free);
}

extern "C" fn runtime_free(address: usize, call_site: usize) -> c_int {
    let function = silently(|| Ok(forward::runtime_free(call_site))).unwrap_or(None);
    let real = || match function {
        // SAFETY: the address is that of a runtime's `cudaFree`.
        Some(function) => unsafe {
            std::mem::transmute::<usize, extern "C" fn(usize) -> c_int>(function)(address)
        },
        None => code_of(silently(|| free_without_runtime(address))),
    };
    match patch::trusts(Trust::MEMORY) {
        true => real(),
        false => with_hooks("cudaFree", address, true, real),
    }
}

/// Frees through the driver. A linker drops the runtime from a program that uses only its `cudaFree`.
#[cold]
fn free_without_runtime(address: usize) -> Result<()> {
    startup::start()?;
    let context = contexts::current_or_primary()?;
    if Context::current()? != Some(context) {
        context.make_current()?;
    }
    if address == 0 {
        Ok(())
    } else {
        observed::cuMemFree_v2(address)
    }
}

/// Forwards to the driver's function, and runs the free hooks if the interception does not.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: usize) -> c_int {
    // Unlike the runtime, the driver must not be initialised by a free.
    let may_start =
        interpose::is_attached() || silently(|| Ok(crate::driver::is_initialized())) == Ok(true);
    with_hooks("cuMemFree", address, may_start, || {
        code_of(observed::cuMemFree_v2(address))
    })
}

/// The driver's symbol of this name takes 32 bits, which hold no device address today. Whoever
/// reaches it by name means the current function.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree(address: usize) -> c_int {
    cuMemFree_v2(address)
}

/// The driver's entry point logs each refusal, which takes far longer than the answer. So a known
/// answer for a host address is given from in front of it.
///
/// # Safety
/// As the driver's function.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuPointerGetAttribute(
    value: *mut c_void,
    name: c_int,
    address: usize,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe { query_pointer(value, name, address) }
}

/// As [`cuPointerGetAttribute`], whose address could be another library's definition of that name.
///
/// # Safety
/// As the driver's function.
#[inline(always)]
pub(super) unsafe extern "C" fn query_pointer(
    value: *mut c_void,
    name: c_int,
    address: usize,
) -> c_int {
    // SAFETY: the caller's promise.
    let ask = || unsafe {
        match interpose::recall_one(value, name, address) {
            Some(code) => Ok(code),
            None => Ok(code_of(observed::cuPointerGetAttribute(
                value, name, address,
            ))),
        }
    };
    silently(ask).unwrap_or(sys::CUDA_ERROR_UNKNOWN)
}
