//! The exports whose handles went out through `cuIpcGetMemHandle`, and all those of VMM ranges.

use std::collections::{HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use crate::base::sync::Map;
use crate::ipc::protocol::description::{Description, Transport};
use crate::ipc::protocol::handle::IpcHandle;
use crate::registry::overlap;

/// With more remnants than this, the oldest is dropped, and its handle is refused as stale.
const MAX_REMNANTS: usize = 1 << 16;
/// At least this many ended handles of the driver's are remembered, and at most twice as many.
const MIN_ENDED: usize = 1 << 17;

type Named = (IpcHandle, Description);

/// What is known of those who will open a handle of the driver's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Receivers {
    /// A repeated handle can be replaced by one of gpumem's, so a free may end their mappings.
    AllRunGpumem,
    /// As `AllRunGpumem`, for a cache's small block. It gets gpumem's handle, since receivers leave the driver's
    /// handles of small buffers to the driver.
    OfSmallBlock,
    /// The receivers open a handle anew for each message, so a free may end their mappings.
    OpenForEachMessage,
    /// The receivers are not told whose the handle is, and keep their mappings as on stock.
    Unknown,
}

#[derive(Default)]
pub struct Given {
    /// The handles that went out, by slot: the MPI's bytes for `cudaMalloc` memory, and gpumem's for a run.
    malloc: Map<u32, [u8; 64]>,
    runs: Map<u32, Named>,
    by_driver_handle: Map<[u8; 64], IpcHandle>,
    /// The runs that have lost some segments. A message may still be on its way from the others.
    remnants: VecDeque<Named>,
    /// The hashes of the driver's handles whose mappings were taken from a peer: newer, and older.
    ended: [HashSet<u64>; 2],
    hasher: RandomState,
}

impl Given {
    pub fn add_run(&mut self, handle: &IpcHandle, description: Description) {
        if let Some(Transport::Vmm(Some(_))) = description.transport() {
            self.runs.insert(handle.id.slot, (*handle, description));
        }
    }

    /// Gives the bytes for the MPI at its first request. They stay the same for as long as the memory does.
    pub fn add_malloc(
        &mut self,
        handle: &IpcHandle,
        description: Description,
        receivers: Receivers,
    ) -> Option<[u8; 64]> {
        let Transport::Malloc(mut bytes) = description.transport()? else {
            return None;
        };
        // The driver repeats a handle in a block that outlived its buffer. An MPI would mistake the repeat
        // for the handle that it has open, so it gets gpumem's handle instead.
        let hash = self.hasher.hash_one(bytes);
        let is_repeated = self.ended.iter().any(|set| set.contains(&hash));
        if receivers == Receivers::OfSmallBlock
            || (receivers == Receivers::AllRunGpumem && is_repeated)
        {
            if is_repeated {
                self.note_ended(bytes);
            }
            bytes = handle.lasting(0).to_bytes();
        }
        self.malloc.insert(handle.id.slot, bytes);
        if receivers != Receivers::Unknown {
            self.by_driver_handle.insert(bytes, handle.lasting(0));
        }
        Some(bytes)
    }

    /// Forgets the handles of a released export. A run stays as a remnant.
    pub fn end(&mut self, slot: u32, was_mapped: bool) {
        if let Some(bytes) = self.malloc.remove(&slot) {
            self.by_driver_handle.remove(&bytes);
            if was_mapped && !IpcHandle::is_gpumems(&bytes) {
                self.note_ended(bytes);
            }
        }
        self.remnants.extend(self.runs.remove(&slot));
        if self.remnants.len() > MAX_REMNANTS {
            self.remnants.pop_front();
        }
    }

    fn note_ended(&mut self, driver_handle: [u8; 64]) {
        let [newer, older] = &mut self.ended;
        if newer.len() >= MIN_ENDED {
            *older = std::mem::take(newer);
        }
        newer.insert(self.hasher.hash_one(driver_handle));
    }

    pub fn drop_remnants(&mut self, is_gone: impl Fn(&Range<usize>) -> bool) {
        self.remnants.retain(|(_, run)| !is_gone(&run.range()));
    }

    pub fn driver_handle(&self, slot: u32) -> Option<[u8; 64]> {
        self.malloc.get(&slot).copied()
    }

    pub fn with_driver_handle(&self, driver_handle: &[u8; 64]) -> Option<IpcHandle> {
        self.by_driver_handle.get(driver_handle).copied()
    }

    /// Gives the run that `handle` names, whole or not.
    pub fn run(&self, handle: &IpcHandle) -> Option<Description> {
        let whole = self.runs.get(&handle.id.slot).into_iter();
        let mut all = whole.chain(self.remnants.iter().rev());
        let found = all.find(|(other, _)| other.names_same_memory(handle));
        found.map(|&(_, description)| description)
    }

    /// Whether a run other than the whole one at `range` still has memory there.
    pub fn overlaps_another(&self, range: &Range<usize>) -> bool {
        let ranges = |(_, run): &Named| run.range();
        let others = self
            .runs
            .values()
            .map(ranges)
            .filter(|other| other != range);
        (others.chain(self.remnants.iter().map(ranges))).any(|other| overlap(&other, range))
    }
}
