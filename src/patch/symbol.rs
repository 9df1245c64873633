//! Makes the dynamic loader give another function for one of the driver's symbols.
//!
//! A hook runs inside the driver's stub, so it cannot spare a caller the rest of that stub. A changed symbol
//! can, but only for callers that look it up afterwards.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::mm::{self, MprotectFlags};
use rustix::param::page_size;

use super::image::Image;

const RTLD_DL_SYMENT: i32 = 1;

/// Has `dlsym` give `function` in place of the driver's `entry`, or gives `None` and changes nothing. The call
/// takes the loader's lock, and two threads must not make it at once.
pub fn redirect_symbol(entry: usize, function: usize) -> Option<()> {
    let image = Image::containing(entry)?;
    let mut symbol: *mut libc::Elf64_Sym = std::ptr::null_mut();
    // SAFETY: all-zero is a valid `Dl_info`, and this request writes the address of a symbol of the driver's
    // table, which is aligned and stays loaded.
    let value = unsafe {
        let (mut info, place) = (std::mem::zeroed(), (&raw mut symbol).cast());
        libc::dladdr1(entry as *const c_void, &mut info, place, RTLD_DL_SYMENT);
        if info.dli_saddr as usize != entry || symbol.is_null() {
            return None;
        }
        AtomicU64::from_ptr(&raw mut (*symbol).st_value)
    };
    let start = value.as_ptr().addr() / page_size() * page_size();
    let is_on_page =
        |range: &std::ops::Range<usize>| range.start < start + page_size() && start < range.end;
    let mut access = MprotectFlags::READ;
    access.set(MprotectFlags::EXEC, image.code.iter().any(is_on_page));
    access.set(MprotectFlags::WRITE, image.data.iter().any(is_on_page));
    // SAFETY: the page keeps each kind of access that its segment has.
    let protect = |access| unsafe { mm::mprotect(start as *mut c_void, page_size(), access) };
    protect(access | MprotectFlags::WRITE).ok()?;
    value.fetch_add(function.wrapping_sub(entry) as u64, Relaxed);
    protect(access).ok()
}
