//! Pointer arguments of C entry points.
//!
//! Safe code cannot make these types: they arrive from a C caller, who promises that each is NULL or valid.

use crate::status::{INVALID_VALUE, Status};
use std::ffi::{CStr, c_char};

/// A pointer that the callee writes through.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Refuses NULL, for calls that must do so before they have any effect.
    pub fn check(&self) -> Status {
        if self.0.is_null() {
            Err(INVALID_VALUE)
        } else {
            Ok(())
        }
    }

    pub fn set(&self, value: T) -> Status {
        self.check()?;
        self.set_optional(value);
        Ok(())
    }

    /// Stores what `make` gives, and does not run it when there is nowhere to store that.
    pub fn set_with(&self, make: impl FnOnce() -> Status<T>) -> Status {
        self.check()?;
        self.set(make()?)
    }

    pub fn set_optional(&self, value: T) {
        if !self.0.is_null() {
            // SAFETY: the C caller passed a pointer that is valid for a `T`.
            unsafe { self.0.write_unaligned(value) }
        }
    }

    /// Stores `value` and returns what was there.
    pub fn replace(&self, value: T) -> Status<T> {
        let old = In(self.0).get()?;
        self.set(value).map(|()| old)
    }

    /// The same pointer, where another argument says what it points to.
    ///
    /// # Safety
    /// The call's contract must make the pointer NULL or valid for a `U`.
    pub unsafe fn cast<U>(&self) -> Out<U> {
        Out(self.0.cast())
    }

    pub fn as_ptr(&self) -> *mut T {
        self.0
    }
}

impl Out<c_char> {
    /// Stores as much of `text` as fits, with its terminator.
    ///
    /// # Safety
    /// The buffer must hold `capacity` bytes.
    pub unsafe fn set_text(&self, text: &str, capacity: usize) -> Status {
        self.check()?;
        let length = text
            .len()
            .min(capacity.checked_sub(1).ok_or(INVALID_VALUE)?);
        // SAFETY: `length` is below the capacity.
        unsafe {
            self.0.copy_from(text.as_ptr().cast(), length);
            self.0.add(length).write(0);
        }
        Ok(())
    }
}

/// A pointer that the callee reads through.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    pub fn get(&self) -> Status<T> {
        if self.0.is_null() {
            return Err(INVALID_VALUE);
        }
        // SAFETY: the C caller passed a pointer that is valid for a `T`.
        Ok(unsafe { self.0.read_unaligned() })
    }

    /// # Safety
    /// The call's contract must make the pointer NULL or valid for a `U`.
    pub unsafe fn cast<U>(&self) -> In<U> {
        In(self.0.cast())
    }

    /// # Safety
    /// The array must hold `count` elements.
    pub unsafe fn slice(&self, count: usize) -> Status<&[T]> {
        if self.0.is_null() || count == 0 {
            return Err(INVALID_VALUE);
        }
        // SAFETY: not NULL, and the length is the caller's promise.
        Ok(unsafe { std::slice::from_raw_parts(self.0, count) })
    }
}

/// A C string.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    /// Gives the text, or `None` for NULL.
    pub fn get(&self) -> Option<std::borrow::Cow<'_, str>> {
        // SAFETY: the C caller passed a terminated string.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy())
    }
}
