//! Imported VMM memory. A mirror is our copy of one address reservation of an exporter, so that the
//! handles of a range that keeps growing share their segments and their addresses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use slab::Slab;

use super::exporter::{Client, Exporter, ImportRecord};
use crate::base::error::{Error, Result};
use crate::base::process::PrivateFd;
use crate::base::sync::{Map, Mutex, Rank, new_map};
use crate::driver::stream::RelaxedCapture;
use crate::driver::vmm::{self, Mapping, Physical, Reservation};
use crate::driver::{Device, PAGE};
use crate::ipc::protocol::description::ReservationId;
use crate::ipc::protocol::messages::{Fetched, Operation, malformed_reply};
use crate::registry::{self, imported, overlap};

type MirrorKey = (u64, ReservationId, Device);

struct Segment {
    // The fields drop in this order, so the exporter hears only once the memory is free.
    mapping: Mapping,
    record: ImportRecord,
}

struct Mirror {
    key: Option<MirrorKey>,
    segments: BTreeMap<usize, Segment>,
    views: Slab<Range<usize>>,
    /// Whether a held mapping here has ended, so that each segment stays for as long as the exporter has it.
    is_held: bool,
    reservation: Reservation,
}

struct Mirrors {
    all: Slab<Mirror>,
    /// The mirror for new views. An older one stays only while a mapping in use shows a replaced segment.
    newest: Map<MirrorKey, usize>,
}

/// The lock is held across driver calls, but never while waiting for an exporter or for the GPU.
static MIRRORS: Mutex<Mirrors> = Mutex::new(
    Rank::ImportMirrors,
    Mirrors {
        all: Slab::new(),
        newest: new_map(),
    },
);

/// The part of a mirror that one handle covers. A view keeps the segments in that part mapped.
pub struct View {
    mirror: usize,
    index: usize,
    pub range: Range<usize>,
    /// Whether the exporter's program made the segments, and so may unmap them one by one.
    pub is_run: bool,
}

/// What to import, and for whom.
pub struct Import<'a, 'b> {
    pub exporter: &'a Arc<Exporter>,
    pub client: &'a mut Client<'b>,
    /// The buffer's addresses in the exporter.
    pub buffer: Range<usize>,
    pub within: Option<ReservationId>,
    /// Whether segments may be missing, because the holder's message may lie in what is left of a run.
    pub allows_holes: bool,
    pub device: Device,
    pub accessors: &'a [Device],
    /// Closes a descriptor. That takes as long as the rest of the import, so the caller chooses the thread.
    pub close: fn(PrivateFd),
}

enum Filled {
    Completely,
    /// A segment that the exporter has replaced is in the way.
    Blocked,
}

impl Import<'_, '_> {
    /// Maps the buffer, in its reservation's newest mirror if the segments fit there, or else in a new one.
    pub fn open(mut self) -> Result<View> {
        if let Some(view) = self.view_in_newest_mirror()
            && let Filled::Completely = self.fill(&view)?
        {
            return Ok(view);
        }
        let (view, key) = self.view_in_new_mirror()?;
        let Filled::Completely = self.fill(&view)? else {
            return Err(malformed_reply());
        };
        if let Some(key) = key {
            let mut mirrors = MIRRORS.lock();
            mirrors.all[view.mirror].key = Some(key);
            mirrors.newest.insert(key, view.mirror);
        }
        Ok(view)
    }

    fn key(&self) -> Option<MirrorKey> {
        Some((self.exporter.id, self.within?, self.device))
    }

    fn offset(&self) -> usize {
        self.within
            .map_or(0, |within| self.buffer.start - within.start as usize)
    }

    fn view_in_newest_mirror(&self) -> Option<View> {
        let key = self.key()?;
        let mut mirrors = MIRRORS.lock();
        let mirror = *mirrors.newest.get(&key)?;
        let base = mirrors.all[mirror].reservation.range().start + self.offset();
        Some(mirrors.add_view(mirror, base, self))
    }

    /// Makes a mirror and a view in it, and gives a key only if the mirror spans the whole reservation.
    fn view_in_new_mirror(&self) -> Result<(View, Option<MirrorKey>)> {
        // An empty last page makes a copy that leaves the mirror fail, and not read another mapping.
        let reserve = |size: usize| Reservation::new(size.saturating_add(PAGE), 0);
        let whole = (self.within).and_then(|within| reserve(within.size as usize).ok());
        let (reservation, offset, key) = match whole {
            Some(reservation) => (reservation, self.offset(), self.key()),
            None => (reserve(self.buffer.len())?, 0, None),
        };
        let base = reservation.range().start + offset;
        imported::mark(reservation.range());
        let mut mirrors = MIRRORS.lock();
        let mirror = mirrors.all.insert(Mirror {
            key: None,
            segments: BTreeMap::new(),
            views: Slab::new(),
            is_held: false,
            reservation,
        });
        Ok((mirrors.add_view(mirror, base, self), key))
    }

