//! Allocations: real memory, and the shadow in which kernels record their accesses to it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::handle::{self, Exported, HandleType, Received};
use super::layout::Pool;
use super::segment::Segment;
use super::setup::{self, Site};
use super::space::Slot;
use super::spare;
use crate::base::error::{Error, Result, invalid};
use crate::base::sync::{Mutex, Rank};
use crate::driver::context::Entered;
use crate::driver::loader::log_failed_release;
use crate::driver::stream::{Milestone, RelaxedCapture};
use crate::driver::{Context, Device, StreamRef, copy};
use crate::ipc::export;
use crate::lifecycle::free::{self, How};
use crate::registry::events::{Operation, Source, Timer};
use crate::registry::{self, Claim, Claimed};
use crate::triton::context;

/// The live allocations, by real address. This lock is never held during a driver call.
static LIVE: Mutex<BTreeMap<usize, Arc<Allocation>>> = Mutex::new(Rank::Leaf, BTreeMap::new());

/// Real memory and its shadow. The last holder unmaps them, so an export and a free may run at once.
#[derive(Debug)]
struct Allocation {
    real: Segment,
    /// The shadow, which is `None` only while the allocation is dropped.
    shadow: Option<Segment>,
    slot: Slot,
    handle_type: HandleType,
    /// The end of the shadow's zeroing, or `None` if that came before the allocation returned.
    zeroed: Option<Milestone>,
    /// Whether another process may go on writing to the shadow.
    is_shared: AtomicBool,
}

impl Allocation {
    fn wait_until_zeroed(&self) -> Result<()> {
        self.zeroed.as_ref().map_or(Ok(()), Milestone::wait)
    }

    /// Traces the shadow as a buffer of its own, so that reports do not take it for rounding waste.
    fn trace(&self, timer: Timer, operation: Operation, requested: usize) {
        let (Slot { real, shadow, .. }, device) = (&self.slot, self.real.device());
        timer.record(operation, Source::Gsan, device, real, requested);
        Timer::UNTIMED.record(operation, Source::Gsan, device, shadow, shadow.len());
    }

    fn publish(self) -> usize {
        let address = self.slot.real.start;
        LIVE.lock().insert(address, Arc::new(self));
        address
    }

