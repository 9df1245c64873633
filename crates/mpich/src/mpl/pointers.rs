//! What kind of memory a pointer names.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::null;

use crate::abi::{
    MPL_GPU_DEVICE_INVALID, MPL_GPU_POINTER_DEV, MPL_GPU_POINTER_UNREGISTERED_HOST, PointerAttr,
};
use crate::error::{Result, check, guard, mpl_call, null_argument, required};
use crate::gpumem::{
    PointerInfo, SUCCESS, gpumem_buffer_bounds, gpumem_ipc_can_export, gpumem_ipc_export,
    gpumem_pointer_query,
};
use crate::{driver, frees};

thread_local! {
    /// The attributes that `MPL_gpu_attr_is_dev` last said yes to, since this thread's last device query.
    static ASKED_IS_DEV: Cell<*const PointerAttr> = const { Cell::new(null()) };
}

/// Says what kind of memory `ptr` names. MPICH asks about nine times for each message, host messages too.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_query_pointer_attr(
    ptr: *const c_void,
    attr: *mut PointerAttr,
) -> c_int {
    mpl_call(|| {
        // SAFETY: the caller's contract.
        let attr = unsafe { required(attr, "MPL_gpu_query_pointer_attr: attr") }?;
        // MPICH mostly ignores a failure, and would go by whatever its stack held.
        (attr.kind, attr.device) = (MPL_GPU_POINTER_UNREGISTERED_HOST, MPL_GPU_DEVICE_INVALID);
        let info = &mut attr.device_attr;
        match frees::being_delivered(ptr) {
            Some(freed) => {
                *info = PointerInfo {
                    kind: MPL_GPU_POINTER_DEV,
                    device: freed.device,
                    ..PointerInfo::default()
                }
            }
            // SAFETY: the result goes to the caller's struct.
            None => check(unsafe { gpumem_pointer_query(ptr, info) })?,
        }
        if info.kind == MPL_GPU_POINTER_DEV {
            // The driver leaves this out when the current context cannot reach the memory.
            info.device_pointer = ptr as usize;
            ASKED_IS_DEV.set(null());
        }
        (attr.kind, attr.device) = (info.kind, info.device);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_get_buffer_bounds(
    ptr: *const c_void,
    base: *mut *mut c_void,
    size: *mut usize,
) -> c_int {
    mpl_call(|| {
        // SAFETY: the caller's contract.
        let (base, size) = unsafe {
            (
                required(base, "MPL_gpu_get_buffer_bounds: pbase")?,
                required(size, "MPL_gpu_get_buffer_bounds: len")?,
            )
        };
        if let Some(freed) = frees::being_delivered(ptr) {
            (*base, *size) = (freed.base as *mut c_void, freed.size);
            return Ok(());
        }
        // Without interception this call is what notices a free, so it comes before the delivery.
        // SAFETY: the results go to the caller's variables.
        let status = unsafe { gpumem_buffer_bounds(ptr, base, size) };
        frees::deliver();
        check(status)
    })
}

/// # Safety
/// `attr` is NULL or valid.
unsafe fn filled<'a>(attr: *const PointerAttr, what: &str) -> Result<&'a PointerAttr> {
    // SAFETY: the caller's contract.
    unsafe { attr.as_ref() }.ok_or_else(|| null_argument(what))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_get_dev_id_from_attr(attr: *const PointerAttr) -> c_int {
    guard(MPL_GPU_DEVICE_INVALID, || {
        // SAFETY: the caller's contract.
        Ok(unsafe { filled(attr, "MPL_gpu_get_dev_id_from_attr: attr") }?.device)
    })
}

/// 4.2's test for device memory, which asks about `ptr` only when `attr` is NULL.
#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_query_pointer_is_dev(
    ptr: *const c_void,
    attr: *const PointerAttr,
) -> c_int {
    let mut info = PointerInfo::default();
    // SAFETY: the caller's contract; the query's result goes to a local.
    let is_device = unsafe {
        match attr.as_ref() {
            Some(attr) => attr.kind == MPL_GPU_POINTER_DEV,
            None => {
                gpumem_pointer_query(ptr, &mut info) == SUCCESS && info.kind == MPL_GPU_POINTER_DEV
            }
        }
    };
    c_int::from(is_device)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_query_pointer_is_strict_dev(
    ptr: *const c_void,
    attr: *const PointerAttr,
) -> c_int {
    // SAFETY: the caller's contract.
    unsafe { MPL_gpu_query_pointer_is_dev(ptr, attr) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_attr_is_dev(attr: *const PointerAttr) -> c_int {
    guard(0, || {
        // SAFETY: the caller's contract.
        let is_device =
            unsafe { filled(attr, "MPL_gpu_attr_is_dev: attr") }?.kind == MPL_GPU_POINTER_DEV;
        if is_device {
            ASKED_IS_DEV.set(attr);
        }
        Ok(c_int::from(is_device))
    })
}

/// Whether `attr` describes device memory, in one of two senses that only the order of calls tells apart.
///
/// After `MPL_gpu_attr_is_dev`, MPICH is choosing a transport, and "no" makes it stage the copy: the right
/// answer for memory that cannot be exported. Otherwise "no" makes MPICH hand the pointer to the CPU, as in a
/// user's reduction, so all device memory must be "yes".
#[unsafe(no_mangle)]
unsafe extern "C" fn MPL_gpu_attr_is_strict_dev(attr: *const PointerAttr) -> c_int {
    guard(0, || {
        // SAFETY: the caller's contract.
        let queried = unsafe { filled(attr, "MPL_gpu_attr_is_strict_dev: attr") }?;
        let is_strict = queried.kind == MPL_GPU_POINTER_DEV
            && (ASKED_IS_DEV.get() != attr
                || exports(queried.device_attr.device_pointer as *const c_void));
        Ok(c_int::from(is_strict))
    })
}

/// Whether `MPL_gpu_ipc_handle_create` will succeed.
///
/// This exports for real: MPICH ignores a failure of its own later attempt, and would send whatever its
/// header last held, which can be another buffer's handle.
fn exports(ptr: *const c_void) -> bool {
    let mut handle = MaybeUninit::uninit();
    // SAFETY: the result goes to a local.
    gpumem_ipc_can_export(ptr) != 0
        && !driver::is_pooled(ptr)
        && unsafe { gpumem_ipc_export(ptr, handle.as_mut_ptr()) } == SUCCESS
}
