//! The chain of free hooks. No lock is held while one runs, so a hook may call anything.

use std::cell::Cell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::*;

use crate::base::error::{Error, Result, invalid};
use crate::base::process::OnDrop;
use crate::base::sync::atomic::{AtomicBool, AtomicUsize};
use crate::base::sync::{Mutex, Rank, assert_no_lock_is_held};

pub const MAX_HOOKS: usize = 1024;

/// The interface through which a hook was added.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interface {
    Native,
    /// The hook is MPICH's, and `MPL_gpu_finalize` removes it.
    Mpl,
}

pub type Callback = Box<dyn Fn(Range<usize>) + Send + Sync>;

struct Hook {
    id: u64,
    interface: Interface,
    exported_only: bool,
    callback: Callback,
    removed: AtomicBool,
}

/// The hooks, oldest first. A change makes a new list, so a free goes on with the list that it started with.
struct Chain {
    hooks: Option<Arc<[Arc<Hook>]>>,
    last_id: u64,
}

static CHAIN: Mutex<Chain> = Mutex::new(
    Rank::Leaf,
    Chain {
        hooks: None,
        last_id: 0,
    },
);
static COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static ANNOUNCED: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
}

impl Chain {
    fn iter(&self) -> impl Iterator<Item = &Arc<Hook>> {
        self.hooks.iter().flat_map(|hooks| hooks.iter())
    }

    fn replace(&mut self, hooks: Arc<[Arc<Hook>]>) {
        COUNT.store(hooks.len(), Release);
        self.hooks = Some(hooks);
    }
}

/// Adds a hook, and gives its id. With `exported_only` the hook hears only of exported buffers.
pub fn add(interface: Interface, exported_only: bool, callback: Callback) -> Result<u64> {
    let mut chain = CHAIN.lock();
    if chain.iter().count() >= MAX_HOOKS {
        return Err(Error::Limit(format!(
            "{MAX_HOOKS} free hooks are registered already"
        )));
    }
    chain.last_id += 1;
    let hook = Arc::new(Hook {
        id: chain.last_id,
        interface,
        exported_only,
        callback,
        removed: AtomicBool::new(false),
    });
    let hooks = chain.iter().cloned().chain([hook]).collect();
    chain.replace(hooks);
    Ok(chain.last_id)
}

/// Removes a native hook. A call of it that has begun on another thread is not waited for.
pub fn remove(id: u64) -> Result<()> {
    match remove_where(|hook| hook.id == id && hook.interface == Interface::Native) {
        0 => Err(invalid!("no free hook has the id {id}")),
        _ => Ok(()),
    }
}

pub fn remove_all_of(interface: Interface) {
    remove_where(|hook| hook.interface == interface);
}

fn remove_where(doomed: impl Fn(&Hook) -> bool) -> usize {
    let mut chain = CHAIN.lock();
    let (removed, kept): (Vec<_>, Vec<_>) = chain.iter().cloned().partition(|hook| doomed(hook));
    removed
        .iter()
        .for_each(|hook| hook.removed.store(true, Release));
    chain.replace(kept.into());
    removed.len()
}

#[inline]
pub fn any() -> bool {
    COUNT.load(Acquire) > 0
}

/// Runs the chain for `buffer`, newest first.
pub fn fire(buffer: Range<usize>, exported: bool) {
    let Some(hooks) = CHAIN.lock().hooks.clone() else {
        return;
    };
    assert_no_lock_is_held("a free hook");
    let outer = ANNOUNCED.replace((buffer.start, buffer.end));
    let _restore = OnDrop(|| ANNOUNCED.set(outer));
    for hook in hooks.iter().rev() {
        if (exported || !hook.exported_only) && !hook.removed.load(Acquire) {
            (hook.callback)(buffer.clone());
        }
    }
}

/// The buffer that this thread's hooks are being told of, if it holds `address`. A hook asks for
/// its bounds, and must get them even if the free was noticed late.
#[inline]
pub fn announced(address: usize) -> Option<Range<usize>> {
    let (start, end) = ANNOUNCED.get();
    Some(start..end).filter(|buffer| buffer.contains(&address))
}

#[cfg(all(test, loom))]
mod model;
