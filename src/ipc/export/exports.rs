//! The bookkeeping of exports: which buffer each handle names, and what ends it.
//!
//! A program's own VMM memory is exported as the run of segments that it is in at that moment. When
//! the run changes, it is another buffer with another handle. The older handle lasts until one of its
//! own segments is unmapped, so each segment has an id of its own.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::ops::Range;

use super::given::Given;
use super::slots::{PeerMappings, Slots};
use super::source::{Segment, Source};
use crate::base::error::{Error, Result};
use crate::base::sync::{Map, new_map};
use crate::driver::Device;
use crate::ipc::protocol::description::Description;
use crate::ipc::protocol::handle::{self, ExportId, IpcHandle};
use crate::ipc::protocol::table::{PeerUse, SharedExportTable};
use crate::patch::{self, Trust};
use crate::registry::{self, overlap};

pub struct Export {
    pub range: Range<usize>,
    pub device: Device,
    /// The driver's buffer id, which shows a missed free. Memory that only gpumem can free has none.
    pub driver_id: Option<u64>,
    /// The handle's nonce is 0 while the memory waits in a cache.
    pub handle: IpcHandle,
    pub source: Source,
}

pub struct ExportedSegment {
    pub id: ExportId,
    pub segment: Segment,
    device: Device,
}

pub struct Exports {
    pub slots: Slots,
    pub given: Given,
    by_slot: Map<u32, Export>,
    /// The slot of each current buffer, by its base. These buffers do not overlap.
    by_base: BTreeMap<usize, u32>,
    /// The slots of the runs that have changed but lost no segment.
    earlier_runs: Vec<u32>,
    segments: BTreeMap<usize, ExportedSegment>,
    /// The key and the counter from which nonces are hashed, so that one nonce does not give the next away.
    nonces: (RandomState, u64),
}

impl Export {
    pub fn is_live(&self) -> bool {
        self.handle.nonce != 0
    }

    pub fn description(&self) -> Description {
        Description::new(&self.range, self.source.transport())
    }

    /// Asks the driver whether this is still the buffer that was exported.
    pub fn is_unchanged(&self) -> Result<bool> {
        let Some(driver_id) = self.driver_id else {
            return Ok(true);
        };
        let now = registry::describe(self.range.start)?;
        Ok(now.is_some_and(|now| now.buffer.driver_id == driver_id))
    }
}

impl Exports {
    pub fn new(table: &'static SharedExportTable) -> Exports {
        Exports {
            slots: Slots::new(table),
            given: Given::default(),
            by_slot: new_map(),
            by_base: BTreeMap::new(),
            earlier_runs: Vec::new(),
            segments: BTreeMap::new(),
            nonces: Default::default(),
        }
    }

    pub fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = &Export> {
        let below_end = self.by_base.range(..range.end).rev();
        below_end
            .map(|(_, slot)| &self.by_slot[slot])
            .take_while(|export| overlap(&export.range, range))
    }

    pub fn segments_in(&self, range: &Range<usize>) -> impl Iterator<Item = &ExportedSegment> {
        let below_end = self.segments.range(..range.end).rev();
        below_end
            .map(|(_, exported)| exported)
            .take_while(|exported| overlap(&exported.segment.range, range))
    }

    /// Gives the first segment that starts in `range`.
    pub fn first_segment_from(&self, range: Range<usize>) -> Option<&ExportedSegment> {
        self.segments.range(range).next().map(|(_, one)| one)
    }

    /// Gives the live export whose range is exactly `range`.
    pub fn at(&self, range: &Range<usize>) -> Option<&Export> {
        let export = &self.by_slot[self.by_base.get(&range.start)?];
        (export.range == *range && export.is_live()).then_some(export)
    }

    /// Gives the handle of an exported buffer, which is a new one if a cache has recycled it.
    pub fn issue(&mut self, range: &Range<usize>) -> Option<IpcHandle> {
        let export = self.by_slot.get_mut(self.by_base.get(&range.start)?)?;
        if export.range != *range {
            // The block's next owner may have asked for another size, and peers map all of it.
            if export.is_live() || !matches!(export.source, Source::Malloc(..)) {
                return None;
            }
            export.range = range.clone();
            (self.slots.table).set_description(&export.handle, &export.description());
        }
        if !export.is_live() {
            let (keys, counter) = &mut self.nonces;
            *counter += 1;
            export.handle.nonce = keys.hash_one(*counter).clamp(1, handle::LASTING - 1);
            self.slots.table.publish(&export.handle);
        }
        Some(export.handle)
    }

