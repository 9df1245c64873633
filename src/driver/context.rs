//! Contexts, and making one current for a while.

use std::marker::PhantomData;

use super::api::*;
use super::loader::{entry_points, output, release_with_retry};
use super::sys::{CUDA_ERROR_CONTEXT_IS_DESTROYED, CUDA_ERROR_INVALID_CONTEXT};
use super::{Context, Device};
use crate::base::error::Result;

// These are never intercepted, so the warm paths need not pay for hiding them.
entry_points! { observed;
    fn cuCtxGetCurrent(context: &mut usize);
    fn cuCtxGetDevice(device: &mut Device);
}

entry_points! { unobserved;
    fn cuCtxGetId(context: Context, id: &mut u64);
    fn cuCtxGetFlags(flags: &mut u32);
    fn cuCtxPopCurrent_v2(context: &mut usize);
    fn cuCtxFromGreenCtx(context: &mut usize, green: usize);
    fn cuDevicePrimaryCtxGetState(device: Device, flags: &mut u32, active: &mut i32);
}

impl Context {
    pub fn from_handle(handle: usize) -> Option<Context> {
        (handle != 0).then_some(Context(handle))
    }

    #[inline]
    pub fn current() -> Result<Option<Context>> {
        output(cuCtxGetCurrent).map(Context::from_handle)
    }

    /// The device of this thread's current context.
    #[inline]
    pub fn current_device() -> Result<Device> {
        output(cuCtxGetDevice)
    }

    pub fn current_flags() -> Result<u32> {
        output(cuCtxGetFlags)
    }

    pub fn of_green(green: usize) -> Result<Context> {
        output(|context| cuCtxFromGreenCtx(context, green)).map(Context)
    }

    pub fn retain_primary(device: Device) -> Result<Context> {
        output(|context| cuDevicePrimaryCtxRetain(context, device))
    }

    pub fn is_primary_active(device: Device) -> Result<bool> {
        Ok(output(|active| cuDevicePrimaryCtxGetState(device, &mut 0, active))? != 0)
    }

    /// Gives the device's primary context if it exists. None is created, and no reference is kept.
    pub fn active_primary(device: Device) -> Result<Option<Context>> {
        if !Context::is_primary_active(device)? {
            return Ok(None);
        }
        let context = Context::retain_primary(device)?;
        cuDevicePrimaryCtxRelease_v2(device)?;
        Ok(Some(context))
    }

    /// Whether the context exists. A primary one does not after a reset, though its handle stays current.
    pub fn is_alive(self) -> bool {
        cuCtxGetId(self, &mut 0).is_ok()
    }

    pub fn make_current(self) -> Result<()> {
        cuCtxSetCurrent(self)
    }

    /// Makes the context current on this thread until the guard drops.
    pub fn enter(self) -> Result<Entered> {
        let pushed = Context::current()? != Some(self);
        if pushed {
            cuCtxPushCurrent_v2(self)?;
        }
        Ok(Entered {
            pushed,
            on_this_thread: PhantomData,
        })
    }

    /// Waits for the current context's work, which invalidates any capture in that context.
    pub fn synchronize_current() -> Result<()> {
        cuCtxSynchronize()
    }
}

#[must_use]
pub struct Entered {
    pushed: bool,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        if self.pushed {
            release_with_retry(|| cuCtxPopCurrent_v2(&mut 0));
        }
    }
}

/// One life of a context. A primary context keeps its handle over a reset, but not its objects.
#[derive(Debug, Clone, Copy)]
pub struct Lifetime {
    pub context: Context,
    id: u64,
}

impl Lifetime {
    pub fn of(context: Context) -> Result<Lifetime> {
        let id = output(|id| cuCtxGetId(context, id))?;
        Ok(Lifetime { context, id })
    }

    pub fn has_ended(self) -> Result<bool> {
        match Lifetime::of(self.context) {
            Ok(now) => Ok(now.id != self.id),
            Err(error) => match error.driver_code() {
                Some(CUDA_ERROR_INVALID_CONTEXT | CUDA_ERROR_CONTEXT_IS_DESTROYED) => Ok(true),
                _ => Err(error),
            },
        }
    }
}
