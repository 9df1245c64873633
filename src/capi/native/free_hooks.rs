//! The functions of `gpumem.h` that add and remove free hooks.

use std::ffi::{c_uint, c_void};

use super::status::{gpumem_status_t, status};
use crate::base::error::invalid;
use crate::base::process;
use crate::capi::guard::required;
use crate::capi::shared;
use crate::lifecycle::free_hooks::{self, Interface};

/// A hook runs on the freeing thread before the memory goes, and may call gpumem and CUDA.
pub type gpumem_free_hook_t =
    Option<extern "C" fn(base: *mut c_void, size: usize, user: *mut c_void)>;

/// With this flag, the hook runs only for buffers that have an IPC handle, whenever that handle ends.
pub const GPUMEM_HOOK_EXPORTED_ONLY: c_uint = 1;

/// Adds a hook for the frees of this process's device memory; the newest runs first.
/// `id` may be NULL. At most 1,024 hooks can be registered at once.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_free_hook_add(
    hook: gpumem_free_hook_t,
    user: *mut c_void,
    flags: c_uint,
    id: Option<&mut u64>,
) -> gpumem_status_t {
    status("gpumem_free_hook_add", || {
        let (hook, user) = (required(hook, "hook")?, user as usize);
        if flags & !GPUMEM_HOOK_EXPORTED_ONLY != 0 {
            return Err(invalid!("flags {flags:#x} has an unknown bit"));
        }
        let callback = move |buffer: std::ops::Range<usize>| {
            hook(
                buffer.start as *mut c_void,
                buffer.len(),
                user as *mut c_void,
            )
        };
        let added = shared::add_hook(Interface::Native, flags != 0, Box::new(callback))?;
        if let Some(id) = id {
            *id = added;
        }
        Ok(())
    })
}

/// Removes a hook, from inside a hook too. It does not wait for a call that another thread has begun.
#[unsafe(no_mangle)]
pub extern "C" fn gpumem_free_hook_remove(id: u64) -> gpumem_status_t {
    status("gpumem_free_hook_remove", || {
        process::refuse_in_forked_child()?;
        free_hooks::remove(id)
    })
}
