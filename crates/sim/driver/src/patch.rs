//! Rewrites the library's code and symbols, to look like another driver or like a hooking library.

use crate::entry::Entry;
use crate::stub::{STARTS_WITH_FRAME, STUB_BYTES};
use gpumem_sim_common::settings::Stubs;
use gpumem_sim_common::status::*;
use rustix::mm::{MprotectFlags, mprotect};
use std::ffi::c_void;
use std::sync::atomic::Ordering::SeqCst;

const WRAPPER: usize = STUB_BYTES * if cfg!(target_arch = "x86_64") { 3 } else { 1 };

/// Makes the stub jump straight to the driver's function. Other threads may be running it.
pub fn displace(entry: &Entry) -> Status {
    edit(entry.stub.cast(), |code| {
        write_jump(code, entry.implementation as usize)
    })
}

/// Makes the stub jump to a wrapper that counts the call and comes back, as UCX does.
pub fn wrap(entry: &Entry) -> Status {
    edit(entry.stub.cast(), |code| {
        write_jump(code, code as usize + WRAPPER)
    })
}

/// Gives the stub another driver's shape, of which aarch64 has only one real one. Call this only at load
/// time, when no thread can be in the stub.
pub fn reshape(entry: &Entry, shape: Stubs) -> Status {
    let template = match shape {
        Stubs::Unknown => None,
        Stubs::A if cfg!(target_arch = "x86_64") => Some(STUB_BYTES),
        Stubs::C if cfg!(target_arch = "x86_64") => Some(2 * STUB_BYTES),
        _ => return Ok(()),
    };
    STARTS_WITH_FRAME.store(false, SeqCst);
    // SAFETY: `edit` made the stub writable, nothing runs it yet, and the templates follow it.
    edit(entry.stub.cast(), |code| unsafe {
        match template {
            Some(offset) => code.copy_from_nonoverlapping(code.add(offset), STUB_BYTES),
            None => {
                code.write_bytes(
                    if cfg!(target_arch = "x86_64") {
                        0xcc
                    } else {
                        0
                    },
                    STUB_BYTES,
                );
                write_jump(code, entry.implementation as usize);
            }
        }
    })
}

/// Takes the entry point out of the loader's sight. What has been bound to it already stays.
pub fn hide(entry: &Entry) -> Status {
    const RTLD_DL_SYMENT: i32 = 1;
    let (mut place, mut symbol) = (
        std::mem::MaybeUninit::uninit(),
        std::ptr::null_mut::<c_void>(),
    );
    // SAFETY: both outputs are valid for writing.
    unsafe {
        libc::dladdr1(
            entry.stub.cast(),
            place.as_mut_ptr(),
            &mut symbol,
            RTLD_DL_SYMENT,
        )
    };
    if symbol.is_null() {
        // The simulator is linked into a test, which exports nothing.
        return Ok(());
    }
    // SAFETY: `edit` made the symbol writable. The loader passes over one that has no value.
    edit(symbol.cast(), |symbol| unsafe {
        (*symbol.cast::<libc::Elf64_Sym>()).st_value = 0
    })
}

#[cfg(target_arch = "x86_64")]
fn write_jump(code: *mut u8, target: usize) {
    use std::sync::atomic::AtomicU64;
    let distance = target.wrapping_sub(code as usize + 5) as u32;
    // SAFETY: stubs are aligned to 16 bytes, and `edit` made this one writable.
    let head = unsafe { AtomicU64::from_ptr(code.cast()) };
    let kept = head.load(SeqCst) >> 40 << 40;
    head.store(kept | u64::from(distance) << 8 | 0xe9, SeqCst);
}

#[cfg(target_arch = "aarch64")]
fn write_jump(code: *mut u8, target: usize) {
    unsafe extern "C" {
        fn __clear_cache(start: *mut u8, end: *mut u8);
    }
    let distance = (target.wrapping_sub(code as usize) >> 2) as u32 & 0x3ff_ffff;
    // SAFETY: `edit` made the stub writable.
    unsafe {
        code.cast::<u32>().write_volatile(0x1400_0000 | distance);
        __clear_cache(code, code.add(STUB_BYTES));
    }
}

/// Runs `change` while a stub's length of this library's read-only memory is writable.
fn edit(address: *const u8, change: impl FnOnce(*mut u8)) -> Status {
    // SAFETY: `sysconf` has no preconditions.
    let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let start = address as usize / page * page;
    let length = address as usize + STUB_BYTES - start;
    let protect = |extra| {
        let flags = MprotectFlags::READ | MprotectFlags::EXEC | extra;
        // SAFETY: the pages keep every permission that they had.
        unsafe { mprotect(start as *mut _, length, flags) }.map_err(|_| OPERATING_SYSTEM)
    };
    protect(MprotectFlags::WRITE)?;
    change(address.cast_mut());
    protect(MprotectFlags::empty())
}
