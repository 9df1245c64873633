//! Virtual memory management. Each step is a value that undoes itself, so a failure rolls back.

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use super::Device;
use super::api::*;
use super::loader::{entry_points, output, release_with_retry};
use super::pointer::{while_nothing_is_asked, while_nothing_is_unmapped};
use super::sys::{self, CUmemAccessDesc, CUmemAllocationProp, CUmemFabricHandle, CUmemLocation};
use crate::base::error::{Error, Result, retry_once};

entry_points! { unobserved;
    fn cuMemGetAllocationGranularity(bytes: &mut usize, properties: &CUmemAllocationProp, option: i32);
}

/// Driver 580 takes addresses from the system in these steps, and rounds a hint for new ones up.
pub const ADDRESS_STEP: usize = 32 << 20;

/// Widens sorted ranges to whole steps, and joins those that then overlap.
pub fn widen<'a>(ranges: impl Iterator<Item = &'a Range<usize>>, step: usize) -> Vec<Range<usize>> {
    let widen = |range: &Range<usize>| range.start / step * step..range.end.next_multiple_of(step);
    let mut widened: Vec<Range<usize>> = ranges.map(widen).collect();
    widened.dedup_by(|next, last| {
        let overlaps = next.start < last.end;
        last.end = last.end.max(if overlaps { next.end } else { 0 });
        overlaps
    });
    widened
}

pub(super) fn location(device: Device) -> CUmemLocation {
    CUmemLocation {
        r#type: sys::CU_MEM_LOCATION_TYPE_DEVICE,
        id: device.0,
    }
}

pub fn properties(device: Device, handle_types: u32, rdma: bool) -> CUmemAllocationProp {
    let mut properties = CUmemAllocationProp {
        r#type: sys::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: handle_types,
        location: location(device),
        ..Default::default()
    };
    properties.allocFlags.gpuDirectRDMACapable = rdma.into();
    properties
}

/// Gives the granularity of such memory. `option` is a `CU_MEM_ALLOC_GRANULARITY_` constant.
pub fn granularity(properties: &CUmemAllocationProp, option: i32) -> Result<usize> {
    output(|bytes| cuMemGetAllocationGranularity(bytes, properties, option))
}

