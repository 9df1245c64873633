//! How the `cudaMalloc` cache rounds a request, and its `CCCL_ALLOC_*` settings.

use crate::config::{self, parse};

const SMALLEST: usize = 512;
const LARGEST: usize = 1 << 30;
/// Eight bins for each doubling, so rounding adds less than an eighth.
const STEP_BITS: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bins {
    Fine,
    /// Powers of `growth`, as in CUB.
    Geometric {
        growth: usize,
        smallest: usize,
        largest: usize,
    },
}

impl Bins {
    pub fn from_environment() -> Bins {
        let above_one = |text: &str| parse::count(text).filter(|&growth| growth > 1);
        let growth = config::read("CCCL_ALLOC_BIN_GROWTH", "a whole number above 1", above_one);
        let (min, max) = (
            config::count("CCCL_ALLOC_MIN_BIN"),
            config::count("CCCL_ALLOC_MAX_BIN"),
        );
        if growth.or(min).or(max).is_none() {
            return Bins::Fine;
        }
        Bins::geometric(growth.unwrap_or(8), min.unwrap_or(3), max.unwrap_or(13))
    }

    fn geometric(growth: usize, min_bin: usize, max_bin: usize) -> Bins {
        let power = |bin: usize| growth.saturating_pow(bin.min(64) as u32);
        Bins::Geometric {
            growth,
            smallest: power(min_bin),
            largest: power(max_bin),
        }
    }

    /// `None` for a request that goes straight to the driver.
    #[inline]
    pub fn round(&self, requested: usize) -> Option<usize> {
        match *self {
            _ if requested == 0 => None,
            Bins::Fine => {
                let step = (1usize << requested.ilog2() >> STEP_BITS).max(SMALLEST);
                (requested <= LARGEST).then(|| (requested + step - 1) & !(step - 1))
            }
            Bins::Geometric {
                growth,
                smallest,
                largest,
            } => {
                let mut sizes =
                    std::iter::successors(Some(smallest), |size| size.checked_mul(growth));
                sizes
                    .find(|&size| size >= requested)
                    .filter(|&size| size <= largest)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fine_bins_waste_at_most_an_eighth() {
        assert_eq!(
            Bins::Fine.round((2 << 20) + 1),
            Some((2 << 20) + (256 << 10))
        );
        assert_eq!(Bins::Fine.round(1), Some(512));
        assert_eq!(Bins::Fine.round(LARGEST), Some(LARGEST));
        assert_eq!(Bins::Fine.round(LARGEST + 1), None);
        for requested in (4096..LARGEST).step_by(65_521) {
            let size = Bins::Fine.round(requested).unwrap();
            assert!(
                size >= requested && size - requested <= requested / 8,
                "{requested}"
            );
            assert_eq!(Bins::Fine.round(size), Some(size));
        }
    }

    #[test]
    fn geometric_bins_do_not_overflow() {
        let defaults = Bins::geometric(8, 3, 13);
        assert_eq!(defaults.round(1), Some(512));
        assert_eq!(defaults.round((2 << 20) + 1), Some(16 << 20));
        assert_eq!(defaults.round(1 << 39), Some(1 << 39));
        assert_eq!(defaults.round((1 << 39) + 1), None);
        assert_eq!(Bins::geometric(3, 0, usize::MAX).round(10), Some(27));
        assert_eq!(Bins::geometric(3, 0, usize::MAX).round(usize::MAX), None);
        assert_eq!(Bins::geometric(2, 9, 3).round(4), None);
    }
}
