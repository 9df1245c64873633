//! Controls for tests. Those that return `int` return a `CUresult`, unless they say otherwise.

use crate::api::{entries, entry_named};
use crate::entry::{self, CALLS_UNTIL_FAILURE, Failure};
use crate::model::Gpu;
use crate::model::region::Kind;
use crate::model::stream::Role;
use crate::model::work::Op;
use crate::stub::{PROFILED_CALLS, WRAPPED_CALLS};
use crate::{node, patch};
use gpumem_sim_common::settings::{self, Settings};
use gpumem_sim_common::status::*;
use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

/// The objects that are alive in this process.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[allow(non_camel_case_types)]
pub struct gpumem_sim_counts_t {
    /// VMM allocations that are still held by a handle or a mapping.
    pub handles: u64,
    pub reservations: u64,
    /// Made by `cuMemMap`.
    pub mappings: u64,
    /// Plain, pitched, managed, stream-ordered and graph allocations.
    pub allocations: u64,
    /// Pinned allocations and registrations.
    pub host_allocations: u64,
    /// Open IPC handles and imported pool pointers.
    pub imports: u64,
    /// Without the default pools.
    pub pools: u64,
    /// Without the default streams.
    pub streams: u64,
    pub events: u64,
    pub contexts: u64,
    /// Graphs and their executables.
    pub graphs: u64,
    /// Modules and libraries.
    pub modules: u64,
    /// Device memory that this process holds, imports included, in whole pages.
    pub bytes: u64,
}

fn counts(gpu: &Gpu) -> gpumem_sim_counts_t {
    let memory = &gpu.memory;
    let regions = |kinds: &[Kind]| {
        memory
            .regions
            .values()
            .filter(|it| kinds.contains(&it.kind))
            .count() as u64
    };
    let blocks = memory
        .regions
        .values()
        .filter_map(|region| region.block.as_ref());
    let blocks = blocks.chain(memory.allocations.0.values().map(|it| &it.block));
    let blocks = blocks.chain(memory.pools.0.values().flat_map(|pool| &pool.unused));
    let sizes: HashMap<u64, usize> = blocks.map(|block| (block.serial(), block.size())).collect();
    let default_pools = gpu
        .devices
        .iter()
        .filter_map(|device| device.default_pool)
        .count();
    gpumem_sim_counts_t {
        handles: memory.allocations.0.len() as u64,
        reservations: memory.reservations.len() as u64,
        mappings: regions(&[Kind::Mapped]),
        allocations: regions(&[Kind::Plain, Kind::Managed, Kind::Pooled, Kind::Graph]),
        host_allocations: regions(&[Kind::Pinned, Kind::Registered]),
        imports: regions(&[Kind::Opened, Kind::PoolImport]),
        pools: (memory.pools.0.len() - default_pools) as u64,
        streams: gpu
            .streams
            .0
            .values()
            .filter(|it| it.role == Role::Created)
            .count() as u64,
        events: gpu.events.0.len() as u64,
        contexts: gpu.contexts.0.len() as u64,
        graphs: (gpu.graphs.0.len() + gpu.executables.0.len()) as u64,
        modules: gpu.modules.0.len() as u64,
        bytes: sizes.values().sum::<usize>() as u64,
    }
}

/// The entry of that name, or every entry for NULL.
///
/// # Safety
/// `name` is NULL or a C string.
unsafe fn selected(name: *const c_char) -> Status<Vec<&'static entry::Entry>> {
    if name.is_null() {
        return Ok(entries().collect());
    }
    // SAFETY: the caller's promise.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    Ok(vec![entry_named(&name).ok_or(NOT_FOUND)?])
}

/// Counts the live objects. Before `cuInit` there are none.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_sim_counts(counts: Option<&mut gpumem_sim_counts_t>) -> c_int {
    guard(|| {
        *counts.ok_or(INVALID_VALUE)? = Gpu::lock()
            .map(|gpu| self::counts(&gpu))
            .unwrap_or_default();
        Ok(())
    })
}

/// The calls so far of one exported name, or of all for NULL. An unknown name gives 0.
///
/// # Safety
/// `name` is NULL or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_sim_calls(name: *const c_char) -> u64 {
    // SAFETY: the caller's promise.
    let entries = unsafe { selected(name) }.unwrap_or_default();
    entries.iter().map(|entry| entry.calls.load(SeqCst)).sum()
}

/// Makes the `nth` call of `name` from now, on any thread, do nothing and return `code`; 1 is the
/// next call, and 0 cancels. NULL counts every call but `cuGetProcAddress*` and `cuGetError*`.
///
/// # Safety
/// `name` is NULL or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_sim_fail(name: *const c_char, nth: u64, code: c_int) -> c_int {
    guard(|| {
        ensure(code != 0 || nth == 0, INVALID_VALUE)?;
        // SAFETY: the caller's promise.
        let first = unsafe { selected(name) }?[0];
        let mut failure = entry::failure();
        *failure = Failure {
            name: (!name.is_null()).then_some(first.name),
            code,
        };
        CALLS_UNTIL_FAILURE.store(nth, SeqCst);
        Ok(())
    })
}

