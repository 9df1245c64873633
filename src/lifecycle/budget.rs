//! One budget for each device, which all caches share, and one for pinned host memory.
//!
//! The caches never hold more than is free beside them, less a reserve. So they are empty before the
//! memory is full, and a driver call that gpumem cannot retry still finds room.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::owner::{self, MAX_OWNERS, Memory};
use crate::base::clock::{Time, coarse_time};
use crate::base::config::{self, settings};
use crate::base::error::Result;
use crate::base::sync::get_or_try_init;
use crate::base::{host_memory, launcher};
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Context, Device, api, devices};
use crate::order::contexts;
use crate::registry::OwnerId;

/// A device's cap is no larger than this unless the user has asked for `--cache`.
const UNASKED_CAP: usize = 4 << 30;
// Each limit is the device's memory, or this rank's part of the host's, divided by its constant here.
const DEVICE_CAP_DIVISOR: usize = 4;
const HOST_CAP_DIVISOR: usize = 16;
const RESERVE_DIVISOR: usize = 32;
const WASTE_DIVISOR: usize = 256;
/// Other processes allocate too, so an allocation measures again after this long.
const MEASUREMENT_LIFE: Duration = Duration::from_millis(100);

#[repr(align(128))]
pub struct Budget {
    /// The bytes in the pages that each store's cached blocks lie in.
    held: [AtomicUsize; MAX_OWNERS],
    memory: Memory,
    cap: usize,
    reserve: usize,
    /// The most that live blocks together may exceed their requests by, since waste cannot be taken back.
    pub waste_limit: usize,
    /// The free bytes as last measured, less what has been allocated since. Frees are not added.
    free: AtomicUsize,
    /// The number of [`Pause`]s.
    pauses: AtomicUsize,
    is_exact: AtomicBool,
    /// The [`Time`] of the last measurement.
    measured_at: AtomicU64,
}

/// Nothing is cached on a device while one of these lives.
pub struct Pause(Option<&'static Budget>);

impl Pause {
    pub fn on(device: Device) -> Pause {
        Pause(of(device).inspect(|budget| _ = budget.pauses.fetch_add(1, Relaxed)))
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        (self.0).inspect(|budget| _ = budget.pauses.fetch_sub(1, Relaxed));
    }
}

static BUDGETS: OnceLock<Vec<Budget>> = OnceLock::new();

/// Creates the devices' budgets. Call this before a cache takes its first block.
pub fn prepare() -> Result<()> {
    let most = match config::is_caching() {
        true => usize::MAX,
        false => UNASKED_CAP,
    };
    let new = |(index, info): (usize, &devices::Info)| {
        let memory = Memory::Device(Device(index as i32));
        Budget::new(
            memory,
            info.total_memory,
            most.min(info.total_memory / DEVICE_CAP_DIVISOR),
        )
    };
    let all = || Ok(devices::all()?.iter().enumerate().map(new).collect());
    get_or_try_init(&BUDGETS, all).map(drop)
}

/// Gives the budget of `device`, or `None` before [`prepare`].
#[inline(always)]
pub fn of(device: Device) -> Option<&'static Budget> {
    BUDGETS.get()?.get(device.0 as usize)
}

/// Gives the budget for pinned memory, in which the node's ranks have equal parts of its memory.
#[inline(always)]
pub fn of_host() -> &'static Budget {
    static HOST: OnceLock<Budget> = OnceLock::new();
    HOST.get_or_init(|| {
        let part = host_memory::measure().total / local_ranks();
        Budget::new(Memory::Host, part, part / HOST_CAP_DIVISOR)
    })
}

/// Whether a block of `size` bytes is within the cap that `--cache` would have, on the host or else on `device`.
pub fn could_hold(device: Device, is_on_host: bool, size: usize) -> bool {
    let on_device = || Some(devices::get(device).ok()?.total_memory / DEVICE_CAP_DIVISOR);
    match is_on_host {
        true => size <= of_host().cap,
        false => (settings().cache_max.or_else(on_device)).is_none_or(|cap| size <= cap),
    }
}

fn local_ranks() -> usize {
    launcher::placement_or_workers().map_or(1, |place| place.ranks.max(1))
}

/// As [`Budget::note_allocation`], if a cache is in use.
#[inline]
pub fn note_allocation(device: Device, size: usize) {
    if let Some(budget) = of(device) {
        budget.note_allocation(size);
    }
}

/// As [`note_allocation`], on the current context's device.
#[inline]
pub fn note_allocation_here(size: usize) {
    if BUDGETS.get().is_some()
        && let Ok(Some(current)) = Context::current()
        && let Ok((_, device)) = contexts::owner_for(current)
    {
        note_allocation(device, size);
    }
}

impl Budget {
    fn new(memory: Memory, total: usize, default_cap: usize) -> Budget {
        Budget {
            held: Default::default(),
            memory,
            cap: settings().cache_max.unwrap_or(default_cap),
            reserve: total / RESERVE_DIVISOR,
            waste_limit: total / WASTE_DIVISOR,
            free: AtomicUsize::new(0),
            pauses: AtomicUsize::new(0),
            is_exact: AtomicBool::new(false),
            measured_at: AtomicU64::new(0),
        }
    }