pub(super) fn read_write(devices: &[Device]) -> Vec<CUmemAccessDesc> {
    let describe = |&device| CUmemAccessDesc {
        location: location(device),
        flags: sys::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    devices.iter().map(describe).collect()
}

pub fn grant_access(range: Range<usize>, devices: &[Device]) -> Result<()> {
    let access = read_write(devices);
    // SAFETY: the array has that many elements.
    unsafe { cuMemSetAccess(range.start, range.len(), access.as_ptr(), access.len()) }
}

/// One reference to physical memory.
#[derive(Debug)]
pub struct Physical(u64);

impl Physical {
    pub fn create(size: usize, properties: &CUmemAllocationProp) -> Result<Physical> {
        // SAFETY: the properties are valid for the call.
        output(|handle| unsafe { cuMemCreate(handle, size, std::ptr::from_ref(properties), 0) })
            .map(Physical)
    }

    pub fn mapped_at(address: usize) -> Result<Physical> {
        while_nothing_is_unmapped(|| output(|handle| cuMemRetainAllocationHandle(handle, address)))
            .map(Physical)
    }

    pub fn export_descriptor(&self) -> Result<OwnedFd> {
        let kind = sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        let mut fd = -1;
        // SAFETY: this kind writes one `int`, a new descriptor that is ours to close.
        unsafe {
            cuMemExportToShareableHandle((&raw mut fd).cast::<c_void>(), self.0, kind, 0)?;
            Ok(OwnedFd::from_raw_fd(fd))
        }
    }

    pub fn export_fabric(&self) -> Result<CUmemFabricHandle> {
        let kind = sys::CU_MEM_HANDLE_TYPE_FABRIC;
        let mut fabric = [0; 64];
        // SAFETY: this kind writes one fabric handle.
        unsafe {
            cuMemExportToShareableHandle((&raw mut fabric).cast::<c_void>(), self.0, kind, 0)
        }?;
        Ok(fabric)
    }

    /// Whether the program's `handle` can be sent to another process.
    pub fn is_exportable(handle: u64) -> bool {
        let borrowed = std::mem::ManuallyDrop::new(Physical(handle));
        borrowed.export_descriptor().is_ok() || borrowed.export_fabric().is_ok()
    }

    pub fn import_descriptor(fd: BorrowedFd) -> Result<Physical> {
        let kind = sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        let shared = fd.as_raw_fd() as usize;
        // SAFETY: this kind takes the descriptor's number in place of a pointer.
        output(|handle| unsafe { cuMemImportFromShareableHandle(handle, shared, kind) })
            .map(Physical)
    }

    pub fn import_fabric(fabric: &CUmemFabricHandle) -> Result<Physical> {
        let kind = sys::CU_MEM_HANDLE_TYPE_FABRIC;
        let shared = fabric.as_ptr() as usize;
        // SAFETY: this kind reads one fabric handle.
        output(|handle| unsafe { cuMemImportFromShareableHandle(handle, shared, kind) })
            .map(Physical)
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        release_with_retry(|| cuMemRelease(self.0));
    }
}

/// A reserved range of device addresses, which must outlive the mappings in it.
#[derive(Debug)]
pub struct Reservation(Range<usize>);

impl Reservation {
    pub fn new(size: usize, alignment: usize) -> Result<Reservation> {
        let base = output(|base| cuMemAddressReserve(base, size, alignment, 0, 0))?;
        Ok(Reservation(base..base + size))
    }

    /// Reserves exactly `range`, or fails if the driver gives other addresses.
    pub fn exactly(range: Range<usize>) -> Result<Reservation> {
        let base = output(|base| cuMemAddressReserve(base, range.len(), 0, range.start, 0))?;
        let reservation = Some(Reservation(base..base + range.len())).filter(|it| it.0 == range);
        reservation.ok_or_else(|| Error::Unsupported("its addresses are taken".into()))
    }

    pub fn range(&self) -> Range<usize> {
        self.0.clone()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        while_nothing_is_asked(|| {
            release_with_retry(|| cuMemAddressFree(self.0.start, self.0.len()))
        });
    }
}

/// The whole of a [`Physical`] at an address. A mapping keeps the memory alive without the handle.
#[derive(Debug)]
pub struct Mapping(Range<usize>);

impl Mapping {
    pub fn new(range: Range<usize>, physical: &Physical) -> Result<Mapping> {
        while_nothing_is_asked(|| cuMemMap(range.start, range.len(), 0, physical.0, 0))?;
        Ok(Mapping(range))
    }

    pub fn range(&self) -> Range<usize> {
        self.0.clone()
    }

    /// Unmaps as a drop would, but tells the caller whether the addresses can be used again.
    pub fn unmap(self) -> Result<()> {
        let range = ManuallyDrop::new(self).range();
        while_nothing_is_asked(|| cuMemUnmap(range.start, range.len()))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        while_nothing_is_asked(|| release_with_retry(|| cuMemUnmap(self.0.start, self.0.len())));
    }
}

/// An allocation as NCCL builds one: a handle that stays open, mapped over all of its reservation.
#[derive(Debug)]
pub struct WholeAllocation {
    // Fields drop in this order.
    mapping: Mapping,
    physical: Physical,
    _reservation: Reservation,
}

impl WholeAllocation {
    pub fn map(
        physical: Physical,
        size: usize,
        alignment: usize,
        devices: &[Device],
    ) -> Result<Self> {
        let reservation = Reservation::new(size, alignment)?;
        let mapping = Mapping::new(reservation.range(), &physical)?;
        grant_access(mapping.range(), devices)?;
        Ok(WholeAllocation {
            mapping,
            physical,
            _reservation: reservation,
        })
    }

    /// Takes over what stock NCCL built at `range`, including its open handle.
    pub fn adopt(range: Range<usize>) -> Result<Self> {
        let retained = Physical::mapped_at(range.start)?;
        Ok(WholeAllocation {
            mapping: Mapping(range.clone()),
            physical: Physical(retained.0),
            _reservation: Reservation(range),
        })
    }

    pub fn range(&self) -> Range<usize> {
        self.mapping.range()
    }

    /// Gives the allocation's handle, and leaves the memory allocated until [`Self::release`].
    pub fn into_handle(self) -> u64 {
        ManuallyDrop::new(self).physical.0
    }

    /// Frees what [`Self::into_handle`] left. If the unmap fails, the allocation stays whole.
    pub fn release(range: Range<usize>, handle: u64) -> Result<()> {
        retry_once(|| Mapping(range.clone()).unmap())?;
        drop((Physical(handle), Reservation(range)));
        Ok(())
    }
}
