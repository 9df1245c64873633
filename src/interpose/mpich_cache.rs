//! Keeps stock MPICH's handle cache off. That cache is keyed by address and misses frees, so it can deliver
//! old data. Without it each message carries its handle, and gpumem's mapping cache does the work.

use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Once, OnceLock};

use super::attach::PATCHED;
use crate::base::config::{self, settings};
use crate::base::program;
use crate::caller::{self, Caller, Opens, UNKNOWN};
use crate::ipc::mpich_vote;

static IS_OFF: AtomicBool = AtomicBool::new(false);

/// Gives the name and value of the user's setting. Of MPICH's three names for it, the first one here wins.
fn users_value() -> Option<(String, String)> {
    ["MPIR_CVAR", "MPIR_PARAM", "MPICH"]
        .iter()
        .find_map(|prefix| {
            let name = format!("{prefix}_CH4_IPC_GPU_HANDLE_CACHE");
            let value = std::env::var_os(&name)?.to_string_lossy().into_owned();
            Some((name, value))
        })
}

/// Gives the value that turns the cache off in the MPICH at `reader`, or `None` to leave the environment's.
pub fn value_for(reader: usize) -> Option<&'static CStr> {
    if program::has_relinked_mpich() {
        return None;
    }
    let Opens::ForOneMessage { cache_off } = caller::at(reader).opens else {
        return None;
    };
    let can_answer = settings().intercept && !matches!(PATCHED.get(), Some(Err(_)));
    if !config::is_sharing() || !can_answer {
        mpich_vote::declare(false);
        return None;
    }
    if users_value().is_some() {
        // The user's value stands, with a warning if it leaves the cache on.
        mpich_vote::declare(is_off(cache_off));
        return None;
    }
    static IS_AGREED: OnceLock<bool> = OnceLock::new();
    if !*IS_AGREED.get_or_init(mpich_vote::all_agree_to_drop_cache) {
        return None;
    }
    IS_OFF.store(true, Relaxed);
    Some(cache_off)
}

/// Gives the row of this call's caller. An MPICH whose cache is on counts as unknown.
pub fn identify_caller() -> &'static Caller {
    let caller = caller::identify();
    match caller.opens {
        Opens::ForOneMessage { cache_off } if !is_off(cache_off) => &UNKNOWN,
        _ => caller,
    }
}

/// Whether the handle cache is off, where `off` is this MPICH's value for that. If not, it warns once.
fn is_off(off: &CStr) -> bool {
    static WARNING: Once = Once::new();
    if IS_OFF.load(Relaxed) {
        return true;
    }
    let (off, set) = (off.to_string_lossy(), users_value());
    if set.as_ref().is_some_and(|(_, value)| value.trim() == off) {
        IS_OFF.store(true, Relaxed);
        return true;
    }
    WARNING.call_once(|| {
        let remedy = match set {
            Some((name, _)) => format!("unset {name}"),
            None => format!("set MPIR_CVAR_CH4_IPC_GPU_HANDLE_CACHE={off}"),
        };
        log::warn!(
            "MPICH's handle cache is on, so a reallocated buffer can deliver old data, and VMM memory is refused: {remedy}"
        );
    });
    false
}
