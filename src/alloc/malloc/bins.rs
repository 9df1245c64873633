//! How a request is rounded, and the `CCCL_ALLOC_*` settings.

use crate::alloc::cache::{ALIGNMENT, Fit};
use crate::base::config::{self, parse};
use crate::driver::{LARGEST_SMALL, PAGE};

/// The largest size that is binned. No memory is this large, and no sum of such sizes overflows.
const LARGEST: usize = 1 << 46;
/// Small blocks have eight bins for each doubling.
const STEP_BITS: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Bins {
    /// A new block takes no more device memory than the driver would give the request.
    Fine,
    /// Block sizes are powers of `growth`, as in CUB.
    Geometric {
        growth: usize,
        smallest: usize,
        largest: usize,
    },
}

impl Bins {
    /// Gives CUB's bins if any of their variables is set, and otherwise [`Bins::Fine`].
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
        let growth = growth.unwrap_or(8);
        let power = |bin: usize| growth.saturating_pow(bin.min(64) as u32);
        Bins::Geometric {
            growth,
            smallest: power(min.unwrap_or(3)),
            largest: power(max.unwrap_or(13)),
        }
    }

    /// Gives the blocks that can serve `requested` bytes, or `None` if only the driver should.
    #[inline]
    pub fn fit(&self, requested: usize) -> Option<Fit> {
        match *self {
            _ if requested == 0 => None,
            Bins::Fine if requested > LARGEST => None,
            Bins::Fine => {
                let round_up = |step: usize| (requested + step - 1) & !(step - 1);
                let least = round_up(ALIGNMENT);
                let (class, roomy) = match requested > LARGEST_SMALL {
                    true => (round_up(PAGE), round_up(PAGE)),
                    false => (
                        round_up((1 << requested.ilog2() >> STEP_BITS).max(ALIGNMENT)),
                        least,
                    ),
                };
                Some(Fit {
                    class,
                    least,
                    roomy,
                })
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
                    .map(Fit::exactly)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fine_block_takes_what_the_driver_would() {
        assert_eq!(Bins::Fine.fit(LARGEST), Some(Fit::exactly(LARGEST)));
        assert_eq!(Bins::Fine.fit(LARGEST + 1), None);
        for requested in (1..1 << 30).step_by(65_521) {
            let Fit {
                class,
                least,
                roomy,
            } = Bins::Fine.fit(requested).unwrap();
            let unit = if requested > LARGEST_SMALL {
                PAGE
            } else {
                ALIGNMENT
            };
            assert_eq!(roomy, requested.next_multiple_of(unit));
            assert!(requested <= least && least <= roomy && roomy <= class);
            assert_eq!(Bins::Fine.fit(roomy).unwrap().class, class);
        }
    }
}
