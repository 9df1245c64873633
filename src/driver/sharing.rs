//! Sharing that is not VMM: CUDA's own IPC for `cudaMalloc` memory, and stream-ordered pools.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

pub use super::Pool;
use super::api::*;
use super::loader::{entry_points, output};
use super::sys::{self, CUipcMemHandle, CUmemPoolPtrExportData};
use super::{Device, vmm};
use crate::base::error::Result;

entry_points! { unobserved;
    fn cuMemPoolExportToShareableHandle(fd: &mut i32, pool: Pool, kind: u32, flags: u64);
    fn cuMemPoolImportFromShareableHandle(pool: &mut usize, fd: usize, kind: u32, flags: u64);
    fn cuMemPoolExportPointer(data: &mut CUmemPoolPtrExportData, address: usize);
}

/// Gives CUDA's own IPC handle of the buffer at `address`. A context must be current.
pub fn get_ipc_handle(address: usize) -> Result<[u8; 64]> {
    let mut handle = CUipcMemHandle { reserved: [0; 64] };
    cuIpcGetMemHandle(&mut handle, address)?;
    Ok(handle.reserved)
}

/// Maps a peer's buffer into the current context, and gives its address.
pub fn open_ipc_handle(reserved: [u8; 64]) -> Result<usize> {
    let flags = sys::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS;
    output(|address| cuIpcOpenMemHandle_v2(address, CUipcMemHandle { reserved }, flags))
}

/// Closes a mapping. The driver waits for the current context's work, and holds up other threads meanwhile.
pub fn close_ipc_handle(address: usize) -> Result<()> {
    cuIpcCloseMemHandle(address)
}

/// Frees plain or pool memory that gpumem itself holds: no hook fires.
pub fn free_own(address: usize) -> Result<()> {
    cuMemFree_v2(address)
}

impl Pool {
    const KIND: u32 = sys::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

    pub fn export(self) -> Result<OwnedFd> {
        let fd = output(|fd| cuMemPoolExportToShareableHandle(fd, self, Pool::KIND, 0))?;
        // SAFETY: the driver opened this descriptor for us to close.
        Ok(unsafe { OwnedFd::from_raw_fd(fd) })
    }

    /// Gives the pool's name for an allocation. The driver refuses until the pool itself has been exported.
    pub fn export_pointer(address: usize) -> Result<CUmemPoolPtrExportData> {
        let mut data = [0; 64];
        cuMemPoolExportPointer(&mut data, address)?;
        Ok(data)
    }

    /// Imports a peer's pool. A second import gives the same pool, and the driver does not count it.
    pub fn import(fd: BorrowedFd) -> Result<Pool> {
        let fd = fd.as_raw_fd() as usize;
        output(|pool| cuMemPoolImportFromShareableHandle(pool, fd, Pool::KIND, 0)).map(Pool)
    }

    /// Maps an allocation of this pool. A second import gives the same address, and is not counted.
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
