//! The bodies that several C interfaces have in common.

use std::ffi::c_void;
use std::ops::Range;

use super::guard::required;
use crate::alloc::plain;
use crate::base::error::{Error, Result};
use crate::base::process;
use crate::driver::devices;
use crate::driver::pointer::Location;
use crate::driver::sys::CUDA_ERROR_DEINITIALIZED;
use crate::interpose::startup;
use crate::ipc::IpcHandle;
use crate::ipc::import::{Holder, Terms};
use crate::lifecycle::free_hooks;
use crate::ops::{query, share};
use crate::order::contexts;
use crate::registry::Entry;

/// Gives the number of visible devices, which is 0 with no driver or no GPU.
pub fn device_count() -> Result<usize> {
    match startup::start() {
        Err(Error::NoDevice(_)) => Ok(0),
        started => started.and_then(|()| devices::count()),
    }
}

pub fn allocate(
    ptr: Option<&mut *mut c_void>,
    allocate: impl FnOnce() -> Result<usize>,
) -> Result<()> {
    let ptr = required(ptr, "ptr")?;
    startup::start()?;
    *ptr = allocate()? as *mut c_void;
    Ok(())
}

pub fn allocate_on(ptr: Option<&mut *mut c_void>, size: usize, device: i32) -> Result<()> {
    allocate(ptr, || {
        plain::allocate(contexts::primary(devices::check(device)?)?, size)
    })
}

/// Frees `ptr` with `free`. NULL succeeds, even with no GPU.
pub fn free(ptr: *mut c_void, free: fn(usize) -> Result<()>) -> Result<()> {
    if ptr.is_null() {
        return Ok(());
    }
    startup::start()?;
    free(ptr as usize)
}

/// Counts a free as done if the driver has shut down, as it may have in a static destructor. The driver
/// has then taken everything back.
pub fn unless_shut_down(freed: Result<()>) -> Result<()> {
    match freed {
        Err(error) if error.driver_code() == Some(CUDA_ERROR_DEINITIALIZED) => Ok(()),
        result => result,
    }
}

pub fn register_host(ptr: *const c_void, size: usize) -> Result<()> {
    startup::start()?;
    plain::register_host(ptr as usize, size)
}

pub fn unregister_host(ptr: *const c_void) -> Result<()> {
    startup::start()?;
    plain::unregister_host(ptr as usize)
}

#[inline]
pub fn bounds(
    ptr: *const c_void,
    base: Option<&mut *mut c_void>,
    size: Option<&mut usize>,
) -> Result<()> {
    let (base, size) = (required(base, "base")?, required(size, "size")?);
    startup::start_if_there_is_a_gpu()?;
    let range = query::bounds(ptr as usize)?;
    (*base, *size) = (range.start as *mut c_void, range.len());
    Ok(())
}

pub fn exportable(ptr: *const c_void) -> Result<Entry> {
    startup::start_if_there_is_a_gpu()?;
    share::exportable(ptr as usize)
}

pub fn export(ptr: *const c_void) -> Result<[u8; 64]> {
    startup::start_if_there_is_a_gpu()?;
    share::export(ptr as usize)
}

#[inline(always)]
pub fn map(handle: &[u8; 64], device: i32, terms: Terms) -> Result<Range<usize>> {
    share::map_warm(handle, device, terms).map_or_else(|| map_checked(handle, device, terms), Ok)
}

#[inline(never)]
fn map_checked(handle: &[u8; 64], device: i32, terms: Terms) -> Result<Range<usize>> {
    let handle = IpcHandle::parse(handle)?;
    startup::start()?;
    share::map_or_hold_rest(&handle, device, terms)
}

#[inline(always)]
pub fn unmap(base: *mut c_void) -> Result<()> {
    startup::start()?;
    share::unmap(base as usize, Holder::Api)
}

pub fn locate(ptr: *const c_void) -> Result<Location> {
    startup::start_if_there_is_a_gpu()?;
    query::locate(ptr as usize)
}

pub fn add_hook(
    interface: free_hooks::Interface,
    exported_only: bool,
    callback: free_hooks::Callback,
) -> Result<u64> {
    process::refuse_in_forked_child()?;
    // The interception must be there for the very next free.
    startup::start_if_there_is_a_gpu()?;
    free_hooks::add(interface, exported_only, callback)
}
