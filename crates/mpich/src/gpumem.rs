//! The part of `gpumem.h` that the adapters use. A call that fails has logged why.

use std::ffi::{CString, c_char, c_int, c_uint, c_void};

use crate::abi::IpcHandle;
pub use crate::abi::PointerInfo;

pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const HOOK_EXPORTED_ONLY: c_uint = 1;
pub const MAP_HELD: c_uint = 1;
pub const MAP_FOREVER: c_uint = 2;

type FreeHook = extern "C" fn(base: *mut c_void, size: usize, user: *mut c_void);

unsafe extern "C" {
    pub safe fn gpumem_version() -> *const c_char;
    fn gpumem_log(level: c_int, text: *const c_char);
    pub fn gpumem_free_hook_add(
        hook: FreeHook,
        user: *mut c_void,
        flags: c_uint,
        id: *mut u64,
    ) -> Status;
    pub fn gpumem_pointer_query(ptr: *const c_void, info: *mut PointerInfo) -> Status;
    pub fn gpumem_buffer_bounds(
        ptr: *const c_void,
        base: *mut *mut c_void,
        size: *mut usize,
    ) -> Status;
    pub safe fn gpumem_ipc_can_export(ptr: *const c_void) -> c_int;
    pub fn gpumem_ipc_export(ptr: *const c_void, handle: *mut IpcHandle) -> Status;
    pub fn gpumem_ipc_is_current(handle: *const IpcHandle, ptr: *const c_void) -> c_int;
    pub fn gpumem_ipc_map(
        handle: *const IpcHandle,
        device: c_int,
        flags: c_uint,
        base: *mut *mut c_void,
        size: *mut usize,
    ) -> Status;
    pub fn gpumem_ipc_unmap(base: *mut c_void) -> Status;
    pub fn gpumem_device_count(count: *mut c_int) -> Status;
    pub fn gpumem_device_global_id(device: c_int, id: *mut c_int) -> Status;
    pub fn gpumem_device_alloc(ptr: *mut *mut c_void, size: usize, device: c_int) -> Status;
    pub fn gpumem_device_free(ptr: *mut c_void) -> Status;
    pub fn gpumem_host_alloc(ptr: *mut *mut c_void, size: usize) -> Status;
    pub fn gpumem_host_free(ptr: *mut c_void) -> Status;
    pub fn gpumem_host_register(ptr: *const c_void, size: usize) -> Status;
    pub fn gpumem_host_unregister(ptr: *const c_void) -> Status;
}

pub enum Level {
    Error = 1,
    Warning = 2,
    Info = 3,
}

pub fn log(level: Level, text: &str) {
    let text = CString::new(text).unwrap_or_default();
    // SAFETY: `text` is a C string that outlives the call.
    unsafe { gpumem_log(level as c_int, text.as_ptr()) }
}