    /// Maps the view's missing segments, one at a time so that descriptors do not pile up.
    fn fill(&mut self, view: &View) -> Result<Filled> {
        let mut next = view.range.start;
        loop {
            next = MIRRORS.lock().all[view.mirror].end_of_current_segments(next, view.range.end);
            if next >= view.range.end {
                return Ok(Filled::Completely);
            }
            let offset = next - view.range.start;
            let (fetched, fd) = self.client.ask::<Fetched>(Operation::Fetch, offset)?;
            let end = next.checked_add(fetched.size as usize);
            let end = end.filter(|&end| next < end && end <= view.range.end);
            let range = next..end.ok_or_else(malformed_reply)?;
            if fetched.id == Fetched::HOLE {
                if !self.allows_holes {
                    return Err(Error::StaleHandle);
                }
                next = range.end;
                continue;
            }
            let record = self.exporter.record_import(fetched.id);
            let physical = match &fd {
                Some(fd) => Physical::import_descriptor(fd.get().map_err(|_| malformed_reply())?),
                None => Physical::import_fabric(&fetched.driver_handle),
            }?;
            let mut mirrors = MIRRORS.lock();
            let mirror = &mut mirrors.all[view.mirror];
            if mirror.end_of_current_segments(next, range.end) == next {
                if mirror.segments_in(&range).next().is_some() {
                    return Ok(Filled::Blocked);
                }
                mirror.map(range.clone(), &physical, record, self.accessors)?;
            }
            drop((mirrors, physical));
            fd.into_iter().for_each(self.close);
            next = range.end;
        }
    }
}

impl Mirrors {
    fn add_view(&mut self, mirror: usize, base: usize, import: &Import) -> View {
        let range = base..base + import.buffer.len();
        View {
            mirror,
            index: self.all[mirror].views.insert(range.clone()),
            range,
            is_run: import.within.is_some(),
        }
    }

    /// Unmaps the segments in `range` that nobody needs, and drops the mirror if that empties it.
    fn unmap_unneeded(&mut self, index: usize, range: Range<usize>) {
        let mirror = &mut self.all[index];
        let mut views: Vec<Range<usize>> = mirror.views.iter().map(|(_, v)| v.clone()).collect();
        views.sort_unstable_by_key(|view| view.start);
        views.push(range.end..range.end);
        let mut next = range.start;
        for view in views {
            let gap = next..view.start.min(range.end);
            if !gap.is_empty() {
                mirror.unmap_unless_held(gap);
            }
            next = next.max(view.end);
        }
        if mirror.views.is_empty() && mirror.segments.is_empty() {
            imported::unmark(mirror.reservation.range());
            if let Some(key) = mirror
                .key
                .filter(|key| self.newest.get(key) == Some(&index))
            {
                self.newest.remove(&key);
            }
            self.all.remove(index);
        }
    }
}

impl Mirror {
    fn segments_in(&self, range: &Range<usize>) -> impl Iterator<Item = &Segment> {
        let below_end = self.segments.range(..range.end).rev();
        below_end
            .map(|(_, segment)| segment)
            .take_while(|segment| overlap(&segment.mapping.range(), range))
    }

    /// Gives the end of the contiguous segments from `next` that are mapped here and not yet released.
    fn end_of_current_segments(&self, mut next: usize, end: usize) -> usize {
        for (&start, segment) in self.segments.range(next..end) {
            if start != next || segment.record.is_released() {
                break;
            }
            next = segment.mapping.range().end;
        }
        next
    }

    fn map(
        &mut self,
        range: Range<usize>,
        physical: &Physical,
        record: ImportRecord,
        accessors: &[Device],
    ) -> Result<()> {
        let segment = Segment {
            mapping: Mapping::new(range.clone(), physical)?,
            record,
        };
        vmm::grant_access(range.clone(), accessors)?;
        self.segments.insert(range.start, segment);
        registry::forget_with_adjacent_runs(range);
        Ok(())
    }

    fn unmap_unless_held(&mut self, range: Range<usize>) {
        let all = self.segments.range(range);
        let unneeded = all.filter(|(_, segment)| !self.is_held || segment.record.is_released());
        let ranges: Vec<_> = unneeded.map(|(_, one)| one.mapping.range()).collect();
        for range in ranges {
            let segment = self.segments.remove(&range.start);
            registry::departing(range.clone(), || drop(segment));
            registry::forget_with_adjacent_runs(range);
        }
    }
}

impl View {
    /// Ends the view, and keeps each segment mapped for as long as the exporter has it.
    pub fn hold_segments(self) {
        MIRRORS.lock().all[self.mirror].is_held = true;
    }
}

impl Drop for View {
    fn drop(&mut self) {
        let mut mirrors = MIRRORS.lock();
        mirrors.all[self.mirror].views.remove(self.index);
        mirrors.unmap_unneeded(self.mirror, self.range.clone());
    }
}

/// Unmaps the held segments that their exporters have released.
pub fn unmap_released_segments() {
    let mut mirrors = MIRRORS.lock();
    let all = mirrors.all.iter();
    let held = all.filter(|(_, mirror)| mirror.is_held);
    let held: Vec<_> = held
        .map(|(index, mirror)| (index, mirror.reservation.range()))
        .collect();
    for (index, range) in held {
        let _relaxed = RelaxedCapture::enter();
        mirrors.unmap_unneeded(index, range);
    }
}
