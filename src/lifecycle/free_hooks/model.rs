//! The hook chain under loom.

use super::*;
use crate::base::sync::model::{self, race};

const BUFFER: Range<usize> = 0x1000..0x2000;

/// The names of the hooks that ran, in order.
#[derive(Clone, Default)]
struct Calls(Arc<std::sync::Mutex<String>>);

impl Calls {
    fn add(&self, name: char, then: impl Fn() + Send + Sync + 'static) -> u64 {
        let calls = self.clone();
        let hook = move |_| {
            calls.0.lock().unwrap().push(name);
            then();
        };
        add(Interface::Native, false, Box::new(hook)).unwrap()
    }

    fn take(&self) -> String {
        std::mem::take(&mut self.0.lock().unwrap())
    }
}

fn check(scenario: fn(Calls)) {
    model::check(move || {
        *CHAIN.lock() = Chain {
            hooks: None,
            last_id: 0,
        };
        scenario(Calls::default());
    });
}

fn free() {
    if any() {
        fire(BUFFER, false);
    }
}

#[test]
fn a_hook_runs_once_and_in_order_while_others_come_and_go() {
    check(|calls| {
        calls.add('a', || {});
        let leaving = calls.add('b', || {});
        calls.add('c', || {});
        race(free, || {
            remove(leaving).unwrap();
            calls.add('d', || {});
        });
        let ran = calls.take();
        assert!(["cba", "ca", "dca"].contains(&&*ran), "{ran}");
    });
}

#[test]
fn a_hook_that_is_added_as_the_last_one_goes_is_not_lost() {
    check(|calls| {
        let leaving = calls.add('a', || {});
        race(|| remove(leaving).unwrap(), || calls.add('b', || {}));
        free();
        assert_eq!(calls.take(), "b");
    });
}

#[test]
fn a_hook_may_remove_the_next_while_another_thread_frees() {
    check(|calls| {
        let next = calls.add('a', || {});
        calls.add('b', move || _ = remove(next));
        race(free, free);
        assert_eq!(calls.take(), "bb");
    });
}
