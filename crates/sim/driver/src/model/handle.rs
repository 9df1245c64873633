//! Handles, and the tables that give an object for one.

use gpumem_sim_common::status::*;
use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

/// A context, stream, event or any other object, as C sees it. Values are never reused.
pub type Handle = usize;

pub fn new_handle() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x5100_0000_0000);
    NEXT.fetch_add(16, SeqCst)
}

/// Objects of one kind.
pub struct Table<T>(pub HashMap<Handle, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Table<T> {
    pub fn add(&mut self, object: T) -> Handle {
        let handle = new_handle();
        self.0.insert(handle, object);
        handle
    }

    pub fn get(&mut self, handle: Handle) -> Status<&mut T> {
        self.0.get_mut(&handle).ok_or(INVALID_HANDLE)
    }

    pub fn remove(&mut self, handle: Handle) -> Status<T> {
        self.0.remove(&handle).ok_or(INVALID_HANDLE)
    }
}
