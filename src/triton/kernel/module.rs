//! Loading a kernel, unloading it, and asking how many of its clusters fit.

use std::ffi::CStr;

use super::image;
use crate::base::error::{Error, Result, invalid};
use crate::base::sync::{Map, Mutex, Rank, new_map};
use crate::driver::context::Lifetime;
use crate::driver::kernel::*;
use crate::driver::{Device, devices};
use crate::triton::context;

/// The bytes of shared memory that a block may use without opting in.
const DEFAULT_SHARED_LIMIT: i32 = 48 << 10;
const REGISTER_SIZE: i32 = 4;
/// The block size that Triton assumes for occupancy: four warps.
const OCCUPANCY_THREADS: u32 = 128;

/// The loaded modules, by handle. Each handle is checked here, since the driver would follow a stale one.
static LOADED: Mutex<Map<usize, (KernelFunction, Lifetime)>> =
    Mutex::new(Rank::KernelModules, new_map());

#[derive(Debug)]
pub struct Kernel {
    pub module: usize,
    pub function: KernelFunction,
    pub registers: i32,
    pub spills: i32,
    pub max_threads: i32,
}

/// Loads the kernel `name` from `image`. `shared` is the dynamic shared memory that launches will ask for.
pub fn load(name: &CStr, image: &[u8], shared: i32, device: Device) -> Result<Kernel> {
    check_shared(shared)?;
    let (context, _entered) = context::enter(device)?;
    let lifetime = Lifetime::of(context)?;
    let module = image::load(image)?;
    let function = module
        .function(name)
        .map_err(|error| match error.driver_code() {
            Some(CUDA_ERROR_NOT_FOUND) => invalid!("the image has no kernel named {name:?}"),
            _ => error,
        })?;
    opt_in(function, shared, device)?;
    let kernel = Kernel {
        function,
        registers: function.attribute(CU_FUNC_ATTRIBUTE_NUM_REGS)?,
        spills: function.attribute(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)? / REGISTER_SIZE,
        max_threads: function.attribute(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)?,
        module: module.into_handle(),
    };
    LOADED.lock().insert(kernel.module, (function, lifetime));
    Ok(kernel)
}

fn check_shared(shared: i32) -> Result<u32> {
    u32::try_from(shared).map_err(|_| invalid!("the shared memory size is negative: {shared}"))
}

fn opt_in(function: KernelFunction, shared: i32, device: Device) -> Result<()> {
    let fixed = function.attribute(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
    if shared <= DEFAULT_SHARED_LIMIT - fixed {
        return Ok(());
    }
    let most = device.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? - fixed;
    if shared > most {
        return Err(Error::Limit(format!(
            "the kernel needs {shared} bytes of dynamic shared memory, and {device} has {most}"
        )));
    }
    function.prefer_shared_memory()?;
    function.set_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
}

/// Unloads a module from [`load`]. A module whose context has ended counts as unloaded.
pub fn unload(module: usize) -> Result<()> {
    let record = LOADED.lock().remove(&module);
    let (function, lifetime) = record.ok_or_else(|| {
        invalid!("{module:#x} is not a module that gpumem loaded, or is already unloaded")
    })?;
    let unload_if_there = || {
        if lifetime.has_ended()? {
            return Ok(());
        }
        let _entered = lifetime.context.enter()?;
        Module::unload(module)
    };
    unload_if_there().inspect_err(|_| {
        LOADED.lock().insert(module, (function, lifetime));
    })
}

/// Gives how many clusters of that shape can run at once, and leaves the function's attributes as they were.
/// A function that gpumem did not load must belong to the current context.
pub fn max_active_clusters(
    function: KernelFunction,
    shared: i32,
    cluster: [i32; 3],
) -> Result<i32> {
    let shared_bytes = check_shared(shared)?;
    if function.0 == 0 {
        return Err(invalid!("the function is NULL"));
    }
    if cluster.iter().any(|&blocks| blocks < 1) {
        return Err(invalid!(
            "a cluster's dimensions must be positive, not {cluster:?}"
        ));
    }
    // The lock is held throughout, so that two queries do not restore each other's attributes.
    let loaded = LOADED.lock();
    let mut records = loaded.values().filter(|record| record.0 == function);
    let home = records.find(|record| record.1.has_ended() == Ok(false));
    let _entered = match home {
        Some((_, lifetime)) => lifetime.context.enter()?,
        None => context::enter(devices::current()?)?.1,
    };
    let shape = cluster.map(i32::cast_unsigned);
    let query = || function.max_active_clusters(shape, OCCUPANCY_THREADS, shared_bytes);
    let any_size = CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
    let query_any_size = || with_at_least(function, any_size, 1, query);
    let shared_limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    with_at_least(function, shared_limit, shared, query_any_size)
}

/// Runs `query` with the attribute raised, if it is lower than `value`.
fn with_at_least(
    function: KernelFunction,
    attribute: i32,
    value: i32,
    query: impl FnOnce() -> Result<i32>,
) -> Result<i32> {
    let before = function.attribute(attribute)?;
    if before >= value {
        return query();
    }
    function.set_attribute(attribute, value)?;
    let answer = query();
    let restored = function.set_attribute(attribute, before);
    answer.and_then(|count| restored.map(|()| count))
}
