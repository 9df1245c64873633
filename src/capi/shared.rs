//! The bodies that the native API and MPL's have in common.

use std::ffi::c_void;
use std::ops::Range;

use super::guard::required;
use crate::alloc::plain;
use crate::driver::Device;
use crate::error::{Error, Result};
use crate::events::{Operation, Source, Timer};
use crate::intercept::hooks;
use crate::ipc::imports::{self, Use};
use crate::ipc::{Ticket, exports};
use crate::registry::Entry;
use crate::{devices, process, query, startup, trace};

/// No driver or no GPU is no devices.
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
    allocate(ptr, || plain::allocate(devices::check(device)?, size))
}

/// NULL succeeds, even with no GPU.
pub fn free(ptr: *mut c_void, free: fn(usize) -> Result<()>) -> Result<()> {
    if ptr.is_null() {
        return Ok(());
    }
    startup::start()?;
    free(ptr as usize)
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
    let range = query::bounds(ptr as usize)?;
    (*base, *size) = (range.start as *mut c_void, range.len());
    Ok(())
}

pub fn exportable(ptr: *const c_void) -> Result<Entry> {
    let address = ptr as usize;
    query::buffer(address)?.ok_or_else(|| {
        Error::InvalidArgument(format!(
            "{address:#x} cannot be exported: it is host memory, or has been freed"
        ))
    })
}

pub fn export(ptr: *const c_void) -> Result<[u8; 64]> {
    let timer = Timer::start();
    let buffer = exportable(ptr)?;
    let is_first = trace::is_on() && !exports::is_exported(&buffer.range);
    let ticket = exports::export(&buffer)?;
    if is_first {
        timer.record(
            Operation::Export,
            Source::Ipc,
            buffer.location.device,
            &buffer.range,
            buffer.range.len(),
        );
    }
    Ok(ticket.to_bytes())
}

#[inline(always)]
pub fn map(handle: &[u8; 64], device: i32, how: Use) -> Result<Range<usize>> {
    if !trace::is_on()
        && !process::is_forked_child()
        && let Some(range) = imports::map_warm(&Ticket::unchecked(handle), Device(device), how)
    {
        return Ok(range);
    }
    map_checked(handle, device, how)
}

#[inline(never)]
fn map_checked(handle: &[u8; 64], device: i32, how: Use) -> Result<Range<usize>> {
    let timer = Timer::start();
    let ticket = Ticket::parse(handle)?;
    startup::start()?;
    let device = devices::check(device)?;
    let mapped = imports::map(&ticket, device, how)?;
    let operation = if mapped.was_cached {
        Operation::MapHit
    } else {
        Operation::MapMiss
    };
    timer.record(
        operation,
        Source::Ipc,
        device,
        &mapped.range,
        mapped.range.len(),
    );
    Ok(mapped.range)
}

#[inline(always)]
pub fn unmap(base: *mut c_void) -> Result<()> {
    startup::start()?;
    match trace::is_on() {
        true => unmap_traced(base as usize),
        false => imports::unmap(base as usize),
    }
}

#[inline(never)]
fn unmap_traced(base: usize) -> Result<()> {
    let traced = query::buffer(base).ok().flatten();
    imports::unmap(base)?;
    if let Some(Entry {
        range, location, ..
    }) = traced
    {
        Timer::UNTIMED.record(
            Operation::Unmap,
            Source::Ipc,
            location.device,
            &range,
            range.len(),
        );
    }
    Ok(())
}

pub fn add_hook(
    owner: hooks::Owner,
    exported_only: bool,
    callback: hooks::Callback,
) -> Result<u64> {
    process::refuse_in_forked_child()?;
    // So that the interception is there for the very next free.
    device_count()?;
    hooks::add(owner, exported_only, callback)
}
