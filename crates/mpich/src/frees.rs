//! Passes the frees of exported buffers on to MPICH's hook.
//!
//! That hook takes no lock, so it may not run on the freeing thread. A free waits here until MPICH
//! next asks for a buffer's bounds, which it does before each look-up in its cache. The hook then
//! asks about the freed pointer and asserts on the answer, so while it runs its thread is told what
//! the buffer was, whatever lives at that address by now.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::abi::FreeHook;
use crate::error::{Result, check, guard, lock};
use crate::gpumem::{HOOK_EXPORTED_ONLY, gpumem_free_hook_add};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Buffer {
    pub base: usize,
    pub size: usize,
    pub device: c_int,
}

struct Ledger {
    hooks: Vec<FreeHook>,
    exported: BTreeMap<usize, Buffer>,
    freed: VecDeque<Buffer>,
}

impl Ledger {
    const EMPTY: Self = Self {
        hooks: Vec::new(),
        exported: BTreeMap::new(),
        freed: VecDeque::new(),
    };

    fn note_export(&mut self, buffer: Buffer) {
        self.exported.insert(buffer.base, buffer);
    }

    fn note_free(&mut self, base: usize) {
        let buffer = self.exported.remove(&base);
        if !self.hooks.is_empty() {
            self.freed.extend(buffer);
        }
    }

    fn next_free(&mut self) -> Option<(Buffer, Vec<FreeHook>)> {
        self.freed
            .pop_front()
            .map(|buffer| (buffer, self.hooks.clone()))
    }
}

static LEDGER: Mutex<Ledger> = Mutex::new(Ledger::EMPTY);
/// This lock is held while hooks run, so no other thread reaches its look-up before the stale entry goes.
static DELIVERY: Mutex<()> = Mutex::new(());
/// This flag spares ordinary pointer queries the access to `DELIVERING`.
static ANY_THREAD_DELIVERING: AtomicBool = AtomicBool::new(false);

thread_local! {
    static DELIVERING: Cell<Option<Buffer>> = const { Cell::new(None) };
}

extern "C" fn on_free(base: *mut c_void, _size: usize, _user: *mut c_void) {
    guard((), || {
        lock(&LEDGER).note_free(base as usize);
        Ok(())
    });
}

fn listen() -> Result {
    static LISTENING: Mutex<bool> = Mutex::new(false);
    let mut listening = lock(&LISTENING);
    if !*listening {
        let mut id = 0;
        // SAFETY: the result goes to a local, and this library is never unloaded.
        check(unsafe { gpumem_free_hook_add(on_free, null_mut(), HOOK_EXPORTED_ONLY, &mut id) })?;
        *listening = true;
    }
    Ok(())
}

pub fn add_hook(hook: FreeHook) {
    lock(&LEDGER).hooks.push(hook);
}

pub fn forget_all() {
    *lock(&LEDGER) = Ledger::EMPTY;
}

/// Records that MPICH has a handle for `buffer`.
pub fn note_export(buffer: Buffer) -> Result {
    listen()?;
    lock(&LEDGER).note_export(buffer);
    Ok(())
}

/// Runs the hooks, newest first, for every free that is waiting.
pub fn deliver() {
    if DELIVERING.get().is_some() {
        return;
    }
    let _alone = lock(&DELIVERY);
    loop {
        let Some((buffer, hooks)) = lock(&LEDGER).next_free() else {
            return;
        };
        DELIVERING.set(Some(buffer));
        ANY_THREAD_DELIVERING.store(true, Ordering::Relaxed);
        for hook in hooks.iter().rev() {
            // SAFETY: MPICH registered the hook for this use, and has not finalised since.
            unsafe { hook(buffer.base as *mut c_void) };
        }
        ANY_THREAD_DELIVERING.store(false, Ordering::Relaxed);
        DELIVERING.set(None);
    }
}

/// The freed buffer that held `ptr`, if this thread is running the hooks for it.
#[inline]
pub fn being_delivered(ptr: *const c_void) -> Option<Buffer> {
    if !ANY_THREAD_DELIVERING.load(Ordering::Relaxed) {
        return None;
    }
    DELIVERING
        .get()
        .filter(|buffer| (ptr as usize).wrapping_sub(buffer.base) < buffer.size)
}

#[cfg(test)]
mod tests {
    use super::*;

    const BUFFER: Buffer = Buffer {
        base: 0x1000,
        size: 64,
        device: 1,
    };

    extern "C" fn hook(_: *mut c_void) {}

    #[test]
    fn a_buffer_exported_many_times_is_reported_once() {
        let mut ledger = Ledger {
            hooks: vec![hook],
            ..Ledger::EMPTY
        };
        ledger.note_export(BUFFER);
        ledger.note_export(BUFFER);
        for base in [BUFFER.base, BUFFER.base, 0x2000] {
            ledger.note_free(base);
        }
        assert_eq!(ledger.freed, [BUFFER]);
    }

    #[test]
    fn nothing_piles_up_without_a_hook() {
        let mut ledger = Ledger::EMPTY;
        ledger.note_export(BUFFER);
        ledger.note_free(BUFFER.base);
        assert!(ledger.exported.is_empty() && ledger.freed.is_empty());
    }
}
