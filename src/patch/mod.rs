//! Finds and patches the driver's entry points, and says what the interception may be trusted for.
//!
//! Each entry point is a stub that branches through a slot (`stub.rs`). gpumem changes one field of the stub
//! to name a slot of its own, so even a caller that already has the address is seen. `probe.rs` proves each
//! patch with a call, `seal.rs` notices when another library changes one, and `trust.rs` holds the verdict.
//!
//! Only the known stubs of x86-64 and aarch64 are patched. An entry point that is unknown or displaced costs
//! the trust that rests on it for the rest of the process, and gpumem then leaves that work to the driver.

#[cfg(any(target_arch = "aarch64", test))]
pub mod aarch64;
mod code;
mod image;
mod install;
mod probe;
mod seal;
pub mod stub;
mod symbol;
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
pub use symbol::redirect_symbol;
pub use trust::{
    Trust, distrust, has_missed_calls, note_missed_calls, on_end_of_reuse, why_distrusted,
};
