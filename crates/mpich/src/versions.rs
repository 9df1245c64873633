//! The thin layer of each release series. `exports/` gives these symbols their public names.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::atomic::Ordering;

use crate::abi::{Info42, Info43, InfoFlags, IpcHandle, MPL_GPU_IPC_HANDLE_SHAREABLE};
use crate::error::{fail, guard, mpl_call};
use crate::libmpi;
use crate::mpl::devices::MPL_gpu_get_dev_count;
use crate::mpl::ipc::{MPL_gpu_ipc_handle_create, MPL_gpu_ipc_handle_map, NEVER_UNMAPS};
use crate::mpl::lifecycle::init;
use crate::series::{self, Series};

/// The dynamic loader's own status for a library that it cannot load.
const LOAD_FAILED: c_int = 127;

/// Selects `series` at load, and ends the process if libmpi is of another. The linker alone cannot refuse
/// that: a later adapter has every symbol that an earlier MPICH imports, with other signatures.
fn load(series: Series) {
    let series = series::select(series);
    let fits = guard(false, || match libmpi::release() {
        Some(release) if !series.includes(&release) => Err(fail(&format!(
            "libgpumem-mpich-{} cannot serve MPICH {release}: relink libmpi with the adapter for its own version",
            series.name
        ))),
        _ => Ok(true),
    });
    if !fits {
        // SAFETY: `_exit` has no precondition.
        unsafe { libc::_exit(LOAD_FAILED) }
    }
}

macro_rules! loaders {
    ($($name:ident => $series:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() {
            load(series::$series);
        }
    )*};
}

loaders!(load_4_0 => MPICH_4_0, load_4_1 => MPICH_4_1, load_4_2 => MPICH_4_2, load_4_3 => MPICH_4_3, load_5_0 => MPICH_5_0);

/// Starts MPICH 4.0. Release 4.0.3 passes `debug_summary` and 4.0.2 nothing, so no argument is read.
#[unsafe(no_mangle)]
extern "C" fn init_4_0() -> c_int {
    init_4_1(0)
}

#[unsafe(no_mangle)]
extern "C" fn init_4_1(debug_summary: c_int) -> c_int {
    mpl_call(|| init(debug_summary).map(|()| libmpi::turn_off_handle_cache()))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn get_dev_count_4_0(count: *mut c_int, max_id: *mut c_int) -> c_int {
    // SAFETY: the caller's pointers are passed on.
    unsafe { MPL_gpu_get_dev_count(count, max_id, &mut 0) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ipc_handle_create_4_0(ptr: *const c_void, handle: *mut IpcHandle) -> c_int {
    // SAFETY: the caller's pointers are passed on.
    unsafe { MPL_gpu_ipc_handle_create(ptr, null_mut(), handle) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ipc_handle_map_4_0(
    handle: IpcHandle,
    device: c_int,
    ptr: *mut *mut c_void,
) -> c_int {
    // SAFETY: the caller's pointer is passed on.
    unsafe { MPL_gpu_ipc_handle_map(&handle, device, ptr) }
}

#[unsafe(no_mangle)]
static mut INFO_4_2: Info42 = Info42 {
    debug_summary: 0,
    flags: InfoFlags::DEFAULT,
};

#[unsafe(no_mangle)]
static mut INFO_4_3: Info43 = Info43 {
    debug_summary: 0,
    max_cache_entries: 0,
    flags: InfoFlags {
        specialized_cache: true,
        ..InfoFlags::DEFAULT
    },
};

macro_rules! init_with_info {
    ($name:ident, $info:ident, $keeps_mappings:expr) => {
        #[unsafe(no_mangle)]
        extern "C" fn $name(debug_summary: c_int) -> c_int {
            // SAFETY: MPICH initialises from one thread, before any other use of the struct.
            unsafe {
                $info.debug_summary = debug_summary;
                $info.flags.enable_ipc = true;
                $info.flags.ipc_handle_type = MPL_GPU_IPC_HANDLE_SHAREABLE;
                let never_unmaps = $info.flags.specialized_cache && $keeps_mappings;
                NEVER_UNMAPS.store(never_unmaps, Ordering::Relaxed);
            }
            mpl_call(|| init(debug_summary))
        }
    };
}

init_with_info!(init_4_2, INFO_4_2, true);
init_with_info!(init_4_3, INFO_4_3, INFO_4_3.max_cache_entries != 0);

/// Whether MPICH may send `handle` again as it is, without telling the receiver to remap.
///
/// MPICH's generic cache keeps one entry for all receivers, and would tell only the first of them
/// that an address holds a new buffer. So while that cache is chosen, the answer is always no.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_ipc_handle_is_valid(
    handle: *const IpcHandle,
    ptr: *const c_void,
) -> bool {
    // SAFETY: the flag is written only during initialisation, and gpumem checks both arguments.
    unsafe {
        INFO_4_3.flags.specialized_cache && crate::gpumem::gpumem_ipc_is_current(handle, ptr) != 0
    }
}
