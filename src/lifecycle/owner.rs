//! The two interfaces of an allocator: it may own live buffers, and it may store freed memory.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::base::worker::Next;
use crate::driver::{Context, Device};
use crate::registry::events::Timer;
use crate::registry::{Claim, OwnerId, Ownership};

pub(super) const MAX_OWNERS: usize = 8;

/// Memory that has a budget of its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    Device(Device),
    Host,
}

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

/// An owner hears of the end of each buffer that the registry records as its own. No lock is held meanwhile.
pub trait Owner: Sync {
    /// Offers memory of which peers have at most idle mappings. An owner that keeps it calls
    /// [`Claim::mark_cached`] before anybody can take it.
    fn keep(&self, freed: Freed) -> KeepOutcome;

    /// As [`Owner::keep`], for memory that others may still use. The owner must release it, and not reuse it.
    fn replace(&self, _: Freed) -> KeepOutcome {
        KeepOutcome::Declined
    }

    /// Drops the owner's record of the live buffer in `slot`, which the driver no longer has.
    fn forget(&self, slot: u32);
}

/// A store holds memory that the program has freed. No lock is held when one of these methods is called, but
/// for [`Store::context_ended`].
pub trait Store: Sync {
    /// Gives back cached memory until at most `bytes` are held. The store waits for none of the program's GPU
    /// work, and so may keep more.
    fn shrink(&self, memory: Memory, bytes: usize);

    /// Gives back all that can go without such a wait, because an allocation needs the room.
    fn give_way(&self, device: Device) {
        self.shrink(Memory::Device(device), 0);
    }

    /// Waits for unfinished work that keeps memory in this store, if stock would have had that memory for the
    /// failed allocation of `_size` bytes. `_retry` has the stores give way, repeats the allocation, and says
    /// whether that has ended the need.
    fn wait_for_work(&self, _: Device, _size: usize, _retry: &mut dyn FnMut() -> bool) {}

    /// The bytes that the device is sure to gain when the store gives way.
    fn cached_bytes(&self, _: Device) -> usize {
        0
    }

    /// Hears that the program has created or retained a context.
    fn context_began(&self) {}

    /// Forgets the streams, events and allocations that have gone with a context.
    fn context_ended(&self, _: Context) {}

    /// Does the store's part of a run of the `gpumem-cache` thread, and says when it needs the next.
    fn maintain(&self) -> Next {
        Next::WhenRequested
    }
}

static REGISTERED: [OnceLock<Parts>; MAX_OWNERS] = [const { OnceLock::new() }; MAX_OWNERS];

#[derive(Clone, Copy)]
struct Parts {
    store: &'static dyn Store,
    owner: Option<&'static dyn Owner>,
}

/// Each allocator has one static registration, which takes one of the `MAX_OWNERS` ids at its first use.
pub struct Registration {
    parts: Parts,
    id: OnceLock<OwnerId>,
}

impl Registration {
    pub const fn new(store: &'static dyn Store, owner: Option<&'static dyn Owner>) -> Registration {
        Registration {
            parts: Parts { store, owner },
            id: OnceLock::new(),
        }
    }

    #[inline(always)]
    pub fn id(&self) -> OwnerId {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        *self.id.get_or_init(|| {
            let index = COUNT.fetch_add(1, Relaxed);
            REGISTERED[index].get_or_init(|| self.parts);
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

    /// Gives the slot, if the buffer with this `ownership` is this allocator's.
    #[inline(always)]
    pub fn slot_of(&self, ownership: Option<Ownership>) -> Option<usize> {
        let is_ours = |it: &Ownership| self.id.get() == Some(&it.owner);
        ownership.filter(is_ours).map(|it| it.slot as usize)
    }
}

#[inline(always)]
pub fn get(id: OwnerId) -> Option<&'static dyn Owner> {
    REGISTERED.get(usize::from(id.0))?.get()?.owner
}

pub fn stores_with_ids() -> impl Iterator<Item = (OwnerId, &'static dyn Store)> {
    let with_id = |(index, parts): (usize, &OnceLock<Parts>)| {
        Some((OwnerId(index as u8), parts.get()?.store))
    };
    REGISTERED.iter().enumerate().filter_map(with_id)
}

pub fn stores() -> impl Iterator<Item = &'static dyn Store> {
    stores_with_ids().map(|(_, store)| store)
}

/// The bytes that `device` is sure to gain when every store gives way.
pub fn cached_bytes(device: Device) -> usize {
    stores().map(|store| store.cached_bytes(device)).sum()
}