    #[inline(always)]
    pub fn set_held(&self, owner: OwnerId, bytes: usize) {
        self.held[usize::from(owner.0) % MAX_OWNERS].store(bytes, Relaxed);
    }

    #[inline(always)]
    fn held_by(&self, owner: OwnerId) -> usize {
        self.held[usize::from(owner.0) % MAX_OWNERS].load(Relaxed)
    }

    #[inline(always)]
    fn total_held(&self) -> usize {
        self.held.iter().map(|bytes| bytes.load(Relaxed)).sum()
    }

    #[inline(always)]
    fn limit(&self, cap: usize) -> usize {
        match self.pauses.load(Relaxed) {
            0 => cap.min(self.free.load(Relaxed).saturating_sub(self.reserve)),
            _ => 0,
        }
    }

    /// Whether `size` bytes are free beyond the reserve. Before a "no", the memory is measured again.
    pub fn can_spare(&self, size: usize) -> bool {
        let fits = || size <= self.limit(usize::MAX);
        fits() || {
            self.measure();
            fits()
        }
    }

    /// The most that one owner may hold. An `own_cap` binds that owner alone, and may exceed the common cap.
    #[inline(always)]
    pub fn cap(&self, own_cap: Option<usize>) -> usize {
        own_cap.unwrap_or(self.cap)
    }

    /// The most that `owner` may hold as things stand.
    #[inline(always)]
    pub fn allowance(&self, owner: OwnerId, own_cap: Option<usize>) -> usize {
        let others = self.total_held().saturating_sub(self.held_by(owner));
        let limit = self.limit(self.cap.max(self.cap(own_cap)));
        limit.saturating_sub(others).min(self.cap(own_cap))
    }

    /// Has the other owners give way for `size` more bytes of `owner`'s, and says whether that much
    /// could fit at all. No lock may be held.
    #[cold]
    pub fn make_room(&self, owner: OwnerId, size: usize, own_cap: Option<usize>) -> bool {
        let cap = self.cap.max(self.cap(own_cap));
        if self.limit(cap) < cap && !self.is_exact.load(Relaxed) {
            self.measure();
        }
        // The owner's own blocks go first, unless the others leave it less than half.
        let limit = self.limit(cap);
        let could_fit = size <= limit.min(self.cap(own_cap));
        if could_fit {
            let share = (self.held_by(owner) + size).min(limit / 2).max(size);
            self.shrink(|other| other != owner, limit - share);
        }
        could_fit
    }

    fn shrink(&self, is_chosen: impl Fn(OwnerId) -> bool, target: usize) {
        let chosen = || owner::stores_with_ids().filter(|&(id, _)| is_chosen(id));
        for (id, store) in chosen() {
            let held: usize = chosen().map(|(id, _)| self.held_by(id)).sum();
            if held > target {
                store.shrink(self.memory, self.held_by(id).saturating_sub(held - target));
            }
        }
    }

    /// Notes that memory has gone back, so that [`Self::make_room`] measures again before it refuses.
    pub fn note_release(&self) {
        self.is_exact.store(false, Relaxed);
    }

    /// Counts an allocation, and shrinks the caches if the memory is now too full. No lock may be held.
    #[inline(never)]
    pub fn note_allocation(&self, size: usize) {
        let left = self.free.load(Relaxed).saturating_sub(size);
        self.free.store(left, Relaxed);
        self.is_exact.store(false, Relaxed);
        let age = coarse_time().since(Time(self.measured_at.load(Relaxed)));
        let held = self.total_held();
        if held > 0 && (age > MEASUREMENT_LIFE || held > self.limit(usize::MAX)) {
            self.measure();
            self.shrink(|_| true, self.limit(usize::MAX));
        } else if age > MEASUREMENT_LIFE {
            // The next block that is offered to a cache will have the device measured.
            self.free.store(0, Relaxed);
        }
    }

    fn measure(&self) {
        let free = match self.memory {
            Memory::Device(device) => free_memory(device),
            Memory::Host => Some(host_memory::measure().available / local_ranks()),
        };
        if let Some(free) = free {
            self.free.store(free, Relaxed);
            self.is_exact.store(true, Relaxed);
            self.measured_at.store(coarse_time().0, Relaxed);
        }
    }
}

/// Asks the driver for the device's free bytes. Gives `None` if that fails, or there is no context to ask in.
pub fn free_memory(device: Device) -> Option<usize> {
    let _alive = contexts::keep_alive()?;
    let context = contexts::first(|known| known.device == device)?.context;
    let (_relaxed, _entered) = (RelaxedCapture::enter().ok()?, context.enter().ok()?);
    let mut free = 0;
    api::cuMemGetInfo_v2(&mut free, &mut 0).ok().map(|()| free)
}
