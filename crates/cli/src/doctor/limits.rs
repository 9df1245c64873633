//! The process's resource limits.

use rustix::process::{Resource, getrlimit};

use super::check::Check;
use crate::text;

const NAME: &str = "limits";
/// A lower limit on open files earns a warning. The driver holds dozens for each device, and gpumem one
/// for each peer.
const FEW_DESCRIPTORS: u64 = 256;

/// Gives a warning for each limit that is too low, or else one check that lists the limits.
pub fn checks() -> Vec<Check> {
    let [files, addresses, locked] = [Resource::Nofile, Resource::As, Resource::Memlock]
        .map(|resource| getrlimit(resource).current);
    let mut checks = Vec::new();
    if let Some(files) = files.filter(|&files| files < FEW_DESCRIPTORS) {
        let detail = format!("only {files} open files; the driver and each peer need some");
        checks.push(Check::warning(
            NAME,
            detail,
            "Run `ulimit -n 1024` or more before the job.",
        ));
    }
    if let Some(addresses) = addresses {
        let detail = format!(
            "only {} of addresses; GPU memory counts towards that",
            text::bytes(addresses)
        );
        checks.push(Check::warning(
            NAME,
            detail,
            "Run `ulimit -v unlimited` before the job.",
        ));
    }
    if checks.is_empty() {
        let shown = |limit: Option<u64>, format: fn(u64) -> String| {
            limit.map_or("unlimited".into(), format)
        };
        let detail = format!(
            "open files {}, locked memory {}, addresses unlimited",
            shown(files, text::count),
            shown(locked, text::bytes)
        );
        checks.push(Check::ok(NAME, detail));
    }
    checks
}
