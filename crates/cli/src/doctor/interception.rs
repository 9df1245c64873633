//! Whether gpumem intercepts this driver, and whether it does so in full.

use std::env;
use std::process::{Command, ExitCode};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use anyhow::{Result, ensure};

use super::check::Check;
use super::driver::LOOK_AT_THE_GPU;
use super::native::{Core, Driver};
use super::settings;
use super::sharing::BUFFER_BYTES;
use crate::layout::Layout;

pub const NAME: &str = "interception";

/// Checks that gpumem sees a free that is made straight to the driver. A context must be current.
pub fn check(driver: Driver, core: Core) -> Check {
    let fix = "Leave GPUMEM_INTERCEPT on. If a library is named above, run without it. Otherwise \
               gpumem does not know this driver: report its version.";
    match why_not_intercepting(driver, core) {
        Ok(None) => match partial_loss() {
            Some(loss) => Check::warning(NAME, loss, fix),
            None => Check::ok(NAME, "a free made straight to the driver was seen"),
        },
        Ok(Some(why)) => {
            let cost = match why.starts_with("not intercepting all of") {
                true => "The caches are off.",
                false => "The caches are off, and every query goes to the driver.",
            };
            Check::warning(NAME, format!("{why}. {cost}"), fix)
        }
        Err(error) => Check::failed(
            NAME,
            error,
            format!("{LOOK_AT_THE_GPU} GPUMEM_INTERCEPT=off works without it."),
        ),
    }
}

/// Gives the library's reason if it is not intercepting, and `None` if it is. Fails if the library
/// claims to intercept but misses a free.
fn why_not_intercepting(driver: Driver, core: Core) -> Result<Option<String>> {
    static FREED: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn note_free(base: usize, _size: usize, _user: usize) {
        FREED.store(base, SeqCst);
    }

    if core.gpumem_is_intercepting()? == 0 {
        return core.last_error().map(Some);
    }
    let mut hook = 0;
    core.ok(core.gpumem_free_hook_add(note_free, 0, 0, &mut hook))?;
    let address = driver.get(|address| driver.cuMemAlloc_v2(address, BUFFER_BYTES))?;
    driver.ok(driver.cuMemFree_v2(address))?;
    core.ok(core.gpumem_free_hook_remove(hook))?;
    ensure!(
        FREED.load(SeqCst) == address,
        "a free made straight to the driver was missed"
    );
    Ok(None)
}

/// Gives the library's warning if it intercepts only some calls. The library says that only in its log,
/// so a child process starts the library, and this one reads the child's standard error.
fn partial_loss() -> Option<String> {
    let mut child = Command::new(env::current_exe().ok()?);
    let output = child
        .arg("doctor-start")
        .env(settings::LOG, "warn")
        .output()
        .ok()?;
    let warnings = settings::warnings_in(&String::from_utf8_lossy(&output.stderr));
    warnings
        .into_iter()
        .find(|warning| warning.contains("intercepting"))
}

/// Starts the library, as the hidden subcommand `doctor-start`.
pub fn start() -> Result<ExitCode> {
    Core::load(&Layout::find()?)?.gpumem_is_intercepting()?;
    Ok(ExitCode::SUCCESS)
}
