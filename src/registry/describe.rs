//! Works out from the driver's attributes what buffer an address belongs to.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;

use rangemap::RangeSet;

use super::entry::{Buffer, Kind};
use super::records::find;
use super::{imported, vmm};
use crate::base::error::Result;
use crate::driver::pointer::{self, Attributes, MemoryType};
use crate::driver::vmm::Physical;

#[derive(Debug, Clone)]
pub struct Description {
    pub buffer: Buffer,
    /// Whether the buffer's entry holds for all of its addresses, until a call that we intercept.
    pub can_be_recorded: bool,
}

/// Asks the driver which buffer holds `address`. Gives `None` where CUDA has no memory.
pub fn describe(address: usize) -> Result<Option<Description>> {
    let Some(attributes) = pointer::attributes(address)? else {
        return Ok(None);
    };
    if is_vmm(&attributes)? {
        return describe_run(attributes).map(Some);
    }
    let kind = match attributes.location.memory {
        MemoryType::Host => Kind::Pinned,
        MemoryType::Managed if attributes.context.is_some() => Kind::Managed,
        MemoryType::Managed => Kind::Foreign,
        _ if attributes.has_legacy_ipc => Kind::Malloc,
        _ if attributes.pool.is_some() && !imported::contains(address) => Kind::Pooled,
        _ if attributes.pool.is_none() && attributes.context.is_none() => Kind::Graph,
        _ => Kind::Foreign,
    };
    Ok(Some(Description {
        buffer: Buffer {
            context: attributes.context,
            driver_id: attributes.buffer_id,
            ..Buffer::new(attributes.range.clone(), attributes.location, kind)
        },
        can_be_recorded: kind != Kind::Graph,
    }))
}

fn is_vmm(attributes: &Attributes) -> Result<bool> {
    if attributes.context.is_some() || attributes.pool.is_some() || attributes.has_legacy_ipc {
        return Ok(false);
    }
    let (range, mapping) = (&attributes.range, &attributes.mapping);
    if attributes.location.memory == MemoryType::Managed
        || mapping.start < range.start
        || range.end < mapping.end
    {
        return Ok(false);
    }
    if attributes.handle_types != 0 || imported::contains(mapping.start) {
        return Ok(true);
    }
    // Only a graph's allocation that fills its mapping looks the same, and that has no handle.
    match Physical::mapped_at(attributes.mapping.start) {
        Ok(_) => Ok(true),
        Err(error) if error.driver_code() == Some(crate::driver::sys::CUDA_ERROR_INVALID_VALUE) => {
            Ok(false)
        }
        Err(error) => Err(error),
    }
}

/// The segments of VMM memory that follow each other from the start of `range`, up to its end or
/// the first gap.
pub fn segments(range: Range<usize>) -> Result<Vec<Attributes>> {
    let mut found = Vec::new();
    let mut next = range.start;
    while next < range.end {
        match pointer::attributes(next)?.filter(|segment| segment.mapping.end > next) {
            Some(segment) => {
                next = segment.mapping.end;
                found.push(segment);
            }
            None => break,
        }
    }
    Ok(found)
}

/// Gives the mapped segment at `neighbour`, the first address beyond one end of `segment`, if a buffer
/// could go on into it.
fn segment_beside(segment: &Attributes, neighbour: usize) -> Result<Option<Attributes>> {
    if !vmm::reach_of(segment.range.clone()).contains(&neighbour) {
        return Ok(None);
    }
    let is_beside = |other: &Attributes| {
        let is_segment = other.context.is_none() && other.pool.is_none();
        // A block of gpumem's that a reservation was placed against stays a buffer of its own.
        let is_block = find(neighbour).is_some_and(|it| matches!(it.kind, Kind::Nccl | Kind::Gsan));
        // Such a reservation's other end can also touch a peer's memory by chance.
        let is_alike = imported::contains(neighbour) == imported::contains(segment.mapping.start);
        let is_same_buffer = segment.range.contains(&neighbour) || (is_alike && !is_block);
        is_segment && is_same_buffer && other.mapping.contains(&neighbour)
    };
    Ok(pointer::attributes(neighbour)?.filter(is_beside))
}

/// Gives the contiguous segments around `segment`, in order, but stops once it has `most`.
pub fn run_around(segment: Attributes, most: usize) -> Result<VecDeque<Attributes>> {
    let mut run = VecDeque::from([segment]);
    while run.len() < most
        && let Some(before) = segment_beside(&run[0], run[0].mapping.start - 1)?
    {
        run.push_front(before);
    }
    while let Some(last) = run.back().filter(|_| run.len() < most)
        && let Some(after) = segment_beside(last, last.mapping.end)?
    {
        run.push_back(after);
    }
    Ok(run)
}

/// Describes the buffer of a VMM address, which is the whole run of contiguous segments around it.
fn describe_run(attributes: Attributes) -> Result<Description> {
    let run = run_around(attributes.clone(), usize::MAX)?;
    let (start, end) = (run[0].mapping.start, run[run.len() - 1].mapping.end);

    let kind_of = |segment: &Attributes| match segment.location.memory {
        _ if imported::contains(segment.mapping.start) => Kind::Foreign,
        MemoryType::Host => Kind::Pinned,
        _ => Kind::Vmm,
    };
    let kind = kind_of(&attributes);
    let mut ids = DefaultHasher::new();
    run.iter()
        .for_each(|segment| segment.buffer_id.hash(&mut ids));
    Ok(Description {
        buffer: Buffer {
            driver_id: ids.finish(),
            ..Buffer::new(start..end, attributes.location, kind)
        },
        can_be_recorded: run
            .iter()
            .all(|s| s.location == attributes.location && kind_of(s) == kind),
    })
}

/// Joins the ranges that touch, and gives them in order. None may be empty.
pub fn merge_adjacent(ranges: impl Iterator<Item = Range<usize>>) -> Vec<Range<usize>> {
    RangeSet::from_iter(ranges).into_iter().collect()
}
