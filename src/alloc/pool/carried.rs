//! VMM memory at the addresses of chunks that a reset has ended.

use std::ops::Range;
use std::sync::Arc;

use crate::base::error::Result;
use crate::base::sync::{Map, Mutex, Rank, new_map};
use crate::driver::Device;
use crate::driver::vmm::{self, Mapping, Physical, Reservation};

/// Driver 580 takes addresses from the system in these steps, and rounds a hint for new ones up.
const STEP: usize = 32 << 20;

/// By their starts. Each mapping goes before its reservation.
static MAPPED: Mutex<Map<usize, (Mapping, Arc<Reservation>)>> = Mutex::new(Rank::Leaf, new_map());

/// Reserves the whole steps around these ranges, as far as those are free.
pub fn reserve_around(ranges: impl Iterator<Item = Range<usize>>) -> Vec<Arc<Reservation>> {
    let widen = |range: Range<usize>| range.start / STEP * STEP..range.end.next_multiple_of(STEP);
    let mut widened: Vec<Range<usize>> = ranges.map(widen).collect();
    widened.sort_unstable_by_key(|range| range.start);
    widened.dedup_by(|next, last| {
        let overlaps = next.start < last.end;
        last.end = last.end.max(if overlaps { next.end } else { 0 });
        overlaps
    });
    let reserved = widened.into_iter().flat_map(Reservation::exactly);
    reserved.map(Arc::new).collect()
}

pub fn map(
    range: Range<usize>,
    physical: &Physical,
    devices: &[Device],
    reserved: &[Arc<Reservation>],
) -> Result<()> {
    let reservation = match reserved.iter().find(|it| it.range().contains(&range.start)) {
        Some(around) => around.clone(),
        None => Arc::new(Reservation::exactly(range.clone())?),
    };
    let mapping = Mapping::new(range.clone(), physical)?;
    vmm::grant_access(range.clone(), devices)?;
    MAPPED.lock().insert(range.start, (mapping, reservation));
    Ok(())
}

pub fn unmap(start: usize) {
    let mapped = MAPPED.lock().remove(&start);
    drop(mapped);
}
