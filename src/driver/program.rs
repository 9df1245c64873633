//! Calls made on the program's behalf, which the interception treats as the program's own.

use super::loader::{entry_points, output};
use crate::error::Result;

entry_points! { observed;
    fn cuMemAlloc_v2(address: &mut usize, size: usize);
    fn cuMemFree_v2(address: usize);
    fn cuMemHostAlloc(address: &mut usize, size: usize, flags: u32);
    fn cuMemFreeHost(address: usize);
    fn cuMemHostRegister_v2(address: usize, size: usize, flags: u32);
    fn cuMemHostUnregister(address: usize);
    unsafe fn cuMemGetInfo_v2(free: *mut usize, total: &mut usize);
}

pub fn alloc(size: usize) -> Result<usize> {
    output(|address| cuMemAlloc_v2(address, size))
}

pub fn free(address: usize) -> Result<()> {
    cuMemFree_v2(address)
}

pub fn alloc_host(size: usize) -> Result<usize> {
    output(|address| cuMemHostAlloc(address, size, 0))
}

pub fn free_host(address: usize) -> Result<()> {
    cuMemFreeHost(address)
}

pub fn register_host(address: usize, size: usize) -> Result<()> {
    cuMemHostRegister_v2(address, size, 0)
}

pub fn unregister_host(address: usize) -> Result<()> {
    cuMemHostUnregister(address)
}

/// # Safety
/// `place` is valid for writing.
pub unsafe fn write_free_memory(place: *mut usize) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { cuMemGetInfo_v2(place, &mut 0) }
}
