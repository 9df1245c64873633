//! The functions of `gpumem.h` about the library itself: its version, errors, settings and state.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::status::{gpumem_status_t, status};
use crate::base::config;
use crate::base::error::{Error, Result};
use crate::capi::guard::{self, non_null, silently};
use crate::interpose::{forward, mpich_cache, startup};
use crate::patch::{self, Trust};

/// Returns gpumem's version as a static string, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Returns the cause of this thread's last failure, or "". The text lasts until the thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_last_error() -> *const c_char {
    guard::last_error()
}

/// Writes a line to gpumem's log, at level 1 (error), 2 (warning), 3 (info) or 4 (debug).
/// An error also becomes `gpumem_last_error`. The function makes no CUDA call.
///
/// # Safety
/// `text` is NULL or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_log(level: c_int, text: *const c_char) {
    let _ = guard::guard("gpumem_log", || {
        non_null(text, "text")?;
        // SAFETY: the caller's promise.
        let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
        config::settings();
        match level {
            ..=1 => {
                log::error!("{text}");
                guard::set_last_error(&text);
            }
            2 => log::warn!("{text}"),
            3 => log::info!("{text}"),
            _ => log::debug!("{text}"),
        }
        Ok(())
    });
}

/// Copies the text from `make` to the caller, and fails with `Error::Limit` if it had to be cut.
///
/// # Safety
/// `destination` is NULL or has room for `capacity` bytes.
pub(super) unsafe fn give_text(
    destination: *mut c_char,
    capacity: usize,
    make: impl FnOnce() -> Result<String>,
) -> Result<()> {
    non_null(destination, "text")?;
    let text = make()?;
    if capacity > 0 {
        // SAFETY: the caller's promise.
        unsafe { guard::copy_text(&text, destination, capacity) };
    }
    if text.len() >= capacity {
        return Err(Error::Limit(format!(
            "the text needs {} bytes, and there is room for {capacity}",
            text.len() + 1
        )));
    }
    Ok(())
}

/// Writes a line `NAME=value` for each setting in effect; an unset one has an empty value.
/// Text that does not fit is cut, with `GPUMEM_ERR_LIMIT`.
///
/// # Safety
/// `text` has room for `capacity` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_describe_settings(
    text: *mut c_char,
    capacity: usize,
) -> gpumem_status_t {
    // SAFETY: the caller's promise.
    status("gpumem_describe_settings", || unsafe {
        give_text(text, capacity, || Ok(config::settings().describe()))
    })
}

/// Returns 1 if the program's calls to `ncclMemAlloc` reach gpumem, and 0 if another library comes first,
/// which `gpumem_last_error` then names.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_serves_nccl() -> c_int {
    answer(|| forward::rival_nccl().map(|library| format!("ncclMemAlloc comes from {library}")))
}

/// Starts gpumem, and returns 1 if it intercepts the driver. After a 0, `gpumem_last_error` says why not.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_is_intercepting() -> c_int {
    answer(|| match startup::start() {
        Ok(()) => (!patch::verify(Trust::REUSE)).then(patch::why_distrusted),
        Err(error) => Some(error.to_string()),
    })
}

fn answer(why_not: impl FnOnce() -> Option<String>) -> c_int {
    let why_not = silently(|| Ok(why_not())).unwrap_or_else(|error| Some(error.to_string()));
    why_not
        .inspect(|why| guard::set_last_error(why))
        .is_none()
        .into()
}

/// Only `libgpumem-preload.so` calls this. It applies the preload's defaults, and intercepts the driver if
/// that is loaded. It makes no CUDA call.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_preload() {
    crate::base::program::note_preload();
    let query = crate::capi::interpose::query_pointer as *const () as usize;
    let _ = std::panic::catch_unwind(|| startup::patch_for_preload(query));
}

/// Only `libgpumem-preload.so` calls this. It returns what the code at `reader` should find in the variable
/// `MPIR_CVAR_CH4_IPC_GPU_HANDLE_CACHE`, or NULL to leave that as it is. It makes no CUDA call.
///
/// # Safety
/// `reader` is a return address on this thread's stack.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_preload_mpich_cache(reader: *const c_void) -> *const c_char {
    let value = silently(|| Ok(mpich_cache::value_for(reader as usize)));
    value.ok().flatten().map_or(std::ptr::null(), CStr::as_ptr)
}
