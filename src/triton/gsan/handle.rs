//! Making a segment that can be shared, and passing it to another process.

use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};

use super::segment::Segment;
use super::spare;
use crate::base::error::{Error, Result, invalid};
use crate::driver::Device;
use crate::driver::sys::{self, CUmemAllocationProp, CUmemFabricHandle};
use crate::driver::vmm::Physical;
use crate::lifecycle::pressure::{self, Request};
use crate::registry::Kind;

#[repr(u32)]
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum HandleType {
    Descriptor = sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
    Fabric = sys::CU_MEM_HANDLE_TYPE_FABRIC,
}

#[derive(Debug)]
pub enum Handle<Fd> {
    Descriptor(Fd),
    Fabric(CUmemFabricHandle),
}

pub type Exported = Handle<OwnedFd>;
pub type Received<'a> = Handle<BorrowedFd<'a>>;

impl HandleType {
    /// Exports `segment`, which was created for handles of type `self`. Fails if `wanted` is another type.
    pub(super) fn export(self, segment: &Segment, wanted: HandleType) -> Result<Exported> {
        let physical = &segment.physical;
        match self {
            _ if wanted != self => Err(invalid!(
                "the memory was created for {self:?} handles, not {wanted:?} ones: configure \
                 handle_type before the first allocation"
            )),
            HandleType::Descriptor => physical.export_descriptor().map(Handle::Descriptor),
            HandleType::Fabric => physical.export_fabric().map(Handle::Fabric),
        }
    }
}

impl Received<'_> {
    /// Maps the peer's memory at `range`, for `device`.
    pub(super) fn map(&self, range: Range<usize>, device: Device) -> Result<Segment> {
        let physical = match self {
            Handle::Descriptor(fd) => Physical::import_descriptor(*fd)?,
            Handle::Fabric(fabric) => Physical::import_fabric(fabric)?,
        };
        Segment::map(range, physical, device, Kind::Foreign, &spare::OWNER)
    }
}

/// Maps new memory at `range`, making room if need be. A refusal of fabric handles has no fallback.
pub(super) fn create(range: Range<usize>, properties: &CUmemAllocationProp) -> Result<Segment> {
    let (size, device) = (range.len(), Device(properties.location.id));
    let is_fabric = properties.requestedHandleTypes == HandleType::Fabric as u32;
    let created = pressure::make_room(Request::of(size, device), || {
        Physical::create(size, properties)
    });
    let physical = created.map_err(|error| {
        let cause = match error.driver_code() {
            Some(sys::CUDA_ERROR_NOT_PERMITTED) if is_fabric => {
                "operation not permitted; they need access to an IMEX channel"
            }
            Some(sys::CUDA_ERROR_NOT_SUPPORTED) if is_fabric => "operation not supported",
            _ => return error,
        };
        Error::Unsupported(format!("cannot create memory for fabric handles: {cause}"))
    })?;
    Segment::map(range, physical, device, Kind::Gsan, &spare::OWNER)
}
