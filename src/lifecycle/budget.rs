//! One budget for each device, which all caches share. It counts the device memory that they pin.
//!
//! The caches never pin more than the device has free beside them, less a reserve. So they are
//! empty before the device is full, and a driver call that gpumem cannot retry still finds room.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::owner::{self, MAX_OWNERS};
use crate::base::clock::{Time, coarse_time};
use crate::base::config::settings;
use crate::base::error::Result;
use crate::base::sync::get_or_try_init;
use crate::driver::stream::RelaxedCapture;
use crate::driver::{Device, api, devices};
use crate::order::contexts;
use crate::registry::OwnerId;

const DEFAULT_CAP: usize = 4 << 30;
/// The reserve is the device's memory divided by this.
const RESERVE_DIVISOR: usize = 32;
/// Other processes allocate too, so an allocation measures again after this long.
const MEASUREMENT_LIFE: Duration = Duration::from_millis(100);

#[repr(align(128))]
pub struct Budget {
    pinned: [AtomicUsize; MAX_OWNERS],
    device: Device,
    cap: usize,
    reserve: usize,
    /// The driver's last answer, less what has been allocated since. Frees are not added.
    device_free: AtomicUsize,
    is_exact: AtomicBool,
    /// This is a [`Time`].
    measured_at: AtomicU64,
}

static BUDGETS: OnceLock<Vec<Budget>> = OnceLock::new();

/// Call this before a cache takes its first block.
pub fn prepare() -> Result<()> {
    let new = |(index, info): (usize, &devices::Info)| Budget {
        pinned: Default::default(),
        device: Device(index as i32),
        cap: (settings().cache_max).unwrap_or(DEFAULT_CAP.min(info.total_memory / 4)),
        reserve: info.total_memory / RESERVE_DIVISOR,
        device_free: AtomicUsize::new(0),
        is_exact: AtomicBool::new(false),
        measured_at: AtomicU64::new(0),
    };
    let all = || Ok(devices::all()?.iter().enumerate().map(new).collect());
    get_or_try_init(&BUDGETS, all).map(drop)
}

#[inline(always)]
pub fn of(device: Device) -> Option<&'static Budget> {
    BUDGETS.get()?.get(device.0 as usize)
}

/// The caches shrink if this leaves the device too full for them. No lock may be held.
#[inline]
pub fn note_allocation(device: Device, size: usize) {
    if let Some(budget) = of(device) {
        budget.note_allocation(size);
    }
}

impl Budget {
    #[inline(always)]
    pub fn set_pinned(&self, owner: OwnerId, bytes: usize) {
        self.pinned[usize::from(owner.0) % MAX_OWNERS].store(bytes, Relaxed);
    }

    #[inline(always)]
    fn pinned_by(&self, owner: OwnerId) -> usize {
        self.pinned[usize::from(owner.0) % MAX_OWNERS].load(Relaxed)
    }

    #[inline(always)]
    fn total_pinned(&self) -> usize {
        self.pinned.iter().map(|bytes| bytes.load(Relaxed)).sum()
    }

    #[inline(always)]
    fn limit(&self, cap: usize) -> usize {
        cap.min(self.device_free.load(Relaxed).saturating_sub(self.reserve))
    }

    /// Whether the device has that much free beyond its reserve. It may ask the driver.
    pub fn can_spare(&self, size: usize) -> bool {
        let fits = || size <= self.limit(usize::MAX);
        fits() || {
            self.measure();
            fits()
        }
    }

    /// An `own_cap` binds one owner alone, and may exceed the common cap.
    #[inline(always)]
    pub fn cap(&self, own_cap: Option<usize>) -> usize {
        own_cap.unwrap_or(self.cap)
    }

    /// The most that `owner` may pin as things stand.
    #[inline(always)]
    pub fn allowance(&self, owner: OwnerId, own_cap: Option<usize>) -> usize {
        let others = self.total_pinned().saturating_sub(self.pinned_by(owner));
        let limit = self.limit(self.cap.max(self.cap(own_cap)));
        limit.saturating_sub(others).min(self.cap(own_cap))
    }

    /// Has the other owners give way for `size` more bytes of `owner`'s. No lock may be held.
    #[cold]
    pub fn make_room(&self, owner: OwnerId, size: usize, own_cap: Option<usize>) {
        let cap = self.cap.max(self.cap(own_cap));
        if self.limit(cap) < cap && !self.is_exact.load(Relaxed) {
            self.measure();
        }
        // The owner's own blocks go first, unless the others leave it less than half.
        let limit = self.limit(cap);
        if size <= limit.min(self.cap(own_cap)) {
            let share = (self.pinned_by(owner) + size).min(limit / 2).max(size);
            self.shrink(|other| other != owner, limit - share);
        }
    }

    fn shrink(&self, is_chosen: impl Fn(OwnerId) -> bool, target: usize) {
        let chosen = || owner::all_with_ids().filter(|&(id, _)| is_chosen(id));
        for (id, owner) in chosen() {
            let pinned: usize = chosen().map(|(id, _)| self.pinned_by(id)).sum();
            if pinned > target {
                owner.shrink(
                    self.device,
                    self.pinned_by(id).saturating_sub(pinned - target),
                );
            }
        }
    }

    /// Memory has gone back to the device, so there may be more room than was thought.
    pub fn note_release(&self) {
        self.is_exact.store(false, Relaxed);
    }

    #[inline(never)]
    fn note_allocation(&self, size: usize) {
        let left = self.device_free.load(Relaxed).saturating_sub(size);
        self.device_free.store(left, Relaxed);
        self.is_exact.store(false, Relaxed);
        let age = coarse_time().since(Time(self.measured_at.load(Relaxed)));
        let pinned = self.total_pinned();
        if pinned > 0 && (age > MEASUREMENT_LIFE || pinned > self.limit(usize::MAX)) {
            self.measure();
            self.shrink(|_| true, self.limit(usize::MAX));
        } else if age > MEASUREMENT_LIFE {
            // The next block that is offered to a cache will have the device measured.
            self.device_free.store(0, Relaxed);
        }
    }

    fn measure(&self) {
        if let Some(free) = free_memory(self.device) {
            self.device_free.store(free, Relaxed);
            self.is_exact.store(true, Relaxed);
            self.measured_at.store(coarse_time().0, Relaxed);
        }
    }
}

/// `None` if the device has no context to ask in.
pub fn free_memory(device: Device) -> Option<usize> {
    let _alive = contexts::keep_alive()?;
    let context = contexts::first(|known| known.device == device)?.context;
    let (_relaxed, _entered) = (RelaxedCapture::enter().ok()?, context.enter().ok()?);
    let mut free = 0;
    api::cuMemGetInfo_v2(&mut free, &mut 0).ok().map(|()| free)
}
