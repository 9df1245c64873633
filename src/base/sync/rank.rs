//! The order of gpumem's locks. A debug build aborts when a thread breaks it.

/// A lock's place in the order. A thread may wait for a lock only while every lock that it holds is listed
/// before that one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rank {
    Startup,
    GsanSetup,
    GsanPeers,
    KernelModules,
    ContextDestroy,
    ShadowPool,
    PoolPeers,
    Zeroer,
    CacheRelease,
    SpareShadow,
    DeferredFrees,
    ImportMalloc,
    ImportClose,
    Launches,
    ImportMirrors,
    ImportedPools,
    ImportMappings,
    IpcStart,
    Exports,
    Fence,
    CaptureProbe,
    CaptureBegin,
    Captures,
    PoolState,
    CacheTable,
    Contexts,
    ImportedRanges,
    AddressSpace,
    Registry,
    Caller,
    /// A small table's lock, under which only the ranks listed after this one may be taken.
    Leaf,
    Probe,
    Trust,
    TraceFile,
}

#[cfg(debug_assertions)]
thread_local! {
    /// The ranks that this thread holds, one bit for each.
    static HELD: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
}

/// Marks a rank as held by this thread. A release build keeps nothing.
pub struct Held {
    #[cfg(debug_assertions)]
    bit: u64,
}

impl Rank {
    /// Checks the order, and marks the rank as held. Call this before waiting for a lock.
    #[inline(always)]
    #[track_caller]
    pub fn wait(self) -> Held {
        #[cfg(debug_assertions)]
        if HELD.get() >> self as u32 != 0 {
            fail(format_args!("waits for the lock {self:?}"));
        }
        self.hold()
    }

    /// Marks the rank as held with no check, since a lock that was only tried cannot deadlock.
    #[inline(always)]
    pub fn hold(self) -> Held {
        Held {
            #[cfg(debug_assertions)]
            bit: {
                let (before, bit) = (HELD.get(), 1 << self as u32);
                HELD.set(before | bit);
                bit & !before
            },
        }
    }
}

impl Drop for Held {
    #[inline(always)]
    fn drop(&mut self) {
        #[cfg(debug_assertions)]
        HELD.set(HELD.get() & !self.bit);
    }
}

/// Aborts a debug build if this thread holds a lock. Call this before a free hook, which may come back into
/// gpumem, and before the dynamic loader, whose lock a library's constructor holds while it calls CUDA.
#[inline(always)]
#[track_caller]
pub fn assert_no_lock_is_held(_callee: &str) {
    #[cfg(debug_assertions)]
    if HELD.get() != 0 {
        fail(format_args!("calls {_callee}"));
    }
}

/// Reports a breach and aborts. A panic would be caught at the C boundary, and a test could then pass.
#[cfg(debug_assertions)]
#[track_caller]
fn fail(what: std::fmt::Arguments) -> ! {
    let (place, highest) = (std::panic::Location::caller(), HELD.get().ilog2());
    eprintln!("gpumem: lock order: {place} {what} while it holds the lock of rank {highest}");
    std::process::abort()
}

#[cfg(all(test, debug_assertions))]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    use super::*;

    #[test]
    fn locks_may_be_taken_in_order_and_dropped_in_any() {
        let (first, second) = (Rank::Startup.wait(), Rank::Registry.wait());
        drop(first);
        assert_eq!(HELD.get(), 1 << Rank::Registry as u32);
        drop(second);
        assert_eq!(HELD.get(), 0);
    }

    #[test]
    fn the_opposite_order_aborts() {
        const IN_CHILD: &str = "RANK_TEST_CHILD";
        if std::env::var_os(IN_CHILD).is_some() {
            let _held = (Rank::Registry.wait(), Rank::Startup.wait());
            return;
        }
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--nocapture", "the_opposite_order_aborts"]);
        let output = child.env(IN_CHILD, "1").output().unwrap();
        assert_eq!(output.status.signal(), Some(libc::SIGABRT));
        assert!(String::from_utf8_lossy(&output.stderr).contains("waits for the lock Startup"));
    }
}
