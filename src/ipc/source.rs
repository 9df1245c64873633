//! How each kind of memory is handed to another process.

use std::ops::Range;

use super::wire::{self, Reply};
use crate::driver::pointer::{self, Attributes};
use crate::driver::sharing::{self, Pool};
use crate::driver::sys::{CU_MEM_HANDLE_TYPE_FABRIC, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR};
use crate::driver::vmm::Physical;
use crate::error::{Error, Result};
use crate::intercept::contexts;
use crate::process::PrivateFd;
use crate::registry::{self, Entry, Kind};

/// The most VMM segments in one exported buffer.
pub const MAX_SEGMENTS: usize = 1 << 16;

/// Holds no descriptor and no reference to the memory: each is made when a peer asks.
pub enum Source {
    Legacy([u8; 64]),
    Segments(Vec<Segment>),
    Pool(Pool),
}

pub struct Segment {
    range: Range<usize>,
    buffer_id: u64,
    /// A descriptor is preferred, since a fabric handle needs a permission at the importer too.
    has_descriptor: bool,
}

enum Plan {
    Legacy(Attributes),
    Ready(Source),
}

fn has_descriptor(attributes: &Attributes) -> bool {
    attributes.handle_types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR != 0
}

fn attributes_of(address: usize) -> Result<Attributes> {
    pointer::attributes(address)?
        .ok_or_else(|| crate::error::invalid!("{address:#x} has been freed"))
}

fn plan(buffer: &Entry) -> Result<Plan> {
    let base = buffer.range.start;
    let refuse = |why: &str| {
        Err(Error::Unsupported(format!(
            "{base:#x} cannot be exported: {why}"
        )))
    };
    match buffer.kind {
        Kind::Pageable | Kind::Pinned => refuse("it is host memory"),
        Kind::Managed => refuse("it is managed memory, which CUDA cannot share between processes"),
        Kind::Foreign => refuse("it is imported from another process, or a module's variable"),
        Kind::Graph => refuse("it belongs to a CUDA graph; use cudaMalloc or ncclMemAlloc"),
        Kind::Plain => attributes_of(base).map(Plan::Legacy),
        Kind::Pooled => {
            let attributes = attributes_of(base)?;
            match attributes.pool.filter(|_| has_descriptor(&attributes)) {
                Some(pool) => Ok(Plan::Ready(Source::Pool(Pool(pool)))),
                None => refuse(
                    "it is stream-ordered (cudaMallocAsync) memory from a pool that is not \
                     exportable; use cudaMalloc, ncclMemAlloc, or a pool created with handleTypes \
                     = cudaMemHandleTypePosixFileDescriptor",
                ),
            }
        }
        Kind::Vmm | Kind::Block | Kind::Arena => {
            let found = registry::segments(buffer.range.clone())?;
            let shareable = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | CU_MEM_HANDLE_TYPE_FABRIC;
            if found.is_empty()
                || found
                    .iter()
                    .any(|segment| segment.handle_types & shareable == 0)
            {
                return refuse(
                    "it has a VMM segment with no shareable handle type; create it with \
                     requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
                );
            }
            if found.len() > MAX_SEGMENTS {
                return Err(Error::Limit(format!(
                    "{base:#x} has more than {MAX_SEGMENTS} segments"
                )));
            }
            let segment = |found: &Attributes| Segment {
                range: found.mapping.clone(),
                buffer_id: found.buffer_id,
                has_descriptor: has_descriptor(found),
            };
            Ok(Plan::Ready(Source::Segments(
                found.iter().map(segment).collect(),
            )))
        }
    }
}

pub fn why_not_exportable(buffer: &Entry) -> Option<Error> {
    match buffer.kind {
        Kind::Plain | Kind::Block => None,
        _ => plan(buffer).err(),
    }
}

/// The raw fabric handle of a buffer that is one VMM segment.
pub fn export_fabric(buffer: &Entry) -> Result<[u8; 64]> {
    let base = buffer.range.start;
    let attributes = attributes_of(base)?;
    let is_one_segment = attributes.mapping == buffer.range && attributes.pool.is_none();
    if !is_one_segment || attributes.handle_types & CU_MEM_HANDLE_TYPE_FABRIC == 0 {
        return Err(Error::Unsupported(format!(
            "{base:#x} has no fabric handle: that takes one VMM segment, created where fabric \
             handles are supported and permitted"
        )));
    }
    Physical::mapped_at(base)?.export_fabric()
}

impl Source {
    pub fn of(buffer: &Entry) -> Result<Source> {
        match plan(buffer)? {
            Plan::Ready(source) => Ok(source),
            Plan::Legacy(attributes) => {
                let context = attributes
                    .context
                    .map_or_else(|| contexts::primary(buffer.location.device), Ok);
                let _entered = context?.enter()?;
                sharing::export_legacy(buffer.range.start).map(Source::Legacy)
            }
        }
    }

    pub fn has_segments(&self) -> bool {
        matches!(self, Source::Segments(segments) if !segments.is_empty())
    }

    /// Drops the segments in `range` that the driver no longer has, and gives their merged ranges.
    pub fn take_unmapped(&mut self, range: &Range<usize>) -> Vec<Range<usize>> {
        let Source::Segments(segments) = self else {
            return Vec::new();
        };
        let is_gone = |segment: &mut Segment| {
            registry::overlap(&segment.range, range)
                && pointer::buffer_id(segment.range.start)
                    .is_ok_and(|id| id != Some(segment.buffer_id))
        };
        registry::merge_adjacent(
            segments
                .extract_if(.., is_gone)
                .map(|segment| segment.range),
        )
    }

    /// The reply for segment `index` of `buffer`, and the descriptor that goes with it.
    pub fn share(&self, buffer: &Range<usize>, index: u32) -> Result<(Reply, Option<PrivateFd>)> {
        let (mut segment_count, mut segment_size) = (1, buffer.len());
        let (mut reply, fd) = match self {
            Source::Legacy(handle) => (Reply::new(wire::LEGACY, handle), None),
            Source::Pool(pool) => {
                let fd = PrivateFd::new(pool.export()?);
                (
                    Reply::new(wire::POOL, &Pool::export_pointer(buffer.start)?),
                    Some(fd),
                )
            }
            Source::Segments(segments) => {
                let segment = segments
                    .get(index as usize)
                    .ok_or_else(super::ticket::altered)?;
                (segment_count, segment_size) = (segments.len(), segment.range.len());
                let physical = Physical::mapped_at(segment.range.start)?;
                if segment.has_descriptor {
                    let fd = PrivateFd::new(physical.export_descriptor()?);
                    (Reply::new(wire::DESCRIPTOR, &[]), Some(fd))
                } else {
                    (Reply::new(wire::FABRIC, &physical.export_fabric()?), None)
                }
            }
        };
        reply.segment_count = segment_count as u32;
        reply.segment_size = segment_size as u64;
        reply.total_size = buffer.len() as u64;
        Ok((reply, fd))
    }
}
