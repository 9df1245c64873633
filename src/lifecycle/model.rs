//! The free sequence and the queries under loom, around a driver that is one variable.

use std::ops::Range;

use super::free::{self, How};
use crate::base::sync::model::race;
use crate::registry::tests::buffer;
use crate::registry::tests::model::{LOW, check};
use crate::registry::{self, Answer, Buffer, Claim, Entry, Kind};

/// What is really at `LOW`.
struct Driver(loom::sync::Mutex<Option<Buffer>>);

impl Driver {
    fn with(buffer: Option<Buffer>) -> Driver {
        Driver(loom::sync::Mutex::new(buffer))
    }

    fn describe(&self) -> Option<Buffer> {
        self.0.lock().unwrap().clone()
    }

    fn set(&self, buffer: Option<Buffer>) -> Result<(), ()> {
        *self.0.lock().unwrap() = buffer;
        Ok(())
    }

    fn query(&self) {
        let host: Range<usize> = LOW;
        let ask = || {
            Ok(self
                .describe()
                .map_or(Answer::HostMemory(host), Answer::Buffer))
        };
        registry::find_or_learn(LOW.start, ask).unwrap();
    }

    fn claim(&self) -> Option<Claim> {
        let recorded = registry::claim_recorded(LOW.start, 0);
        free::claim_from(recorded, LOW.start, |_| true, |_| self.describe())
    }

    fn free(&self) {
        let claim = self.claim().expect("the only free wins");
        free::run([claim], How::Free, || self.set(None)).unwrap();
    }

    fn evict(&self) {
        let claim = registry::claim_range(buffer(LOW));
        free::run([claim], How::Evict(None), || self.set(None)).unwrap();
    }

    fn unmap_with_no_listener(&self) {
        self.set(None).unwrap();
        registry::forget_with_adjacent_runs(LOW);
    }
}

fn recorded_memory() -> Option<Entry> {
    registry::find(LOW.start).filter(|entry| entry.kind != Kind::Pageable)
}

#[test]
fn a_query_does_not_bring_back_a_buffer_that_is_being_freed() {
    for free in [Driver::free, Driver::evict, Driver::unmap_with_no_listener] {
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
            driver.set(Some(buffer(LOW))).unwrap();
            registry::insert(&buffer(LOW)).unwrap();
        };
        race(|| driver.query(), allocate);
        assert_eq!(registry::find(LOW.start), Some(buffer(LOW).entry));
    });
}

#[test]
fn of_two_frees_at_once_exactly_one_wins() {
    for is_recorded in [true, false] {
        check(move || {
            let driver = Driver::with(Some(buffer(LOW)));
            if is_recorded {
                registry::insert(&buffer(LOW)).unwrap();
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
        registry::insert(&buffer(LOW)).unwrap();
        let allocate = || driver.describe().is_none() && registry::insert(&buffer(LOW)).is_ok();
        let ((), was_reused) = race(|| driver.free(), allocate);
        assert_eq!(recorded_memory(), was_reused.then(|| buffer(LOW).entry));
    });
}
