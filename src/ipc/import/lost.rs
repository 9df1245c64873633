//! The mappings that ended with their context while an MPI had them open.
//!
//! UCX and Open MPI go on copying from such an address, where stock would have staged the message and had no
//! mapping. The driver cannot open a handle at a chosen address, so those copies are led to a new mapping.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::base::sync::{Mutex, Rank};
use crate::driver::PAGE;
use crate::driver::vmm::{ADDRESS_STEP, Reservation, widen};
use crate::ipc::protocol::handle::IpcHandle;
use crate::registry::overlap;

struct Lost {
    mappings: Vec<(Range<usize>, IpcHandle)>,
    /// These keep new memory from the mappings' addresses.
    reservations: Vec<Arc<Reservation>>,
}

static LOST: Mutex<Lost> = Mutex::new(
    Rank::Leaf,
    Lost {
        mappings: Vec::new(),
        reservations: Vec::new(),
    },
);
static ANY: AtomicBool = AtomicBool::new(false);

pub(super) fn add(mappings: Vec<(Range<usize>, IpcHandle)>) {
    let mut lost = LOST.lock();
    lost.mappings.extend(mappings);
    lost.mappings.sort_by_key(|(range, _)| range.start);
    ANY.store(!lost.mappings.is_empty(), Relaxed);
}

/// Reserves those of the lost addresses that are free. Call this before a call that has ended a context returns.
pub fn reserve() {
    let widened = |step| widen(LOST.lock().mappings.iter().map(|(range, _)| range), step);
    // A step cannot be had if other memory lies in it, and the driver then follows a hint for single pages.
    let wanted = [ADDRESS_STEP, PAGE].into_iter().flat_map(widened);
    share(&Vec::from_iter(
        wanted.flat_map(Reservation::exactly).map(Arc::new),
    ));
}

/// Keeps those of `reservations` that hold lost addresses, whoever has made them.
pub fn share(reservations: &[Arc<Reservation>]) {
    let mut lost = LOST.lock();
    for reservation in reservations {
        if (lost.mappings.iter()).any(|(range, _)| overlap(range, &reservation.range())) {
            lost.reservations.push(reservation.clone());
        }
    }
}

/// Gives the handle of the lost mapping that held `address`, and the address's offset in that.
#[inline(always)]
pub fn find(address: usize) -> Option<(IpcHandle, usize)> {
    let lost = ANY.load(Relaxed).then(|| LOST.lock())?;
    let (range, handle) = lost.mappings.iter().find(|it| it.0.contains(&address))?;
    Some((*handle, address - range.start))
}

/// Forgets the lost mapping at `base`, which the MPI has closed.
#[cold]
pub fn forget(base: usize) {
    let mut lost = LOST.lock();
    lost.mappings.retain(|(range, _)| range.start != base);
    if lost.mappings.is_empty() {
        ANY.store(false, Relaxed);
        let reservations = std::mem::take(&mut lost.reservations);
        drop(lost);
        drop(reservations);
    }
}
