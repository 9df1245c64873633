//! Rewrites the stubs' code, to look like an unknown driver or like a rival hooking library.

use crate::entry::Entry;
use gpumem_sim_common::status::*;
use rustix::mm::{MprotectFlags, mprotect};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

const OS_PAGE: usize = 4096;
/// No stub is longer.
const STUB_BYTES: usize = 96;
/// No stub has its call earlier.
const CALL_OFFSET: usize = 22;
const JUMP: u64 = 0xe9;
const TRAP: u8 = 0xcc;

/// Makes the stub jump straight to the driver's function. Other threads may be running it.
pub fn displace(entry: &Entry) -> Status {
    edit(entry, |code| {
        let distance = (entry.implementation as usize).wrapping_sub(code as usize + 5) as u32;
        // SAFETY: stubs are aligned to 16 bytes, and `edit` made this one writable.
        let head = unsafe { AtomicU64::from_ptr(code.cast()) };
        let kept = head.load(SeqCst) >> 40 << 40;
        head.store(kept | u64::from(distance) << 8 | JUMP, SeqCst);
    })
}

/// Leaves nothing of the known shape. Only for load time, when no thread can be in the stub.
pub fn disguise(entry: &Entry) -> Status {
    edit(entry, |code| {
        // SAFETY: `edit` made these bytes writable, and nothing runs them yet.
        let code = unsafe { std::slice::from_raw_parts_mut(code, STUB_BYTES) };
        if let Some(call) = code[CALL_OFFSET..]
            .windows(2)
            .position(|pair| pair == [0xff, 0x15])
        {
            code[..CALL_OFFSET + call + 6].fill(TRAP);
        }
    })?;
    displace(entry)
}

fn edit(entry: &Entry, change: impl FnOnce(*mut u8)) -> Status {
    ensure(cfg!(target_arch = "x86_64"), NOT_SUPPORTED)?;
    let start = entry.stub as usize / OS_PAGE * OS_PAGE;
    let length = entry.stub as usize + STUB_BYTES - start;
    let protect = |extra| {
        let flags = MprotectFlags::READ | MprotectFlags::EXEC | extra;
        // SAFETY: the pages are this library's code, and stay executable.
        unsafe { mprotect(start as *mut _, length, flags) }.map_err(|_| OPERATING_SYSTEM)
    };
    protect(MprotectFlags::WRITE)?;
    change(entry.stub as *mut u8);
    protect(MprotectFlags::empty())
}
