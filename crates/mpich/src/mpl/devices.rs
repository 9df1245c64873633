//! Device counts and ids, and the launcher's `-gpus-per-proc`.

use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::{Mutex, OnceLock};
use std::{env, slice};

use crate::abi::{MPL_GPU_DEVICE_INVALID, MPL_SUCCESS};
use crate::devices::{global_ids, names_for_children};
use crate::error::{fail, guard, lock, mpl_call, null_argument, required};
use crate::series;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn MPL_gpu_get_dev_count(
    count: *mut c_int,
    max_id: *mut c_int,
    max_subdevice_id: *mut c_int,
) -> c_int {
    mpl_call(|| {
        let ids = global_ids()?;
        let highest = ids.iter().copied().max().unwrap_or(MPL_GPU_DEVICE_INVALID);
        let series = series::current();
        if highest >= series.device_id_limit {
            return Err(fail(&format!(
                "MPICH {} allows {} devices on a node, and one here has id {highest}: use MPICH 4.1 or later",
                series.name, series.device_id_limit
            )));
        }
        for (result, value) in [
            (count, ids.len() as c_int),
            (max_id, highest),
            (max_subdevice_id, 0),
        ] {
            // SAFETY: the caller's contract.
            *unsafe { required(result, "MPL_gpu_get_dev_count: a result pointer") }? = value;
        }
        Ok(())
    })
}

/// Gives the local id of a global one, or -1 for a device that this process cannot see, which is no error.
#[unsafe(no_mangle)]
extern "C" fn MPL_gpu_global_to_local_dev_id(global: c_int) -> c_int {
    guard(MPL_GPU_DEVICE_INVALID, || {
        let local = global_ids()?.iter().position(|&id| id == global);
        Ok(local.map_or(MPL_GPU_DEVICE_INVALID, |local| local as c_int))
    })
}

#[unsafe(no_mangle)]
extern "C" fn MPL_gpu_local_to_global_dev_id(local: c_int) -> c_int {
    guard(MPL_GPU_DEVICE_INVALID, || {
        let ids = global_ids()?;
        let id = usize::try_from(local).ok().and_then(|index| ids.get(index));
        id.copied().ok_or_else(|| {
            fail(&format!(
                "MPL_gpu_local_to_global_dev_id: there is no device {local}"
            ))
        })
    })
}

/// CUDA has no sub-devices, so each device is its own root.
#[unsafe(no_mangle)]
extern "C" fn MPL_gpu_get_root_device(device: c_int) -> c_int {
    device
}

#[unsafe(no_mangle)]
extern "C" fn MPL_gpu_query_is_same_dev(first: c_int, second: c_int) -> c_int {
    c_int::from(first == second)
}

/// Does nothing: MPL sizes its tables of sub-devices here, and CUDA has none.
#[unsafe(no_mangle)]
extern "C" fn MPL_gpu_init_device_mappings(_max_id: c_int, _max_subdevice_id: c_int) -> c_int {
    MPL_SUCCESS
}

/// Gives the visible devices' names. The list lasts as long as the process, and is not the caller's to free.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_get_dev_list(
    count: *mut c_int,
    list: *mut *mut *mut c_char,
    _subdevices: bool,
) -> c_int {
    static NAME_ADDRESSES: OnceLock<Vec<usize>> = OnceLock::new();
    mpl_call(|| {
        let visible_count = global_ids()?.len();
        let names = NAME_ADDRESSES.get_or_init(|| {
            names_for_children(
                visible_count,
                env::var("CUDA_VISIBLE_DEVICES").ok().as_deref(),
            )
            .into_iter()
            .map(|name| CString::new(name).unwrap_or_default().into_raw() as usize)
            .collect()
        });
        // SAFETY: the caller's contract.
        unsafe {
            *required(count, "MPL_gpu_get_dev_list: dev_count")? = names.len() as c_int;
            *required(list, "MPL_gpu_get_dev_list: dev_list")? = names.as_ptr().cast_mut().cast();
        }
        Ok(())
    })
}

/// Makes a value for `CUDA_VISIBLE_DEVICES`, which stays valid until the next call.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_dev_affinity_to_env(
    count: c_int,
    list: *const *const c_char,
    value: *mut *mut c_char,
) -> c_int {
    static VALUE: Mutex<Vec<u8>> = Mutex::new(Vec::new());
    mpl_call(|| {
        // SAFETY: the caller's contract.
        let value = unsafe { required(value, "MPL_gpu_dev_affinity_to_env: env") }?;
        let names = match count {
            ..0 => return Err(fail("MPL_gpu_dev_affinity_to_env: dev_count is negative")),
            0 => &[c"-1".as_ptr()],
            _ if list.is_null() => {
                return Err(null_argument("MPL_gpu_dev_affinity_to_env: dev_list"));
            }
            // SAFETY: the caller's list has `count` entries.
            _ => unsafe { slice::from_raw_parts(list, count as usize) },
        };
        if names.iter().any(|name| name.is_null()) {
            return Err(null_argument(
                "MPL_gpu_dev_affinity_to_env: an entry of dev_list",
            ));
        }
        // SAFETY: each entry is a C string.
        let names: Vec<_> = names
            .iter()
            .map(|&name| unsafe { CStr::from_ptr(name) }.to_bytes())
            .collect();
        let mut text = lock(&VALUE);
        *text = names.join(&b',');
        text.push(0);
        *value = text.as_mut_ptr().cast();
        Ok(())
    })
}
