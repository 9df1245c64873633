//! Plain device and host memory, with the CUDA runtime's conventions but without the runtime.

use super::malloc::pinned;
use crate::base::error::{Error, Result, invalid};
use crate::driver::api::observed;
use crate::driver::loader::output;
use crate::driver::{Context, sys};
use crate::lifecycle::free;
use crate::order::contexts;
use crate::registry::State;

pub fn allocate(context: Context, size: usize) -> Result<usize> {
    let _entered = context.enter()?;
    if size == 0 {
        Ok(0)
    } else {
        output(|address| observed::cuMemAlloc_v2(address, size))
    }
}

/// Frees device memory as `cudaFree` does, and needs no current context. The address is not 0.
pub fn free(address: usize) -> Result<()> {
    let why = "is not the base of a live device allocation";
    free::unless_intercepted(address, || observed::cuMemFree_v2(address))
        .map_err(|error| name_bad_pointer(error, address, why))
}

fn name_bad_pointer(error: Error, address: usize, why: &str) -> Error {
    match error.driver_code() {
        Some(sys::CUDA_ERROR_INVALID_VALUE) => invalid!("{address:#x} {why}"),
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
        in_a_context(|| pinned::allocate_own(size))
    }
}

/// Frees pinned memory as `cudaFreeHost` does. The address is not 0.
pub fn free_host(address: usize) -> Result<()> {
    if let Some(claim) = &mut pinned::claim(address) {
        return pinned::free_own(claim);
    }
    // The driver would free a cached block, so it is given an interior pointer, which it refuses.
    let is_cached = pinned::block_around(address).is_some_and(|it| it.entry.state == State::Cached);
    let why = "is not the base of a live pinned allocation";
    in_a_context(|| observed::cuMemFreeHost(address | usize::from(is_cached)))
        .map_err(|error| name_bad_pointer(error, address, why))
}

pub fn register_host(address: usize, size: usize) -> Result<()> {
    in_a_context(|| observed::cuMemHostRegister_v2(address, size, 0)).map_err(|error| {
        let why = format!("does not start {size} bytes of host memory");
        name_bad_pointer(error, address, &why)
    })
}

pub fn unregister_host(address: usize) -> Result<()> {
    in_a_context(|| observed::cuMemHostUnregister(address))
}
