//! Giving back what the statistics count as cached or idle.

use crate::ipc::import;
use crate::lifecycle::pressure;

/// Gives back the cached memory and the idle mappings. What the GPU's work still holds may stay.
pub fn trim() {
    pressure::release_caches();
    import::trim();
}
