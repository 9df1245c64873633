//! Decides, once for the process, whether the interception works and may be trusted.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::*};

use super::forward;
use crate::base::config::{self, settings};
use crate::base::error::{Error, Result};
use crate::base::process;
use crate::base::sync::{Mutex, Rank};
use crate::base::trace::{self, Cause};
use crate::driver::{self, api};
use crate::lifecycle::readings;
use crate::order::contexts;
use crate::patch::{self, Trust};

/// The outcome of patching the driver, which is unset before the attempt. An error holds the reason.
pub static PATCHED: OnceLock<Result<(), String>> = OnceLock::new();
pub const TURNED_OFF: &str = "GPUMEM_INTERCEPT is off";
static ATTACHED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_SELF_TESTING: Cell<bool> = const { Cell::new(false) };
}

/// Whether [`attach`] has succeeded, with the interception or without it.
#[inline]
pub fn is_attached() -> bool {
    ATTACHED.load(Acquire)
}

/// Loads the driver, starts the trace, and turns the handlers on if their self-test passes. Call this when
/// CUDA is about to be used. It waits for [`PATCHED`], so patching must have begun unless it is turned off.
pub fn attach() -> Result<()> {
    static ATTACHING: Mutex<()> = Mutex::new(Rank::Startup, ());
    // Everything that takes the loader's lock comes before `ATTACHING`, which a constructor may wait for.
    let driver = driver::load()?;
    process::watch_forks();
    trace::prepare();
    readings::prepare();
    let patched = settings().intercept.then(|| PATCHED.wait());
    let exported_free = driver.symbol(c"cuMemFree_v2");

    let attaching = ATTACHING.lock();
    if is_attached() {
        return Ok(());
    }
    trace::start();
    let verdict = match patched {
        None if config::is_sharing() => Err((log::Level::Warn, TURNED_OFF.to_owned())),
        None => Err((log::Level::Info, TURNED_OFF.to_owned())),
        Some(Err(why)) => Err((log::Level::Warn, why.clone())),
        Some(Ok(())) => self_test(exported_free)?.map_err(|why| (log::Level::Warn, why)),
    };
    match verdict {
        Ok(()) => follow_the_driver()?,
        Err((level, why)) => patch::distrust(Trust::ALL, level, &why),
    }
    ATTACHED.store(true, Release);
    drop(attaching);
    warn_of_rival_nccl();
    Ok(())
}

/// Whether the call that is being dispatched is the self-test's. Asking also records that it has arrived.
pub fn answer_self_test() -> bool {
    IS_SELF_TESTING.replace(false)
}

/// Proves that a call reaches our handler, and that runtimes are given the entry points we patched.
/// The inner error says why the interception cannot work. After the outer one, a later attempt may succeed.
fn self_test(exported_free: Option<usize>) -> Result<Result<(), String>> {
    IS_SELF_TESTING.set(true);
    let _ = api::observed::cuMemGetInfo_v2(&mut 0, &mut 0);
    if IS_SELF_TESTING.replace(false) {
        return Ok(Err("its self-test did not reach the handler".into()));
    }
    match driver::address_for_runtime(c"cuMemFree") {
        Ok(address) if Some(address) == exported_free => Ok(Ok(())),
        Ok(_) => Ok(Err(
            "this driver gives runtimes other entry points than it exports".into(),
        )),
        Err(Error::Unsupported(why)) => Ok(Err(why)),
        Err(error) => Err(error),
    }
}

fn warn_of_rival_nccl() {
    if let Some(library) = forward::rival_nccl() {
        // A program that opened gpumem privately, as Python does, never meant it to interpose.
        let level = if forward::is_in_global_scope() {
            log::Level::Warn
        } else {
            log::Level::Info
        };
        log::log!(
            level,
            "ncclMemAlloc comes from {library}, not gpumem: link -lgpumem before -lnccl, or preload libgpumem.so.1"
        );
    }
}

/// Marks the trace as incomplete at exit if another library has overwritten a patch. Such a library may take
/// every call, which leaves gpumem no earlier chance to notice.
extern "C" fn trace_unnoticed_loss() {
    if let Some(name) = patch::unjudged(Trust::MEMORY) {
        trace::record_gap(Cause::Lost, &format!("another library patched {name:?}"));
    }
}

fn follow_the_driver() -> Result<()> {
    if driver::is_initialized() {
        patch::note_missed_calls();
        trace::record_gap(Cause::Late, "CUDA was in use before gpumem was loaded");
        contexts::discover()?;
    }
    if trace::wants_events() {
        process::at_exit(trace_unnoticed_loss);
    }
    patch::activate();
    log::info!("intercepting the driver's entry points");
    Ok(())
}
