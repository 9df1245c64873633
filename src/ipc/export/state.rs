//! This process's one set of exports, which exists from its first export on.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::*};

use super::exports::Exports;
use crate::base::error::Result;
use crate::base::process::PrivateFd;
use crate::base::sync::{Mutex, Rank, get_or_try_init};
use crate::ipc::protocol::table::SharedExportTable;
use crate::patch::{self, Trust};

/// The table that this process shows to its importers, and the descriptor by which they map it.
pub struct Published {
    pub table: SharedExportTable,
    pub table_fd: PrivateFd,
}

static STATE: OnceLock<Published> = OnceLock::new();
static EXPORTS: Mutex<Option<Exports>> = Mutex::new(Rank::Exports, None);
static ANY: AtomicBool = AtomicBool::new(false);

pub fn get() -> Option<&'static Published> {
    STATE.get()
}

/// Creates the shared table and the set of exports, unless they exist.
pub fn create() -> Result<()> {
    let state = get_or_try_init(&STATE, || {
        SharedExportTable::create().map(|(table, table_fd)| Published { table, table_fd })
    })?;
    if !patch::verify(Trust::MEMORY) {
        state.table.set_misses_frees();
    }
    let new = || Exports::new(&state.table);
    EXPORTS.lock().get_or_insert_with(new);
    Ok(())
}

/// Says whether any memory is exported, without taking the lock.
#[inline]
pub fn any() -> bool {
    ANY.load(Acquire)
}

/// Runs `work` under the exports' lock, or gives `None` if nothing was ever exported.
#[inline(never)]
pub fn change<T>(work: impl FnOnce(&mut Exports) -> T) -> Option<T> {
    let mut exports = EXPORTS.lock();
    let exports = exports.as_mut()?;
    let outcome = work(exports);
    ANY.store(exports.slots.in_use() > 0, Release);
    Some(outcome)
}

/// As [`change`], but gives the default, without taking the lock, if nothing is exported now.
#[inline(always)]
pub fn change_if_any<T: Default>(work: impl FnOnce(&mut Exports) -> T) -> T {
    match any() {
        true => change(work).unwrap_or_default(),
        false => T::default(),
    }
}
