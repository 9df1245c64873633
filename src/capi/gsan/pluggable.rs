//! Triton's own three names, with the signatures of a PyTorch pluggable allocator.
//!
//! Where gpumem is preloaded, the loader binds the calls in Triton's own module to these functions too. Triton
//! would not watch memory from outside its own reservation, so those calls go back to its module. Each
//! function passes its return address on, which tells who has called.

use std::arch::naked_asm;
use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::mem::transmute;
use std::ptr::null_mut;

use super::{allocate, free};
use crate::base::error::invalid;
use crate::base::symbols::definition_seen_by;
use crate::capi::guard::guard;
use crate::interpose::forward::{self, Object};
use crate::triton::gsan::layout::Pool;

type Malloc = extern "C" fn(isize, c_int, *mut c_void) -> *mut c_void;
type Free = extern "C" fn(*mut c_void, isize, c_int, *mut c_void);

/// Gives Triton's function `name`, if the call came from Triton's module.
fn tritons_own(name: &CStr, call_site: usize) -> Option<usize> {
    // Asking the loader takes microseconds. A caller has one site to allocate and one to free.
    thread_local!(static OTHER_CALLERS: Cell<[usize; 2]> = const { Cell::new([0; 2]) });
    let recent = OTHER_CALLERS.get();
    if recent.contains(&call_site) {
        return None;
    }
    let own = ask_loader(name, call_site);
    if own.is_none() {
        OTHER_CALLERS.set([call_site, recent[0]]);
    }
    own
}

#[cold]
fn ask_loader(name: &CStr, call_site: usize) -> Option<usize> {
    if !forward::is_in_global_scope() {
        return None;
    }
    let caller = Object::containing(call_site)?;
    let defined_there = |name| {
        let address = definition_seen_by(caller.path, name)?;
        (Object::containing(address)?.base == caller.base).then_some(address)
    };
    defined_there(c"PyInit_gsan_allocator")?;
    defined_there(name).filter(|&function| !forward::is_ours(function))
}

extern "C" fn malloc_from<const WRITE_ONCE: bool>(
    size: isize,
    device: c_int,
    stream: *mut c_void,
    call_site: usize,
) -> *mut c_void {
    let (name, pool) = match WRITE_ONCE {
        false => (c"gsanMalloc", Pool::Normal),
        true => (c"gsanMallocWriteOnce", Pool::WriteOnce),
    };
    let result = guard(&name.to_string_lossy(), || {
        if let Some(own) = tritons_own(name, call_site) {
            // SAFETY: Triton's function of this name has this signature.
            return Ok(unsafe { transmute::<usize, Malloc>(own) }(
                size, device, stream,
            ));
        }
        let size = usize::try_from(size).map_err(|_| invalid!("the size is negative: {size}"))?;
        allocate(size, device, stream, pool)
    });
    result.unwrap_or(null_mut())
}

extern "C" fn free_from(
    ptr: *mut c_void,
    size: isize,
    device: c_int,
    stream: *mut c_void,
    call_site: usize,
) {
    let _ = guard("gsanFree", || {
        let Some(own) = tritons_own(c"gsanFree", call_site) else {
            return free(ptr, stream);
        };
        // SAFETY: Triton's function of this name has this signature.
        let own = unsafe { transmute::<usize, Free>(own) };
        own(ptr, size, device, stream);
        Ok(())
    });
}

/// As `gpumem_gsan_alloc` from the normal pool, with the signature of a PyTorch pluggable allocator.
/// Returns NULL for a size of 0 or less, and on failure.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub extern "C" fn gsanMalloc(size: isize, device: c_int, stream: *mut c_void) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("mov rcx, [rsp]", "jmp {}", sym malloc_from::<false>);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov x3, x30", "b {}", sym malloc_from::<false>);
}

/// As `gsanMalloc`, from the write-once pool.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub extern "C" fn gsanMallocWriteOnce(
    size: isize,
    device: c_int,
    stream: *mut c_void,
) -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("mov rcx, [rsp]", "jmp {}", sym malloc_from::<true>);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov x3, x30", "b {}", sym malloc_from::<true>);
}

/// As `gpumem_gsan_free`, with PyTorch's signature. The size and the device are not used.
#[unsafe(no_mangle)]
#[unsafe(naked)]
pub extern "C" fn gsanFree(ptr: *mut c_void, size: isize, device: c_int, stream: *mut c_void) {
    #[cfg(target_arch = "x86_64")]
    naked_asm!("mov r8, [rsp]", "jmp {}", sym free_from);
    #[cfg(target_arch = "aarch64")]
    naked_asm!("mov x4, x30", "b {}", sym free_from);
}
