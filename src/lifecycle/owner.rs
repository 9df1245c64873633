//! The one interface of whatever owns memory. The registry records each buffer's owner.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::driver::{Context, Device};
use crate::registry::events::Timer;
use crate::registry::{Claim, OwnerId, Ownership};

pub(super) const MAX_OWNERS: usize = 8;

/// A buffer that the program has freed. Its free hooks have run, and its handle is refused.
pub struct Freed<'a> {
    pub claim: &'a Claim,
    /// The owner's own number for the buffer.
    pub slot: u32,
    pub timer: Timer,
}

#[must_use]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum KeepOutcome {
    Kept,
    Declined,
}

/// No lock is held when one of these is called, but for [`Owner::context_ended`].
pub trait Owner: Sync {
    /// Offers memory of which peers have at most idle mappings. An owner that keeps it calls
    /// [`Claim::mark_cached`] before anybody can take it.
    fn keep(&self, freed: Freed) -> KeepOutcome;

    /// As [`Owner::keep`], for memory that others may still use. It must be released, and not reused.
    fn replace(&self, _: Freed) -> KeepOutcome {
        KeepOutcome::Declined
    }

    /// The live buffer in `slot` has gone, so the owner drops its record and frees nothing.
    fn forget(&self, slot: u32);

    /// Gives back cached memory until it pins at most `bytes`. It waits for none of the program's
    /// GPU work.
    fn shrink(&self, device: Device, bytes: usize);

    /// An allocation of `_size` bytes has failed. If stock would have had the memory that unfinished
    /// work keeps this owner from giving back, it waits for that work. `_retry` shrinks the owners,
    /// repeats the allocation, and says whether that has ended the need.
    fn wait_for_work(&self, _: Device, _size: usize, _retry: &mut dyn FnMut() -> bool) {}

    /// The bytes that the device would gain if it shrank to nothing. It takes constant time.
    fn cached_bytes(&self, device: Device) -> usize;

    /// The context's streams, events and allocations have gone with it.
    fn context_ended(&self, _: Context) {}
}

static OWNERS: [OnceLock<&dyn Owner>; MAX_OWNERS] = [const { OnceLock::new() }; MAX_OWNERS];

/// An allocator has one of these. Its first buffer adds it to the owners.
pub struct Registration {
    owner: &'static dyn Owner,
    id: OnceLock<OwnerId>,
}

impl Registration {
    pub const fn new(owner: &'static dyn Owner) -> Registration {
        let id = OnceLock::new();
        Registration { owner, id }
    }

    #[inline(always)]
    pub fn id(&self) -> OwnerId {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        *self.id.get_or_init(|| {
            let index = COUNT.fetch_add(1, Relaxed);
            OWNERS[index].get_or_init(|| self.owner);
            OwnerId(index as u8)
        })
    }

    /// What to put in the registry for the buffer in `slot`.
    #[inline(always)]
    pub fn ownership(&self, slot: u32) -> Ownership {
        Ownership {
            owner: self.id(),
            slot,
        }
    }
}

#[inline(always)]
pub fn get(id: OwnerId) -> Option<&'static dyn Owner> {
    OWNERS.get(usize::from(id.0))?.get().copied()
}

pub fn all_with_ids() -> impl Iterator<Item = (OwnerId, &'static dyn Owner)> {
    (0..MAX_OWNERS as u8)
        .map(OwnerId)
        .filter_map(|id| Some((id, get(id)?)))
}

pub fn all() -> impl Iterator<Item = &'static dyn Owner> {
    all_with_ids().map(|(_, owner)| owner)
}
