//! Choosing the context in which to work on a device.

use crate::base::error::Result;
use crate::driver::context::Entered;
use crate::driver::{Context, Device};
use crate::order::contexts;
use crate::patch::{self, Trust};

/// Makes a context of `device` current: the thread's own if that is one, else the primary one. A thread that
/// had no context keeps the new one afterwards, as Triton's callers expect.
pub fn enter(device: Device) -> Result<(Context, Entered)> {
    let current = Context::current()?;
    let context = match current {
        Some(own) if Context::current_device()? == device && own.is_alive() => own,
        _ => contexts::primary(device)?,
    };
    if current.is_none() {
        context.make_current()?;
    }
    Ok((context, context.enter()?))
}

pub fn is_primary(context: Context, device: Device) -> Result<bool> {
    // Asking the driver takes and drops a reference to the context, which is slow.
    let is_known = |known: contexts::Known| known.is_primary && patch::trusts(Trust::MEMORY);
    Ok(contexts::find(context).is_some_and(is_known)
        || Context::active_primary(device)? == Some(context))
}