/// 1 while the failure that `gpumem_sim_fail` armed has not happened, else 0.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_sim_fail_pending() -> c_int {
    (CALLS_UNTIL_FAILURE.load(SeqCst) != 0).into()
}

/// Queues a kernel that runs for `ms` milliseconds and then fills the range with `byte`.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_sim_write_later(
    stream: *mut c_void,
    ptr: u64,
    size: usize,
    byte: u8,
    ms: c_uint,
) -> c_int {
    guard(|| {
        let mut gpu = Gpu::lock()?;
        gpu.submit(stream as usize, Op::Sleep(Duration::from_millis(ms.into())))?;
        gpu.submit(
            stream as usize,
            Op::Fill {
                start: ptr as usize,
                size,
                pattern: vec![byte],
            },
        )
        .map(drop)
    })
}

/// Queues a kernel that runs until `gpumem_sim_release(*ticket)`. It cannot be captured.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_sim_hold(stream: *mut c_void, ticket: Option<&mut u64>) -> c_int {
    guard(|| {
        let (ticket, mut gpu) = (ticket.ok_or(INVALID_VALUE)?, Gpu::lock()?);
        ensure(
            gpu.capture_of(stream as usize)?.is_none(),
            STREAM_CAPTURE_UNSUPPORTED,
        )?;
        *ticket = gpu.submit(stream as usize, Op::Hold)?;
        Ok(())
    })
}

/// Ends the kernel that `gpumem_sim_hold` queued.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_sim_release(ticket: u64) -> c_int {
    guard(|| Gpu::lock()?.release(ticket))
}

/// Gives the id of the process that has the node's memory locked, or 0. While that process is
/// stopped, the others' allocations wait. This works before `cuInit`.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_sim_lock_holder(pid: Option<&mut c_int>) -> c_int {
    guard(|| {
        *pid.ok_or(INVALID_VALUE)? = node::lock_holder(&Settings::from_env()?)?.unwrap_or(0);
        Ok(())
    })
}

/// Calls `visit` for each process of the node, with the bytes that it has allocated on the physical
/// `device`. This works before `cuInit`.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_sim_processes(
    device: c_uint,
    visit: Option<extern "C" fn(pid: c_int, bytes: u64, user: *mut c_void)>,
    user: *mut c_void,
) -> c_int {
    guard(|| {
        let (settings, visit) = (Settings::from_env()?, visit.ok_or(INVALID_VALUE)?);
        ensure((device as usize) < settings.devices, INVALID_DEVICE)?;
        for (pid, bytes) in node::processes(&settings, device as usize)? {
            visit(pid, bytes as u64, user);
        }
        Ok(())
    })
}

/// Rewrites every slot with a wrapper that counts the call and then calls what the slot held.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_sim_profiler_attach() -> c_int {
    for entry in entries() {
        let (held, wrapper) = (entry.slot.load(SeqCst), entry.profiler.cast_mut());
        if held != wrapper {
            entry.behind_profiler.store(held, SeqCst);
            entry.slot.store(wrapper, SeqCst);
        }
    }
    0
}

/// Writes the driver's own functions back to every slot.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_sim_profiler_detach() -> c_int {
    entries().for_each(|entry| entry.slot.store(entry.implementation.cast_mut(), SeqCst));
    0
}

/// The calls that the profiler's wrappers have seen.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_sim_profiler_calls() -> u64 {
    PROFILED_CALLS.load(SeqCst)
}

/// Overwrites the start of an entry point, or of all for NULL, with a jump straight to the driver's
/// function, as a rival hooking library does.
///
/// # Safety
/// `name` is NULL or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_sim_displace(name: *const c_char) -> c_int {
    // SAFETY: the caller's promise.
    let entries = unsafe { selected(name) };
    guard(|| entries?.into_iter().try_for_each(patch::displace))
}

/// Overwrites the start of an entry point, or of all for NULL, with a jump to a wrapper that counts
/// the call and then runs the rest of the entry point, as UCX does.
///
/// # Safety
/// `name` is NULL or a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gpumem_sim_wrap(name: *const c_char) -> c_int {
    // SAFETY: the caller's promise.
    let entries = unsafe { selected(name) };
    guard(|| entries?.into_iter().try_for_each(patch::wrap))
}

/// The calls that the wrappers of `gpumem_sim_wrap` have seen.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_sim_wrapped_calls() -> u64 {
    WRAPPED_CALLS.load(SeqCst)
}

// Beside exported functions, so that a linker which takes only what is used takes this too.
#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = at_load;

extern "C" fn at_load() {
    settings::name_default_node();
    // A bad value is reported again, and refused, by `cuInit`.
    let (Ok(driver), Ok(shape)) = (settings::driver_version(), settings::stubs()) else {
        return;
    };
    let adapt = |entry: &entry::Entry| {
        patch::reshape(entry, shape)?;
        if entry.since > driver {
            patch::hide(entry)
        } else {
            Ok(())
        }
    };
    if entries().try_for_each(adapt).is_err() {
        eprintln!("gpumem simulator: its code cannot be made writable, to look like that driver");
    }
}
