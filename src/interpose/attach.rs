//! Decides, once, whether the patched driver is followed.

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

/// What came of patching the driver. The error says why it could not be done.
pub static PATCHED: OnceLock<Result<(), String>> = OnceLock::new();
pub const TURNED_OFF: &str = "GPUMEM_INTERCEPT is off";
static ATTACHED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static IS_SELF_TESTING: Cell<bool> = const { Cell::new(false) };
}

#[inline]
pub fn is_attached() -> bool {
    ATTACHED.load(Acquire)
}

/// CUDA is in use or about to be. Unless `GPUMEM_INTERCEPT` is off, patching has begun.
pub fn attach() -> Result<()> {
    static ATTACHING: Mutex<()> = Mutex::new(Rank::Startup, ());
    // All that needs the loader's lock comes before ours.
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

/// Tells a handler whether its call is the self-test's, which has thereby reached it.
pub fn answer_self_test() -> bool {
    IS_SELF_TESTING.replace(false)
}

/// Proves that a call reaches our handler, and that runtimes are given the entry points we patched.
/// The inner error is a verdict; the outer one may pass.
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

/// A rival that takes every call leaves gpumem no call in which to notice it.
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
