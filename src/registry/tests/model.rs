//! The registry under loom. Each thread makes the calls that `query`, `frees` and
//! `observe` make, around a driver that is one variable.

use super::*;
use crate::sync::model::{self, race};

/// In different sixteenths of one top slot, so that the second splits it.
const LOW: Range<usize> = 0x10_0000..0x10_0100;
const HIGH: Range<usize> = 0x13_0000..0x13_0100;

fn start_empty() {
    *BOOKS.lock() = books::Books::new();
}

fn check(scenario: impl Fn() + Send + Sync + 'static) {
    // The tree's pools outlive an execution, and loom needs each to start as the first did.
    model::check(|| {
        start_empty();
        let roomy = loom::thread::Builder::new().stack_size(1 << 16);
        let first = roomy.spawn(|| insert(&buffer(LOW))).unwrap();
        assert!(first.join().unwrap());
    });
    model::check(move || {
        start_empty();
        scenario();
    });
}

/// What is really at `LOW`.
struct Driver(loom::sync::Mutex<Option<Buffer>>);

impl Driver {
    fn with(buffer: Option<Buffer>) -> Driver {
        Driver(loom::sync::Mutex::new(buffer))
    }

    fn describe(&self) -> Option<Buffer> {
        self.0.lock().unwrap().clone()
    }

    fn set(&self, buffer: Option<Buffer>) {
        *self.0.lock().unwrap() = buffer;
    }

    fn query(&self) {
        let asked = moment();
        if TREE.read(LOW.start) == Ok(None) {
            match self.describe() {
                Some(buffer) => learn(&buffer, asked),
                None => learn_pageable(LOW.start, LOW, asked),
            }
        }
    }

    fn claim(&self) -> Option<Claim> {
        match claim_recorded(LOW.start, 0) {
            Claimed::Won(claim) => Some(claim),
            Claimed::Refused => None,
            Claimed::Unknown => claim_described(self.describe()?),
        }
    }

    fn free(&self) {
        let claim = self.claim().expect("the only free wins");
        self.set(None);
        claim.settle(true);
    }
}

fn recorded_memory() -> Option<Entry> {
    find(LOW.start).filter(|entry| entry.kind != Kind::Pageable)
}

fn assert_reads(address: usize, allowed: &[Option<Entry>]) {
    if let Ok(found) = TREE.read(address) {
        assert!(allowed.contains(&found), "{found:x?} was never true");
    }
}

#[test]
fn a_buffer_stays_visible_while_its_slot_splits_and_merges() {
    check(|| {
        insert(&buffer(LOW));
        let neighbour_comes_and_goes = || {
            insert(&buffer(HIGH));
            forget(HIGH);
        };
        race(neighbour_comes_and_goes, || {
            assert_reads(LOW.start, &[Some(buffer(LOW).entry)])
        });
    });
}

#[test]
fn a_reused_record_is_never_read_half_old_and_half_new() {
    check(|| {
        const WIDER: Range<usize> = LOW.start + 8..LOW.end + 8;
        insert(&buffer(LOW));
        let allowed = [Some(buffer(LOW).entry), None, Some(buffer(WIDER).entry)];
        race(
            || insert(&buffer(WIDER)),
            || assert_reads(WIDER.start, &allowed),
        );
    });
}

#[test]
fn a_query_does_not_bring_back_a_buffer_that_is_being_freed() {
    let frees: [fn(&Driver); 3] = [
        Driver::free,
        |driver| departing(LOW, || driver.set(None)),
        |driver| {
            driver.set(None);
            forget_with_adjacent_runs(LOW);
        },
    ];
    for free in frees {
        check(move || {
            let driver = Driver::with(Some(buffer(LOW)));
            race(|| driver.query(), || free(&driver));
            assert_eq!(recorded_memory(), None);
        });
    }
}

#[test]
fn a_query_does_not_call_a_new_buffer_host_memory() {
    check(|| {
        let driver = Driver::with(None);
        let allocate = || {
            driver.set(Some(buffer(LOW)));
            insert(&buffer(LOW));
        };
        race(|| driver.query(), allocate);
        assert_eq!(find(LOW.start), Some(buffer(LOW).entry));
    });
}

#[test]
fn of_two_frees_at_once_exactly_one_is_announced() {
    for is_recorded in [true, false] {
        check(move || {
            let driver = Driver::with(Some(buffer(LOW)));
            if is_recorded {
                insert(&buffer(LOW));
            }
            let (first, second) = race(|| driver.claim(), || driver.claim());
            assert_ne!(first.is_some(), second.is_some());
        });
    }
}

#[test]
fn a_free_leaves_the_next_buffer_at_its_address_alone() {
    check(|| {
        let driver = Driver::with(Some(buffer(LOW)));
        insert(&buffer(LOW));
        let allocate = || driver.describe().is_none() && insert(&buffer(LOW));
        let ((), was_reused) = race(|| driver.free(), allocate);
        assert_eq!(recorded_memory(), was_reused.then(|| buffer(LOW).entry));
    });
}
