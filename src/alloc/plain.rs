//! Plain device and host memory, with the CUDA runtime's conventions but without the runtime.

use crate::driver::{Context, Device, program};
use crate::error::{Error, Result, invalid};
use crate::frees;
use crate::intercept::contexts;

pub fn allocate(device: Device, size: usize) -> Result<usize> {
    allocate_in(contexts::primary(device)?, size)
}

pub fn allocate_in(context: Context, size: usize) -> Result<usize> {
    let _entered = context.enter()?;
    if size == 0 {
        Ok(0)
    } else {
        program::alloc(size)
    }
}

/// Needs no current context.
pub fn free(address: usize) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    let mut outcome = Ok(());
    frees::through_export(address, || {
        outcome = program::free(address);
        outcome.is_err().into()
    });
    outcome.map_err(|error| {
        name_bad_pointer(
            error,
            address,
            "is not the base of a live device allocation",
        )
    })
}

fn name_bad_pointer(error: Error, address: usize, why: &str) -> Error {
    match error.driver_code() {
        Some(crate::driver::sys::CUDA_ERROR_INVALID_VALUE) => invalid!("{address:#x} {why}"),
        _ => error,
    }
}

fn in_a_context<T>(call: impl FnOnce() -> Result<T>) -> Result<T> {
    let _entered = contexts::current_or_primary()?.enter()?;
    call()
}

pub fn allocate_host(size: usize) -> Result<usize> {
    if size == 0 {
        Ok(0)
    } else {
        in_a_context(|| program::alloc_host(size))
    }
}

pub fn free_host(address: usize) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    in_a_context(|| program::free_host(address)).map_err(|error| {
        name_bad_pointer(
            error,
            address,
            "is not the base of a live pinned allocation",
        )
    })
}

pub fn register_host(address: usize, size: usize) -> Result<()> {
    in_a_context(|| program::register_host(address, size)).map_err(|error| {
        name_bad_pointer(
            error,
            address,
            &format!("does not start {size} bytes of host memory"),
        )
    })
}

pub fn unregister_host(address: usize) -> Result<()> {
    in_a_context(|| program::unregister_host(address))
}
