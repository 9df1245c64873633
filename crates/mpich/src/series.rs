//! What differs between MPICH's release series, besides signatures.

use std::ffi::c_int;
use std::sync::OnceLock;

pub struct Series {
    pub name: &'static str,
    /// The series' value of `MPL_ERR_GPU_INTERNAL`.
    pub gpu_error: c_int,
    /// MPICH aborts on a global device id at or above this.
    pub device_id_limit: c_int,
}

pub const MPICH_4_0: Series = Series {
    name: "4.0",
    gpu_error: 13,
    device_id_limit: 16,
};
pub const MPICH_4_1: Series = Series {
    name: "4.1",
    gpu_error: 14,
    device_id_limit: c_int::MAX,
};
pub const MPICH_4_2: Series = Series {
    name: "4.2",
    ..MPICH_4_1
};
pub const MPICH_4_3: Series = Series {
    name: "4.3",
    ..MPICH_4_1
};
pub const MPICH_5_0: Series = Series {
    name: "5.0",
    ..MPICH_4_1
};

static CURRENT: OnceLock<Series> = OnceLock::new();

/// Fixes the series that this adapter serves. Call this once, when the library loads.
pub fn select(series: Series) -> &'static Series {
    CURRENT.get_or_init(|| series)
}

pub fn current() -> &'static Series {
    CURRENT.get().unwrap_or(&MPICH_5_0)
}

impl Series {
    /// Whether `release`, such as `4.1.3`, `4.1` or `4.1rc2`, belongs to this series.
    pub fn includes(&self, release: &str) -> bool {
        release
            .strip_prefix(self.name)
            .is_some_and(|rest| !rest.starts_with(|next: char| next.is_ascii_digit()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_series_includes_its_own_releases_only() {
        for release in ["4.1", "4.1.3", "4.1rc2", "4.1a1"] {
            assert!(MPICH_4_1.includes(release), "{release}");
        }
        for release in ["4.0.2", "4.10", "4.11.1", "14.1", "3.4.1", "4", ""] {
            assert!(!MPICH_4_1.includes(release), "{release}");
        }
    }
}
