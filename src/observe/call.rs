//! One intercepted call: its arguments, and the way on to the driver.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering::Acquire};

use crate::alloc;
use crate::driver::loader::Hiding;
use crate::driver::stream::StreamRef;
use crate::driver::sys;
use crate::error::Error;

/// Arguments that did not fit in registers. The driver's stub has a frame of its own above them,
/// so copying more words than a call has is harmless.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct StackWords([usize; 8]);

type InRegisters = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> i32;
type WithStack = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, StackWords) -> i32;

/// Every hooked entry point takes only integers and pointers, so one signature serves them all.
/// The upper half of a 32-bit argument is undefined.
pub struct Call {
    pub arguments: [usize; 6],
    pub stack: Option<StackWords>,
    /// Stream 0 means this thread's own, not the legacy one.
    pub is_per_thread: bool,
    pub driver_slot: &'static AtomicUsize,
    pub hiding: Hiding,
    /// The driver's last answer.
    pub outcome: Cell<Option<i32>>,
}

impl Call {
    /// Calls the driver, through whatever a profiler has put in its slot.
    #[inline]
    pub fn forward_with(&self, [a, b, c, d, e, f]: [usize; 6]) -> i32 {
        // SAFETY: the slot is the driver's for this entry point, set before the hook could be
        // reached, and the arguments are where its function expects them.
        let code = self.hiding.during(|| unsafe {
            let function = (self.driver_slot.load(Acquire) as *const usize).read_volatile();
            match self.stack {
                None => std::mem::transmute::<usize, InRegisters>(function)(a, b, c, d, e, f),
                Some(stack) => {
                    std::mem::transmute::<usize, WithStack>(function)(a, b, c, d, e, f, stack)
                }
            }
        });
        self.outcome.set(Some(code));
        code
    }

    #[inline]
    pub fn forward(&self) -> i32 {
        self.forward_with(self.arguments)
    }

    #[inline]
    pub fn forward_making_room(&self) -> i32 {
        making_room(|| self.forward())
    }

    /// The word that the driver wrote through an argument; 0 if that is NULL.
    ///
    /// # Safety
    /// The call succeeded, and the argument is one of its 64-bit outputs.
    #[inline]
    pub unsafe fn output(&self, index: usize) -> usize {
        match self.arguments[index] {
            0 => 0,
            // SAFETY: the caller's promise.
            place => unsafe { (place as *const usize).read_unaligned() },
        }
    }

    /// # Safety
    /// The argument is one of the call's 64-bit outputs, and not NULL.
    #[inline]
    pub unsafe fn set_output(&self, index: usize, value: usize) {
        // SAFETY: the caller's promise.
        unsafe { (self.arguments[index] as *mut usize).write_unaligned(value) };
    }

    /// Runs `then` with the first output if the call succeeds. Every entry point that creates
    /// something gives it there, as a pointer or a 64-bit handle; use this for no other.
    #[inline]
    pub fn creating(&self, then: impl FnOnce(usize)) -> i32 {
        let code = self.forward_making_room();
        if code == sys::CUDA_SUCCESS {
            // SAFETY: the call succeeded, and the table gives only such entry points to its users.
            then(unsafe { self.output(0) });
        }
        code
    }

    pub fn stream(&self, index: usize) -> StreamRef {
        StreamRef(match self.arguments[index] {
            0 if self.is_per_thread => sys::CU_STREAM_PER_THREAD,
            0 => sys::CU_STREAM_LEGACY,
            handle => handle,
        })
    }
}

/// Runs `forward`, and again after the caches have given way if the device was full.
#[inline(always)]
pub fn making_room(forward: impl Fn() -> i32) -> i32 {
    match forward() {
        sys::CUDA_ERROR_OUT_OF_MEMORY => retry_with_room(&forward),
        code => code,
    }
}

#[cold]
fn retry_with_room(forward: &dyn Fn() -> i32) -> i32 {
    let attempt = || match forward() {
        code @ sys::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::Driver { call: "", code }),
        // The first failure spoiled the capture, and is the one that the program should see.
        sys::CUDA_ERROR_STREAM_CAPTURE_INVALIDATED => Ok(sys::CUDA_ERROR_OUT_OF_MEMORY),
        code => Ok(code),
    };
    alloc::retry_with_room(attempt).unwrap_or(sys::CUDA_ERROR_OUT_OF_MEMORY)
}
