//! Sharing that is not VMM: CUDA's own IPC for `cudaMalloc` memory, and stream-ordered pools.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use super::loader::{entry_points, output};
use super::sys::{self, CUipcMemHandle, CUmemAccessDesc, CUmemPoolPtrExportData};
use super::{Device, vmm};
use crate::error::Result;
use crate::sync::Mutex;

entry_points! { unobserved;
    fn cuIpcGetMemHandle(handle: &mut CUipcMemHandle, address: usize);
    fn cuIpcOpenMemHandle_v2(address: &mut usize, handle: CUipcMemHandle, flags: u32);
    fn cuIpcCloseMemHandle(address: usize);
    fn cuMemPoolExportToShareableHandle(fd: &mut i32, pool: Pool, kind: u32, flags: u64);
    fn cuMemPoolImportFromShareableHandle(pool: &mut usize, fd: usize, kind: u32, flags: u64);
    fn cuMemPoolExportPointer(data: &mut CUmemPoolPtrExportData, address: usize);
    fn cuMemPoolImportPointer(address: &mut usize, pool: Pool, data: &mut CUmemPoolPtrExportData);
    fn cuMemPoolDestroy(pool: Pool);
    fn cuMemFree_v2(address: usize);
    unsafe fn cuMemPoolSetAccess(pool: Pool, access: *const CUmemAccessDesc, count: usize);
}

/// Needs a current context.
pub fn export_legacy(address: usize) -> Result<[u8; 64]> {
    let mut handle = CUipcMemHandle { reserved: [0; 64] };
    cuIpcGetMemHandle(&mut handle, address)?;
    Ok(handle.reserved)
}

/// Small buffers share a page, which the driver can refuse as already mapped when two threads
/// open or close buffers in it at once.
static LEGACY_IMPORTS: Mutex<()> = Mutex::new(());

/// Into the current context.
pub fn open_legacy(reserved: [u8; 64]) -> Result<usize> {
    let _alone = LEGACY_IMPORTS.lock();
    let flags = sys::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
    output(|address| cuIpcOpenMemHandle_v2(address, CUipcMemHandle { reserved }, flags))
}

/// Waits for the current context's work, and holds up other threads' driver calls meanwhile.
pub fn close_legacy(address: usize) -> Result<()> {
    let _alone = LEGACY_IMPORTS.lock();
    cuIpcCloseMemHandle(address)
}

/// Frees plain or pool memory that gpumem itself holds: no hook fires.
pub fn free_own(address: usize) -> Result<()> {
    cuMemFree_v2(address)
}

#[repr(transparent)]
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pool(pub usize);

impl Pool {
    const KIND: u32 = sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

    pub fn export(self) -> Result<OwnedFd> {
        let fd = output(|fd| cuMemPoolExportToShareableHandle(fd, self, Pool::KIND, 0))?;
        // SAFETY: the driver opened this descriptor for us to close.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    /// The driver refuses this until the pool itself has been exported.
    pub fn export_pointer(address: usize) -> Result<CUmemPoolPtrExportData> {
        let mut data = [0; 64];
        cuMemPoolExportPointer(&mut data, address)?;
        Ok(data)
    }

    /// A second import gives the same pool, and is not counted.
    pub fn import(fd: BorrowedFd) -> Result<Pool> {
        let fd = fd.as_raw_fd() as usize;
        output(|pool| cuMemPoolImportFromShareableHandle(pool, fd, Pool::KIND, 0)).map(Pool)
    }

    /// A second import gives the same address, and is not counted.
    pub fn import_pointer(self, mut data: CUmemPoolPtrExportData) -> Result<usize> {
        output(|address| cuMemPoolImportPointer(address, self, &mut data))
    }

    pub fn grant_access(self, devices: &[Device]) -> Result<()> {
        let access = vmm::read_write(devices);
        // SAFETY: the array has that many elements.
        unsafe { cuMemPoolSetAccess(self, access.as_ptr(), access.len()) }
    }

    pub fn destroy(self) -> Result<()> {
        cuMemPoolDestroy(self)
    }
}
