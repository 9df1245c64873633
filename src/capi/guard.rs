//! What every exported function goes through: no panic escapes, and each failure is logged once.

use std::cell::UnsafeCell;
use std::ffi::c_char;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::base::config;
use crate::base::error::{Error, Result, invalid};

const ERROR_CAPACITY: usize = 512;

thread_local! {
    // The buffer has no destructor, so it still works in a static destructor, after the thread's have run.
    static LAST_ERROR: UnsafeCell<[u8; ERROR_CAPACITY]> = const { UnsafeCell::new([0; ERROR_CAPACITY]) };
}

/// Runs `body` for the exported function `name`. A panic becomes an error, and an error is logged and kept as
/// the thread's last error.
#[inline(always)]
pub fn guard<T>(name: &str, body: impl FnOnce() -> Result<T>) -> Result<T> {
    silently(body).inspect_err(|error| report(name, error))
}

/// As [`guard`], but logs nothing, for a function whose error is an ordinary answer.
#[inline(always)]
pub fn silently<T>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    // A copy of an unboxed result would read more than a success has written, which stalls the core.
    match catch_unwind(AssertUnwindSafe(|| body().map_err(Box::new))) {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(error)) => Err(*error),
        Err(panic) => Err(from_panic(panic)),
    }
}

#[cold]
fn from_panic(panic: Box<dyn std::any::Any + Send>) -> Error {
    let text = panic.downcast_ref::<&str>().copied();
    let text = text.or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    Error::Internal(text.unwrap_or("panic").to_owned())
}

#[cold]
fn report(name: &str, error: &Error) {
    config::settings();
    let text = format!("{name}: {error}");
    log::error!("{text}");
    set_last_error(&text);
}

/// Keeps `text` as this thread's last error, cut to the buffer's size.
pub fn set_last_error(text: &str) {
    // SAFETY: the buffer is this thread's, has that capacity, and no reference to it exists.
    LAST_ERROR.with(|buffer| unsafe { copy_text(text, buffer.get().cast(), ERROR_CAPACITY) });
}

/// Gives this thread's last error as a C string, which stays valid for the life of the thread.
pub fn last_error() -> *const c_char {
    LAST_ERROR.with(|buffer| buffer.get().cast_const().cast())
}

/// Writes as many whole characters as fit, and a NUL.
///
/// # Safety
/// `destination` has room for `capacity` bytes, which is at least 1.
pub unsafe fn copy_text(text: &str, destination: *mut c_char, capacity: usize) {
    let mut length = text.len().min(capacity - 1);
    while !text.is_char_boundary(length) {
        length -= 1;
    }
    // SAFETY: `length` is below `capacity`.
    unsafe {
        destination.copy_from(text.as_ptr().cast(), length);
        destination.add(length).write(0);
    }
}

/// Refuses a NULL argument, which the exported function takes as `Option<&T>` or `Option<&mut T>`.
#[inline(always)]
pub fn required<T>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| invalid!("{name} is NULL"))
}

/// As [`required`], for an argument that must stay a raw pointer, such as an array or a string.
pub fn non_null<T>(argument: *const T, name: &str) -> Result<()> {
    required(std::ptr::NonNull::new(argument.cast_mut()), name).map(drop)
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    fn last_error_text() -> String {
        // SAFETY: the buffer always holds a C string.
        unsafe { CStr::from_ptr(last_error()) }
            .to_str()
            .unwrap()
            .to_owned()
    }

    #[test]
    fn a_panic_becomes_an_error() {
        let result: Result<()> = guard("f", || panic!("slot {}", 7));
        assert_eq!(result, Err(Error::Internal("slot 7".into())));
        assert_eq!(last_error_text(), "f: internal error: slot 7");
    }

    #[test]
    fn long_text_is_cut_between_characters() {
        set_last_error(&"é".repeat(400));
        assert_eq!(last_error_text(), "é".repeat(255));
    }
}
