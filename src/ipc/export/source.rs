//! Which memory can be exported, and what the driver gives for each kind.

use crate::base::error::{Error, Result, invalid};
use crate::base::process::PrivateFd;
use crate::driver::pointer::{self, Attributes};
use crate::driver::sharing::{self, Pool};
use crate::driver::sys::{CU_MEM_HANDLE_TYPE_FABRIC, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR};
use crate::driver::vmm::Physical;
use crate::ipc::protocol::description::{ReservationId, Transport};
use crate::order::contexts;
use crate::registry::{self, Entry, Kind};

/// An exported buffer may have this many VMM segments.
const MAX_SEGMENTS: usize = 1 << 16;
/// Driver 580 crashes when it imports an allocation that touches more than 164 of its pool's 32 MiB
/// chunks. One of this size never does, wherever it starts.
const MAX_POOL_BYTES: usize = 163 * (32 << 20);

/// How memory is shared. A source holds no descriptor or reference: each is made when a peer asks.
pub enum Source {
    Malloc([u8; 64]),
    Pool(Pool),
    /// One of gpumem's allocators made the segments, and frees them together.
    Block(Vec<Segment>),
    /// The program maps and unmaps the segments of this reservation one by one.
    Run(ReservationId),
}

#[derive(Clone, PartialEq, Eq)]
pub struct Segment {
    pub range: std::ops::Range<usize>,
    buffer_id: u64,
    /// Whether the segment can go by descriptor. A fabric handle needs a permission at the importer too.
    has_descriptor: bool,
}

fn has_descriptor(attributes: &Attributes) -> bool {
    attributes.handle_types & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR != 0
}

fn attributes_of(address: usize) -> Result<Attributes> {
    pointer::attributes(address)?.ok_or_else(|| invalid!("{address:#x} has been freed"))
}

fn refuse<T>(buffer: &Entry, why: &str) -> Result<T> {
    let base = buffer.range.start;
    Err(Error::Unsupported(format!(
        "{base:#x} cannot be exported: {why}"
    )))
}

/// Why memory of the driver's pools has no handle, and what to do about it.
pub const POOL_ADVICE: &str = "it is stream-ordered (cudaMallocAsync) memory of the driver's, from a pool that is not \
    exportable; set GPUMEM_POOL=on, which serves such memory outside graphs while the device has room, or use cudaMalloc or \
    ncclMemAlloc";

fn pool_of(buffer: &Entry) -> Result<Pool> {
    let attributes = attributes_of(buffer.range.start)?;
    match attributes.pool.filter(|_| has_descriptor(&attributes)) {
        Some(_) if buffer.range.len() > MAX_POOL_BYTES => Err(Error::Limit(format!(
            "{:#x} cannot be exported: the driver can crash a process that imports more than {} MiB \
             of a pool in one allocation; use cudaMalloc or ncclMemAlloc",
            buffer.range.start,
            MAX_POOL_BYTES >> 20
        ))),
        Some(pool) => Ok(Pool(pool)),
        None => refuse(buffer, POOL_ADVICE),
    }
}

/// Gives the VMM segments of `buffer`, and fails if any of them has no shareable handle type.
pub fn segments_of(buffer: &Entry) -> Result<Vec<Segment>> {
    let found = registry::segments(buffer.range.clone())?;
    let shareable = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR | CU_MEM_HANDLE_TYPE_FABRIC;
    if found.is_empty() || found.iter().any(|one| one.handle_types & shareable == 0) {
        return refuse(
            buffer,
            "it has a VMM segment with no shareable handle type; create it with \
             requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR",
        );
    }
    if found.len() > MAX_SEGMENTS {
        return Err(Error::Limit(format!(
            "{:#x} has more than {MAX_SEGMENTS} segments",
            buffer.range.start
        )));
    }
    let segment = |found: &Attributes| Segment {
        range: found.mapping.clone(),
        buffer_id: found.buffer_id,
        has_descriptor: has_descriptor(found),
    };
    Ok(found.iter().map(segment).collect())
}

pub fn why_not_exportable(buffer: &Entry) -> Option<Error> {
    match buffer.kind {
        Kind::Malloc | Kind::Nccl => None,
        Kind::Vmm => segments_of(buffer).err(),
        _ => Source::of(buffer).err(),
    }
}

/// Gives the raw fabric handle of a buffer that is one VMM segment.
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
        let base = buffer.range.start;
        let refuse = |why| refuse(buffer, why);
        match buffer.kind {
            Kind::Pageable | Kind::Pinned => refuse("it is host memory"),
            Kind::Managed => {
                refuse("it is managed memory, which CUDA cannot share between processes")
            }
            Kind::Foreign => refuse("it is imported from another process, or a module's variable"),
            Kind::Graph => refuse("it belongs to a CUDA graph; use cudaMalloc or ncclMemAlloc"),
            Kind::Malloc => {
                let primary = || contexts::primary(buffer.location.device);
                let context = attributes_of(base)?.context.map_or_else(primary, Ok)?;
                let _entered = context.enter()?;
                sharing::get_ipc_handle(base).map(Source::Malloc)
            }
            Kind::Pooled => pool_of(buffer).map(Source::Pool),
            Kind::Nccl | Kind::Gsan => segments_of(buffer).map(Source::Block),
            Kind::Vmm => {
                // A run may cross into reservations that were placed against its first one.
                let last = attributes_of(buffer.range.end - 1)?.range;
                let reservation = attributes_of(base)?.range.start..last.end;
                Ok(Source::Run(ReservationId {
                    start: reservation.start as u64,
                    size: reservation.len() as u64,
                }))
            }
        }
    }

    pub fn transport(&self) -> Transport {
        match *self {
            Source::Malloc(handle) => Transport::Malloc(handle),
            Source::Pool(_) => Transport::Pool,
            Source::Block(_) => Transport::Vmm(None),
            Source::Run(reservation) => Transport::Vmm(Some(reservation)),
        }
    }
}

impl Segment {
    /// Asks the driver whether the segment is still there.
    pub fn is_mapped(&self) -> Result<bool> {
        Ok(pointer::buffer_id(self.range.start)? == Some(self.buffer_id))
    }

    /// Gives the segment's descriptor, or else its fabric handle. Fails as stale if the segment has gone.
    pub fn export(&self) -> Result<([u8; 64], Option<PrivateFd>)> {
        let physical = Physical::mapped_at(self.range.start);
        // The program may have replaced the segment a moment ago, and not have told us yet.
        if !self.is_mapped()? {
            return Err(Error::StaleHandle);
        }
        match self.has_descriptor {
            true => Ok((
                [0; 64],
                Some(PrivateFd::new(physical?.export_descriptor()?)),
            )),
            false => Ok((physical?.export_fabric()?, None)),
        }
    }
}
