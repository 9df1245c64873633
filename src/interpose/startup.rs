//! Bringing gpumem up, from whichever comes first: a call to it, or the program's `cuInit`.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::*};

use super::attach::{self, PATCHED};
use super::table;
use crate::base::config::{self, settings};
use crate::base::error::{Error, Result};
use crate::base::process;
use crate::base::trace::{self, Cause};
use crate::driver::loader::{self, Library};
use crate::driver::stream::RelaxedCapture;
use crate::driver::{self, devices, sys};
use crate::lifecycle::upkeep;
use crate::order::captures;
use crate::patch::{self, Trust};

static READY: AtomicBool = AtomicBool::new(false);
static NO_GPU: OnceLock<Error> = OnceLock::new();

/// Call before anything that needs CUDA. Creates no context.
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
/// Does not start CUDA, and may run in a constructor.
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
        patch::distrust(Trust::ALL, log::Level::Warn, why);
    } else if config::interception_is_turned_off() && loader::library_if_loaded().is_some() {
        if config::is_sharing() {
            patch::distrust(Trust::ALL, log::Level::Warn, attach::TURNED_OFF);
        } else if trace::is_requested() {
            trace::record_gap(Cause::Off, attach::TURNED_OFF);
        }
    }
}

/// Even a free of NULL invalidates another thread's global-mode capture, unless this one is relaxed.
fn spare_open_captures() {
    if captures::any_open() {
        std::mem::forget(RelaxedCapture::enter());
    }
}

fn patch_once(driver: Library) -> &'static Result<(), String> {
    PATCHED.get().unwrap_or_else(|| {
        patch::on_probing_thread(spare_open_captures);
        patch::on_end_of_reuse(upkeep::release_all_soon);
        // Planned outside the cell, for which a constructor that holds the loader's lock may wait.
        let targets = table::targets();
        let plan = patch::plan(driver, &targets);
        PATCHED.get_or_init(|| patch::install(plan?))
    })
}
