use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

const LIMIT: u64 = 1200;

/// One flag for each byte: true while it is allocated.
struct Model(Vec<bool>);

impl Model {
    /// Flips the range, if it exists and is wholly in the state `from`.
    fn flip(&mut self, offset: u64, size: u64, from: bool) -> bool {
        let bytes = self.0.get_mut(offset as usize..(offset + size) as usize);
        let bytes = bytes.filter(|bytes| size > 0 && !bytes.contains(&!from));
        bytes.map(|bytes| bytes.fill(!from)).is_some()
    }

    fn allocate(&mut self, size: u64, alignment: u64) -> Option<u64> {
        let offsets = (0..LIMIT).step_by(alignment.max(1) as usize);
        let mut offsets = offsets.filter(|_| alignment.is_power_of_two());
        offsets.find(|&offset| self.flip(offset, size, false))
    }

    fn holes(&self) -> Vec<Hole> {
        let mut end = 0;
        let runs = self.0.chunk_by(|a, b| a == b).filter_map(|run| {
            let start = end;
            end += run.len() as u64;
            (!run[0]).then_some(Hole { start, end })
        });
        runs.collect()
    }
}

#[derive(Debug, Clone)]
enum Call {
    Allocate { size: u64, alignment: u64 },
    Free { offset: u64, size: u64 },
}

fn call() -> impl Strategy<Value = Call> {
    let size = || prop_oneof![9 => 1..4u64, 1 => 0..40u64];
    let alignment = prop_oneof![9 => (0..6u32).prop_map(|bits| 1 << bits), 1 => 0..70u64];
    prop_oneof![
        1 => (size(), alignment).prop_map(|(size, alignment)| Call::Allocate { size, alignment }),
        3 => (0..LIMIT + 4, size()).prop_map(|(offset, size)| Call::Free { offset, size }),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 12,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn agrees_with_a_bitmap(filled in 1..=LIMIT, calls in prop::collection::vec(call(), 0..1200)) {
        let mut space = Space::new(LIMIT).unwrap();
        let mut model = Model(vec![false; LIMIT as usize]);
        let fill = Call::Allocate { size: filled, alignment: 1 };
        for call in std::iter::once(fill).chain(calls) {
            match call {
                Call::Allocate { size, alignment } => {
                    let offset = space.allocate(size, alignment).ok();
                    prop_assert_eq!(offset, model.allocate(size, alignment));
                }
                Call::Free { offset, size } => {
                    let freed = space.free(offset, size).is_ok();
                    prop_assert_eq!(freed, model.flip(offset, size, true));
                }
            }
            prop_assert_eq!(space.holes.audit().0, model.holes());
        }
        // A stride that is coprime to the limit visits every byte, in scattered order.
        for offset in (0..LIMIT).map(|step| step * 491 % LIMIT) {
            prop_assert_eq!(space.free(offset, 1).is_ok(), model.0[offset as usize]);
        }
        prop_assert_eq!(space.holes.audit(), (vec![Hole { start: 0, end: LIMIT }], 1));
        prop_assert_eq!(space.used(), 0);
    }
}

/// A search never backtracks, so exact records and a low tree make it logarithmic.
#[test]
fn misaligned_holes_are_recorded_as_too_short_in_a_low_tree() {
    const HOLES: u64 = 1 << 14;
    let mut space = Space::new(HOLES * 128).unwrap();
    space.allocate(HOLES * 128, 1).unwrap();
    for index in 0..HOLES {
        space.free(index * 128 + 1, 100).unwrap();
    }
    assert_eq!(space.holes.longest(1), 100);
    assert_eq!(space.holes.longest(64), 37);
    assert!(space.allocate(64, 64).unwrap_err().is_out_of_memory());

    let last = (HOLES - 1) * 128;
    space.free(last, 1).unwrap();
    assert_eq!(space.allocate(64, 64), Ok(last));
    let (holes, height) = space.holes.audit();
    assert_eq!((holes.len() as u64, height), (HOLES, 7));
}

#[test]
fn the_largest_values_do_not_overflow() {
    let top = Space::MAX_LIMIT;
    assert!(Space::new(top + 1).is_err());
    let mut space = Space::new(top).unwrap();
    assert_eq!(space.allocate(top - 1, 1 << 63), Ok(0));
    assert!(space.allocate(1, 1 << 63).is_err());
    assert!(space.allocate(u64::MAX, 1).is_err());
    assert!(space.free(u64::MAX, 2).is_err());
    assert_eq!(space.allocate(1, 2), Ok(top - 1));
    assert_eq!(space.free(0, top), Ok(()));
}
