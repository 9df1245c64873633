//! Starts gpumem, on whichever comes first: a call of its API, or the program's `cuInit`.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::*};

use super::attach::{self, PATCHED};
use super::table;
use crate::base::config::{self, settings};
use crate::base::error::{Error, Result};
use crate::base::process;
use crate::base::symbols::Library;
use crate::base::trace::{self, Cause};
use crate::driver::loader;
use crate::driver::stream::RelaxedCapture;
use crate::driver::{self, devices, sys};
use crate::lifecycle::upkeep;
use crate::order::captures;
use crate::patch::{self, Trust};

static READY: AtomicBool = AtomicBool::new(false);
static NO_GPU: OnceLock<Error> = OnceLock::new();

/// Makes sure that the driver is patched and initialised, and creates no context. Every function of the API
/// that needs CUDA calls this first. It fails in a forked child, and where there is no GPU.
#[inline]
pub fn start() -> Result<()> {
    process::refuse_in_forked_child()?;
    if READY.load(Acquire) {
        return Ok(());
    }
    start_slowly()
}

/// As [`start`], for the calls that have an answer on a machine with no driver or no GPU.
#[inline]
pub fn start_if_there_is_a_gpu() -> Result<()> {
    match start() {
        Err(Error::NoDevice(_)) => Ok(()),
        started => started,
    }
}

#[cold]
fn start_slowly() -> Result<()> {
    if let Some(error) = NO_GPU.get() {
        return Err(error.clone());
    }
    settings();
    let started = patch_and_attach()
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

fn patch_and_attach() -> Result<()> {
    let driver = loader::library()?;
    if settings().intercept {
        let _ = patch_once(driver);
    }
    attach::attach()
}

/// Patches a driver that is loaded already, so that nothing it does from now on is missed.
/// This function does not start CUDA, so a library's constructor may call it.
pub fn patch_if_loaded() {
    if PATCHED.get().is_none()
        && !config::interception_is_turned_off()
        && let Some(driver) = loader::library_if_loaded()
    {
        let _ = patch_once(driver);
    }
}

/// As [`patch_if_loaded`], and logs a failure at once, since a preloaded gpumem may never be called again.
/// Whoever looks `cuPointerGetAttribute` up in the driver from now on gets the function at `query`.
pub fn patch_for_preload(query: usize) {
    static IS_REDIRECTED: AtomicBool = AtomicBool::new(false);
    patch_if_loaded();
    if PATCHED.get() == Some(&Ok(()))
        && !IS_REDIRECTED.swap(true, Relaxed)
        && let Ok(driver) = loader::library()
        && let Some(entry) = driver.symbol(c"cuPointerGetAttribute")
    {
        // gpumem's own calls must still find the driver's function.
        loader::resolve_all(driver);
        patch::redirect_symbol(entry, query);
    } else if let Some(Err(why)) = PATCHED.get() {
        settings();
        patch::distrust(Trust::ALL, log::Level::Warn, why);
    } else if config::interception_is_turned_off() && loader::library_if_loaded().is_some() {
        if config::is_sharing() {
            patch::distrust(Trust::ALL, log::Level::Warn, attach::TURNED_OFF);
        } else if trace::is_requested() {
            trace::record_gap(Cause::Off, attach::TURNED_OFF);
        }
    }
}

/// Relaxes the capture mode of the thread that probes the patches. Even its free of NULL would otherwise
/// invalidate another thread's capture in the global mode.
fn spare_open_captures() {
    if captures::any_open() {
        std::mem::forget(RelaxedCapture::enter());
    }
}

fn patch_once(driver: Library) -> &'static Result<(), String> {
    PATCHED.get().unwrap_or_else(|| {
        patch::on_probing_thread(spare_open_captures);
        patch::on_end_of_reuse(upkeep::release_all_soon);
        // The plan needs the loader's lock, so it is made outside the cell, for which a constructor may wait.
        let targets = table::targets();
        let plan = patch::plan(driver, &targets);
        PATCHED.get_or_init(|| patch::install(plan?))
    })
}
