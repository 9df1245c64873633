//! Failures, and the one guard through which they and panics leave an entry point.

use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::abi::MPL_SUCCESS;
use crate::gpumem::{self, Level, Status};
use crate::series;

/// A failure whose cause is already in the log.
pub struct Logged;

pub type Result<T = ()> = std::result::Result<T, Logged>;

#[cold]
pub fn fail(cause: &str) -> Logged {
    gpumem::log(Level::Error, cause);
    Logged
}

pub fn check(status: Status) -> Result {
    if status == gpumem::SUCCESS {
        Ok(())
    } else {
        Err(Logged)
    }
}

/// Borrows the argument that `what` names.
///
/// # Safety
/// `ptr` is NULL, or valid for `'a` and used through nothing else meanwhile.
pub unsafe fn required<'a, T>(ptr: *mut T, what: &str) -> Result<&'a mut T> {
    // SAFETY: the caller's contract.
    unsafe { ptr.as_mut() }.ok_or_else(|| null_argument(what))
}

#[cold]
pub fn null_argument(what: &str) -> Logged {
    fail(&format!("{what} is NULL"))
}

/// Runs an entry point that returns `on_failure` when it fails or panics.
#[inline]
pub fn guard<T>(on_failure: T, body: impl FnOnce() -> Result<T>) -> T {
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or_else(|_| Err(fail("internal error in the MPICH adapter")))
        .unwrap_or(on_failure)
}

/// Runs an entry point that returns an MPL error code.
#[inline]
pub fn mpl_call(body: impl FnOnce() -> Result) -> c_int {
    if guard(false, || body().map(|()| true)) {
        MPL_SUCCESS
    } else {
        series::current().gpu_error
    }
}

/// Locks `mutex` and ignores poison, since no critical section here can panic halfway through an update.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
