//! Finds and patches the driver's entry points, and says what that may be trusted for.

#[cfg(any(target_arch = "aarch64", test))]
pub mod aarch64;
mod code;
mod image;
mod install;
mod probe;
mod seal;
pub mod stub;
mod trust;
#[cfg(target_arch = "x86_64")]
pub mod x86_64;

#[cfg(target_arch = "aarch64")]
use aarch64 as arch;
#[cfg(target_arch = "x86_64")]
use x86_64 as arch;

pub use install::{Target, activate, install, plan};
pub use probe::on_probing_thread;
pub use seal::{Watch, trusts, unjudged, verify};
pub use trust::{
    Trust, distrust, has_missed_calls, note_missed_calls, on_end_of_reuse, why_distrusted,
};