    fn new(site: &Site, slot: Slot, real: Segment, shadow: Segment) -> Allocation {
        Allocation {
            is_shared: AtomicBool::new(real.is_imported()),
            real,
            shadow: Some(shadow),
            slot,
            handle_type: site.runtime.handle_type,
            zeroed: None,
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let mut shadow = self.shadow.take();
        if !*self.is_shared.get_mut() {
            shadow = shadow.and_then(|shadow| spare::keep(shadow).err());
        }
        for segment in std::iter::once(&mut self.real).chain(&mut shadow) {
            log_failed_release(segment.unmap().inspect_err(|_| self.slot.leak()));
        }
    }
}

/// Makes current the context in which `stream` works on `device`.
fn enter_stream(stream: StreamRef, device: Device) -> Result<(Context, Entered)> {
    if stream.is_default() {
        return context::enter(device);
    }
    let context = stream.context()?;
    Ok((context, context.enter()?))
}

/// Maps `size` bytes and their shadow, and gives the real address. Later work on `stream` sees a zero shadow.
pub fn allocate(size: usize, device: Device, stream: StreamRef, pool: Pool) -> Result<usize> {
    let timer = Timer::start_allocation();
    let (context, _entered) = enter_stream(stream, device)?;
    let owner = Context::current_device()?;
    if owner != device {
        return Err(invalid!("the stream belongs to {owner}, not to {device}"));
    }
    // Work in a capture would not run now, and an event must not outlive a context that can end.
    let can_queue = !stream.touches_capture()? && context::is_primary(context, device)?;

    setup::on_device(device, |site| {
        let rounded = size.checked_next_multiple_of(site.granularity);
        let slot = site.runtime.space.take(pool, rounded.unwrap_or(size))?;
        let create = |range: &Range<usize>| handle::create(range.clone(), &site.properties);
        let shadow = spare::take(&slot.shadow, device).map_or_else(|| create(&slot.shadow), Ok)?;
        let (real, zeroed) = if can_queue {
            // The device zeroes the shadow while the host maps the real memory.
            stream.zero(slot.shadow.start, slot.shadow.len())?;
            create(&slot.real)
                .and_then(|real| Ok((real, Milestone::unless_idle(stream, context)?)))
                .inspect_err(|_| log_failed_release(wait_for(stream)))?
        } else {
            copy::initialize(slot.shadow.clone(), &[])?;
            (create(&slot.real)?, None)
        };
        let mut allocation = Allocation::new(site, slot, real, shadow);
        allocation.zeroed = zeroed;
        allocation.trace(timer, Operation::AllocateMiss, size);
        Ok(allocation.publish())
    })
}

fn wait_for(stream: StreamRef) -> Result<()> {
    let _relaxed = RelaxedCapture::enter()?;
    stream.synchronize()
}

/// Frees an allocation after waiting for `stream`. If the wait fails it stays, since work may still use it.
pub fn free(address: usize, stream: StreamRef) -> Result<()> {
    let allocation = find(address)?;
    let base = allocation.slot.real.start;
    if address != base {
        return Err(invalid!(
            "{address:#x} is inside the allocation at {base:#x}"
        ));
    }
    let claim = |range: &Range<usize>| match registry::claim_recorded(range.start, 0) {
        Claimed::Won(claim) => Some(claim),
        Claimed::Refused | Claimed::Unknown => None,
    };
    let real = claim(&allocation.slot.real);
    let real = real.ok_or_else(|| invalid!("{address:#x} is already being freed"))?;
    if let Err(error) = wait_for_users(&allocation, stream) {
        real.cancel();
        return Err(error);
    }
    let shadow = claim(&allocation.slot.shadow);
    if !shadow.as_ref().is_some_and(Claim::is_reusable)
        || export::is_exported(&allocation.slot.shadow)
    {
        allocation.is_shared.store(true, Relaxed);
    }
    let claims: Vec<Claim> = [real].into_iter().chain(shadow).collect();
    free::run(claims, How::Destroy, move || {
        LIVE.lock().remove(&address);
        drop(allocation);
        Ok(())
    })
}

fn wait_for_users(allocation: &Allocation, stream: StreamRef) -> Result<()> {
    let _entered = enter_stream(stream, allocation.real.device())?;
    if stream.touches_capture()? {
        return Err(Error::Unsupported(
            "cannot wait for the stream during a capture, so the memory stays allocated".into(),
        ));
    }
    wait_for(stream)?;
    allocation.wait_until_zeroed()
}

/// The allocation whose real memory holds `address`.
fn find(address: usize) -> Result<Arc<Allocation>> {
    let live = LIVE.lock();
    let nearest = live.range(..=address).next_back().map(|(_, found)| found);
    let found = nearest.filter(|found| found.slot.real.contains(&address));
    found
        .cloned()
        .ok_or_else(|| invalid!("{address:#x} is not in a live GSan allocation"))
}

/// Gives the real range, the shadow range and the pool of the allocation that holds `address`.
pub fn regions(address: usize) -> Result<(Range<usize>, Range<usize>, Pool)> {
    let slot = &find(address)?.slot;
    Ok((slot.real.clone(), slot.shadow.clone(), slot.pool))
}

pub fn has_live_allocations() -> bool {
    !LIVE.lock().is_empty()
}

/// An allocation on its way between processes.
pub struct Shared<Handle> {
    pub real: Handle,
    pub shadow: Handle,
    pub size: usize,
    pub pool: Pool,
}

/// Exports an allocation and its shadow. Waits until the shadow is zero, since the importer cannot wait.
pub fn export(address: usize, wanted: HandleType) -> Result<Shared<Exported>> {
    let allocation = find(address)?;
    if allocation.real.is_imported() {
        return Err(Error::Unsupported(format!(
            "{address:#x} was imported, and only its owner can export it"
        )));
    }
    allocation.wait_until_zeroed()?;
    allocation.is_shared.store(true, Relaxed);
    let shadow = allocation.shadow.as_ref().expect("it is not being dropped");
    Ok(Shared {
        real: allocation.handle_type.export(&allocation.real, wanted)?,
        shadow: allocation.handle_type.export(shadow, wanted)?,
        size: allocation.slot.real.len(),
        pool: allocation.slot.pool,
    })
}

/// Maps a peer's allocation and its shadow on `device`, and gives the real address.
pub fn import(shared: &Shared<Received>, device: Device) -> Result<usize> {
    setup::on_device(device, |site| {
        let size = shared.size;
        if size == 0 || !size.is_multiple_of(site.granularity) {
            return Err(invalid!(
                "the size must be the export's, a positive multiple of {}, not {size}",
                site.granularity
            ));
        }
        let slot = site.runtime.space.take(shared.pool, size)?;
        spare::release();
        let real = shared.real.map(slot.real.clone(), device)?;
        let shadow = shared.shadow.map(slot.shadow.clone(), device)?;
        Ok(Allocation::new(site, slot, real, shadow).publish())
    })
}

/// Starts the sanitizer's clocks again. Fails while an allocation lives, whose shadow would have later times.
pub fn reset() -> Result<()> {
    if has_live_allocations() {
        return Err(invalid!(
            "cannot reset while GSan allocations are still live"
        ));
    }
    setup::reset_states()
}
