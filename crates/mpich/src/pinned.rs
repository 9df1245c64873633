//! MPICH's pinned buffers, and the host functions in which it frees them.
//!
//! CUDA allows no call inside a host function, yet `MPIX_Send_enqueue` frees its staging buffer in
//! one. Such a buffer is parked for a later allocation. Freeing it at the next chance would not do:
//! that waits for every stream, and a stream may be waiting for this rank's next message.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_void;
use std::sync::Mutex;

use crate::abi::HostFn;
use crate::error::{Result, check, lock};
use crate::gpumem::{gpumem_host_alloc, gpumem_host_free};

struct Buffers {
    size_by_address: BTreeMap<usize, usize>,
    /// Sizes and addresses.
    parked: BTreeSet<(usize, usize)>,
}

static BUFFERS: Mutex<Buffers> = Mutex::new(Buffers {
    size_by_address: BTreeMap::new(),
    parked: BTreeSet::new(),
});

thread_local! {
    static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

pub fn allocate(size: usize) -> Result<*mut c_void> {
    let (reused, largest_parked) = {
        let mut buffers = lock(&BUFFERS);
        let smallest = buffers.parked.range((size, 0)..).next().copied();
        let largest = buffers.parked.last().map_or(0, |&(size, _)| size);
        let reused = smallest.and_then(|entry| buffers.parked.take(&entry));
        (reused, largest)
    };
    let (size, address) = match reused {
        Some(entry) => entry,
        None => {
            // Messages that keep growing would otherwise leave a parked buffer of every size.
            let size = size.max(2 * largest_parked);
            let mut ptr = std::ptr::null_mut();
            // SAFETY: the result goes to a local.
            check(unsafe { gpumem_host_alloc(&mut ptr, size) })?;
            (size, ptr as usize)
        }
    };
    if address != 0 {
        lock(&BUFFERS).size_by_address.insert(address, size);
    }
    Ok(address as *mut c_void)
}

/// # Safety
/// Nothing uses the buffer any more.
pub unsafe fn free(ptr: *mut c_void) -> Result {
    {
        let mut buffers = lock(&BUFFERS);
        if let Some(size) = buffers.size_by_address.remove(&(ptr as usize))
            && IN_HOST_FUNCTION.get()
        {
            buffers.parked.insert((size, ptr as usize));
            return Ok(());
        }
    }
    // SAFETY: the caller's contract.
    check(unsafe { gpumem_host_free(ptr) })
}

pub fn free_parked() -> Result {
    let parked = std::mem::take(&mut lock(&BUFFERS).parked);
    // SAFETY: MPICH has freed each of them.
    parked
        .into_iter()
        .try_for_each(|(_, address)| check(unsafe { gpumem_host_free(address as *mut c_void) }))
}

/// One of MPICH's host functions, on its way through a stream.
pub struct HostCall {
    pub function: HostFn,
    pub data: *mut c_void,
}

/// # Safety
/// `call` comes from `Box::<HostCall>::into_raw`, and runs once.
pub unsafe extern "C" fn run_host_call(call: *mut c_void) {
    IN_HOST_FUNCTION.set(true);
    // SAFETY: the caller's contract.
    unsafe {
        let call = Box::from_raw(call.cast::<HostCall>());
        (call.function)(call.data);
    }
    IN_HOST_FUNCTION.set(false);
}
