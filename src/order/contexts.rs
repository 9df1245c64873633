//! The contexts that exist, and keeping our threads out of one that is being destroyed.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use smallvec::SmallVec;

use super::{captures, context_devices, objects};
use crate::base::error::Result;
use crate::base::sync::{CachePadded, Mutex, Rank, ReadGuard, RwLock, WriteGuard, soon};
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Context, Device, StreamRef};
use crate::patch;

#[derive(Debug, Clone, Copy)]
pub struct Known {
    pub context: Context,
    pub device: Device,
    pub is_primary: bool,
    /// Whether gpumem holds a reference to the context.
    retained: bool,
    /// One bit for each device to whose memory the context has been given peer access.
    peers: u128,
}

impl Known {
    /// Whether the context's work can touch `cuMemAlloc` memory on `device`.
    pub fn reaches(&self, device: Device) -> bool {
        self.device == device || self.is_peer_of(device)
    }

    pub fn is_peer_of(&self, device: Device) -> bool {
        self.peers & peer_bit(device) != 0
    }
}

/// Devices that share a bit only make a free wait for more than it needs to.
fn peer_bit(device: Device) -> u128 {
    1u128.rotate_left(device.0 as u32)
}

static HAS_PEER_ACCESS: AtomicBool = AtomicBool::new(false);
static KNOWN: CachePadded<Mutex<Vec<Known>>> =
    CachePadded::new(Mutex::new(Rank::Contexts, Vec::new()));
static DESTROYING: CachePadded<RwLock<()>> =
    CachePadded::new(RwLock::new(Rank::ContextDestroy, ()));

/// Finds the contexts that are older than the interception, as far as the driver can list them.
pub fn discover() -> Result<()> {
    for device in (0..Device::count()? as i32).map(Device) {
        if let Some(context) = Context::active_primary(device)?
            && add(context, device, true)
        {
            captures::mark_maybe_capturing(context);
        }
    }
    notice_current();
    Ok(())
}

/// Adds the current context if the interception has missed it. No call lists older non-primary contexts.
#[inline(always)]
pub fn notice_current() {
    if patch::has_missed_calls()
        && let Ok(Some(context)) = Context::current()
    {
        notice(context);
    }
}

/// Adds `context`, which must be this thread's current one, if it is not known yet.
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
        captures::mark_maybe_capturing(context);
    }
}

/// Records `context`, and says whether it was new.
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
        peers: 0,
    });
    true
}

/// Forgets `context`, which has been destroyed, with its captures and gpumem's objects in it.
pub fn remove(context: Context) {
    objects::forget(context);
    captures::context_ended(context);
    let mut all = KNOWN.lock();
    context_devices::forget(context);
    all.retain(|known| known.context != context);
}

pub fn note_peer_access(accessor: Context, owner: Context) {
    let mut all = KNOWN.lock();
    let owner = all.iter().find(|known| known.context == owner).copied();
    if let Some(owner) = owner
        && let Some(accessor) = all.iter_mut().find(|known| known.context == accessor)
    {
        accessor.peers |= peer_bit(owner.device);
        HAS_PEER_ACCESS.store(true, SeqCst);
    }
}

/// Whether any context has been given access to another's memory.
#[inline]
pub fn any_peer_access() -> bool {
    HAS_PEER_ACCESS.load(SeqCst)
}

/// The context that owns what is allocated while `current` is this thread's, and its device. An unknown
/// context is taken to be green: its memory is the primary context's, whose waits cover its work.
#[inline(always)]
pub fn owner_for(current: Context) -> Result<(Context, Device)> {
    #[cold]
    fn ask(current: Context) -> Result<(Context, Device)> {
        let device = Context::current_device()?;
        let known = find(current).or_else(|| find_primary(device));
        Ok((known.map_or(current, |known| known.context), device))
    }
    context_devices::recall(current).map_or_else(|| ask(current), |device| Ok((current, device)))
}

pub fn find(context: Context) -> Option<Known> {
    first(|known| known.context == context)
}

pub fn find_primary(device: Device) -> Option<Known> {
    first(|known| known.device == device && known.is_primary)
}

pub fn first(wanted: impl Fn(&Known) -> bool) -> Option<Known> {
    KNOWN.lock().iter().copied().find(wanted)
}

pub fn list(wanted: impl Fn(&Known) -> bool) -> SmallVec<[Context; 8]> {
    let all = KNOWN.lock();
    let chosen = all.iter().filter(|known| wanted(known));
    chosen.map(|known| known.context).collect()
}

/// Gives gpumem's own stream in `context`. Call this early, since creating a stream while kernels run
/// can hang NCCL.
pub fn own_stream(_: &KeepAlive, context: Context) -> Result<StreamRef> {
    let _relaxed = RelaxedCapture::enter()?;
    let stream = objects::stream_in(context)?;
    if captures::is_history_unasked() {
        let _entered = context.enter()?;
        captures::count_missed(stream)?;
    }
    Ok(stream)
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
        _ => primary(crate::driver::devices::current()?),
    }
}

/// While this guard lives, no known context is destroyed.
pub struct KeepAlive {
    _guard: ReadGuard<'static, ()>,
}

/// Keeps all contexts from ending, or gives `None` at once if one may be ending now.
pub fn keep_alive() -> Option<KeepAlive> {
    DESTROYING
        .try_read()
        .map(|guard| KeepAlive { _guard: guard })
}

/// As [`keep_alive`], but tries for about 50 ms. A longer wait could be a wait for the context's kernels.
pub fn keep_alive_soon() -> Option<KeepAlive> {
    soon(keep_alive)
}

/// Excludes every [`KeepAlive`]. Hold the guard until a destroyed context's objects have been forgotten.
pub fn lock_for_destroy() -> WriteGuard<'static, ()> {
    DESTROYING.write()
}