    /// Records a buffer, whose handle has no id or nonce yet. A run comes with its `segments`.
    pub fn insert(&mut self, mut export: Export, segments: Vec<Segment>) -> Result<IpcHandle> {
        let range = export.range.clone();
        self.release(&range);
        let is_kept = |old: &Segment| {
            let index = segments.partition_point(|new| new.range.start < old.range.start);
            segments.get(index) == Some(old)
        };
        self.release_segments(&range, |old| !is_kept(old));
        for segment in segments {
            if !self.segments.contains_key(&segment.range.start) {
                let exported = ExportedSegment {
                    id: self.slots.take()?,
                    device: export.device,
                    segment,
                };
                self.segments.insert(exported.segment.range.start, exported);
            }
        }
        // A run that has grown and shrunk again gets its handle back, so that handles do not pile up.
        let mut earlier = self.earlier_runs.iter();
        let slot = match earlier.position(|slot| self.by_slot[slot].range == range) {
            Some(index) => self.earlier_runs.swap_remove(index),
            None => {
                export.handle.id = self.slots.take()?;
                let (table, slot) = (self.slots.table, export.handle.id.slot);
                table.set_description(&export.handle, &export.description());
                self.by_slot.insert(slot, export);
                slot
            }
        };
        self.by_base.insert(range.start, slot);
        self.issue(&range).ok_or(Error::StaleHandle)
    }

    /// Ends the handle of the buffer at `base`. Peers keep their mappings for the memory's next owner.
    pub fn revoke(&mut self, base: usize) -> PeerUse {
        let slot = self.by_base.get(&base);
        let Some(export) = slot.and_then(|slot| self.by_slot.get_mut(slot)) else {
            return PeerUse::Unused;
        };
        export.handle.nonce = 0;
        self.slots.table.revoke(export.handle.id)
    }

    /// Ends the buffers in `range`. The handle of a run is left to [`Self::release_segments`].
    pub fn release(&mut self, range: &Range<usize>) -> PeerMappings {
        let mut left = PeerMappings::None;
        while let Some(export) = { self.overlapping(range).next() } {
            let (base, slot) = (export.range.start, export.handle.id.slot);
            match export.source {
                Source::Run(_) => self.earlier_runs.push(slot),
                _ => left = self.end(slot),
            }
            self.by_base.remove(&base);
        }
        left
    }

    fn end(&mut self, slot: u32) -> PeerMappings {
        let Some(export) = self.by_slot.remove(&slot) else {
            return PeerMappings::None;
        };
        let peers = (self.slots).release(export.handle.id, export.device, export.range);
        self.given.end(slot, peers != PeerMappings::None);
        peers
    }

    /// Ends the segments in `range` that have gone, and the handles that cover one of them.
    pub fn release_segments(&mut self, range: &Range<usize>, is_gone: impl Fn(&Segment) -> bool) {
        let all = self.segments_in(range).map(|exported| &exported.segment);
        let gone = all.filter(|segment| is_gone(segment));
        let gone: Vec<Range<usize>> = gone.map(|segment| segment.range.clone()).collect();
        // The handles end first, because only the segments' importers are told.
        for piece in registry::merge_adjacent(gone.iter().rev().cloned()) {
            self.release(&piece);
            let covers = |slot: &mut u32| overlap(&self.by_slot[slot].range, &piece);
            let ended: Vec<u32> = self.earlier_runs.extract_if(.., covers).collect();
            ended.into_iter().for_each(|slot| _ = self.end(slot));
        }
        let has_lost_some = !gone.is_empty();
        for range in gone {
            if let Some(exported) = self.segments.remove(&range.start) {
                self.slots.release(exported.id, exported.device, range);
            }
        }
        if has_lost_some {
            let is_empty = |run: &Range<usize>| self.segments.range(run.clone()).next().is_none();
            (self.given).drop_remnants(|run| overlap(run, range) && is_empty(run));
        }
    }

    /// Gives the export that `handle` names, if the handle is current.
    pub fn check(&self, handle: &IpcHandle) -> Result<&Export> {
        let export = self.by_slot.get(&handle.id.slot);
        let export = export.filter(|export| export.handle.id == handle.id);
        let export = export.ok_or(Error::StaleHandle)?;
        if !export.handle.names_same_memory(handle) {
            return Err(handle::not_issued());
        }
        let is_current =
            handle.is_lasting() || (export.is_live() && export.handle.nonce == handle.nonce);
        match is_current && (patch::verify(Trust::MEMORY) || self.is_still_there(export)?) {
            true => Ok(export),
            false => Err(Error::StaleHandle),
        }
    }

    fn is_still_there(&self, export: &Export) -> Result<bool> {
        match export.source {
            Source::Run(_) => self
                .segments_in(&export.range)
                .try_fold(true, |all, one| Ok(all && one.segment.is_mapped()?)),
            _ => export.is_unchanged(),
        }
    }
}
