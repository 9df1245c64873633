//! What the driver keeps for each of the program's threads.

use super::handle::{Handle, new_handle};
use std::cell::Cell;

thread_local! {
    pub static IN_HOST_FUNCTION: Cell<bool> = const { Cell::new(false) };
}

#[derive(Default)]
pub struct Thread {
    pub contexts: Vec<Handle>,
    pub capture_mode: u32,
}

/// Gives this thread's id. Its state is kept by id, since programs call the driver from thread destructors.
pub fn thread_id() -> usize {
    thread_local!(static ID: Cell<usize> = const { Cell::new(0) });
    if ID.get() == 0 {
        ID.set(new_handle());
    }
    ID.get()
}
