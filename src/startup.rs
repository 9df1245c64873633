//! Bringing gpumem up, from whichever comes first: a call to it, or the program's `cuInit`.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::*};

use crate::config::{self, settings};
use crate::driver::loader::{self, Library};
use crate::driver::{self, sys};
use crate::error::{Error, Result};
use crate::intercept::{contexts, forward, patch};
use crate::sync::Mutex;
use crate::{devices, observe, process, trace};

static READY: AtomicBool = AtomicBool::new(false);
static ATTACHED: AtomicBool = AtomicBool::new(false);
static NO_GPU: OnceLock<Error> = OnceLock::new();
static PATCHED: OnceLock<Result<(), String>> = OnceLock::new();

/// Call before anything that needs CUDA. Creates no context.
#[inline]
pub fn start() -> Result<()> {
    process::refuse_in_forked_child()?;
    if READY.load(Acquire) {
        return Ok(());
    }
    start_slowly()
}

#[cold]
fn start_slowly() -> Result<()> {
    if let Some(error) = NO_GPU.get() {
        return Err(error.clone());
    }
    settings();
    let started = attach()
        .and_then(|()| driver::init())
        .and_then(|()| devices::count());
    match started {
        Ok(_) => {
            READY.store(true, Release);
            Ok(())
        }
        Err(error) => Err(match error.driver_code() {
            Some(sys::CUDA_ERROR_NO_DEVICE | sys::CUDA_ERROR_STUB_LIBRARY) => NO_GPU
                .get_or_init(|| Error::NoDevice(format!("no GPU: {error}")))
                .clone(),
            _ if matches!(error, Error::NoDevice(_)) => NO_GPU.get_or_init(|| error).clone(),
            _ => error,
        }),
    }
}

/// Patches a driver that is loaded already, so that nothing it does from now on is missed.
/// Makes no CUDA call, and may run in a constructor.
pub fn patch_if_loaded() {
    if PATCHED.get().is_none()
        && !config::interception_is_turned_off()
        && let Some(driver) = loader::library_if_loaded()
    {
        let _ = patch_once(driver);
    }
}

/// As [`patch_if_loaded`], where gpumem may never be called and so must report a failure now.
pub fn patch_for_preload() {
    patch_if_loaded();
    if let Some(Err(why)) = PATCHED.get() {
        settings();
        patch::give_up(log::Level::Warn, why);
    }
}

fn patch_once(driver: Library) -> &'static Result<(), String> {
    PATCHED.get().unwrap_or_else(|| {
        // Planned outside the cell, for which a constructor that holds the loader's lock may wait.
        let targets = observe::targets();
        let plan = patch::plan(driver, &targets);
        PATCHED.get_or_init(|| patch::install(plan?))
    })
}

#[inline]
pub fn is_attached() -> bool {
    ATTACHED.load(Acquire)
}

/// Decides, once, whether the interception is active. CUDA is in use or about to be.
pub fn attach() -> Result<()> {
    static ATTACHING: Mutex<()> = Mutex::new(());
    // All that needs the loader's lock comes before ours.
    let driver = loader::library()?;
    loader::resolve_all(driver);
    process::watch_forks();
    let patched = settings().intercept.then(|| patch_once(driver));
    let exported_free = driver.symbol(c"cuMemFree_v2");

    let attaching = ATTACHING.lock();
    if is_attached() {
        return Ok(());
    }
    trace::start();
    let verdict = match patched {
        None => Err((log::Level::Info, "GPUMEM_INTERCEPT is off".to_owned())),
        Some(Err(why)) => Err((log::Level::Warn, why.clone())),
        Some(Ok(())) => observe::self_test(exported_free)?.map_err(|why| (log::Level::Warn, why)),
    };
    match verdict {
        Ok(()) => follow_the_driver()?,
        Err((level, why)) => patch::give_up(level, &why),
    }
    ATTACHED.store(true, Release);
    drop(attaching);
    warn_of_rival_nccl();
    Ok(())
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

fn follow_the_driver() -> Result<()> {
    if driver::is_initialized() {
        contexts::mark_started_late();
        contexts::discover()?;
    }
    patch::activate();
    log::info!("intercepting the driver's entry points");
    Ok(())
}
