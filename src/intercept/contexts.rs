//! The contexts that exist, and keeping our threads out of one that is being destroyed.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::*};
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::{captures, context_devices};
use crate::driver::{Context, Device};
use crate::error::Result;
use crate::sync::{Apart, Mutex, unless_busy};

#[derive(Debug, Clone, Copy)]
pub struct Known {
    pub context: Context,
    pub device: Device,
    pub is_primary: bool,
    /// gpumem holds a reference to it.
    retained: bool,
}

static KNOWN: Apart<Mutex<Vec<Known>>> = Apart(Mutex::new(Vec::new()));
static LIFE: Apart<RwLock<()>> = Apart(RwLock::new(()));
static STARTED_LATE: AtomicBool = AtomicBool::new(false);

/// Whether the driver was in use before the interception, so that there may be contexts, captures
/// and memory that it never saw.
#[inline]
pub fn started_late() -> bool {
    STARTED_LATE.load(Relaxed)
}

pub fn mark_started_late() {
    STARTED_LATE.store(true, SeqCst);
}

/// Finds the contexts that are older than the interception, as far as the driver can list them.
pub fn discover() -> Result<()> {
    for device in (0..Device::count()? as i32).map(Device) {
        if let Some(context) = Context::active_primary(device)?
            && add(context, device, true)
        {
            captures::suspect(context);
        }
    }
    notice_current();
    Ok(())
}

/// An older context that is not a primary one shows itself only by being current.
#[inline]
pub fn notice_current() {
    if started_late()
        && let Ok(Some(context)) = Context::current()
    {
        notice(context);
    }
}

/// `context` is this thread's current one.
#[inline]
pub fn notice(context: Context) {
    thread_local!(static LAST_NOTICED: Cell<usize> = const { Cell::new(0) });
    if LAST_NOTICED.replace(context.0) != context.0
        && find(context).is_none()
        && context.is_alive()
        && let Ok(device) = Context::current_device()
        && add(
            context,
            device,
            Context::active_primary(device) == Ok(Some(context)),
        )
    {
        captures::suspect(context);
    }
}

/// False if it was known already.
pub fn add(context: Context, device: Device, is_primary: bool) -> bool {
    let mut all = KNOWN.lock();
    context_devices::remember(context, device);
    if let Some(known) = all.iter_mut().find(|known| known.context == context) {
        known.is_primary |= is_primary;
        return false;
    }
    all.push(Known {
        context,
        device,
        is_primary,
        retained: false,
    });
    true
}

pub fn remove(context: Context) {
    let mut all = KNOWN.lock();
    context_devices::forget(context);
    all.retain(|known| known.context != context);
}

pub fn find(context: Context) -> Option<Known> {
    first(|known| known.context == context)
}

pub fn first(wanted: impl Fn(&Known) -> bool) -> Option<Known> {
    KNOWN.lock().iter().copied().find(wanted)
}

/// Appends to `into`, which a caller on a hot path can reuse.
pub fn collect(wanted: impl Fn(&Known) -> bool, into: &mut Vec<Context>) {
    let all = KNOWN.lock();
    into.extend(
        all.iter()
            .filter(|known| wanted(known))
            .map(|known| known.context),
    );
}

/// The device's primary context, created and kept as the CUDA runtime does.
pub fn primary(device: Device) -> Result<Context> {
    if let Some(known) = first(|known| known.device == device && known.retained)
        && Context::is_primary_active(device)?
    {
        return Ok(known.context);
    }
    let context = Context::retain_primary(device)?;
    add(context, device, true);
    let mut all = KNOWN.lock();
    all.iter_mut()
        .for_each(|known| known.retained |= known.context == context);
    Ok(context)
}

/// This thread's context, or the primary one that the CUDA runtime would use in its place.
pub fn current_or_primary() -> Result<Context> {
    match Context::current()? {
        Some(context) if context.is_alive() => Ok(context),
        _ => primary(crate::devices::current()?),
    }
}

/// While it lives, no known context is destroyed.
pub struct Pin {
    _guard: RwLockReadGuard<'static, ()>,
}

/// `None` while a context may be ending. Never waits.
pub fn pin() -> Option<Pin> {
    unless_busy(LIFE.try_read()).map(|guard| Pin { _guard: guard })
}

/// Hold it across a call that may destroy a context, and until all that lived there is forgotten.
pub fn exclude_pins() -> RwLockWriteGuard<'static, ()> {
    LIFE.write().unwrap_or_else(PoisonError::into_inner)
}
