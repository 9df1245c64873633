//! The registry's readers against its writer, under loom.

use super::*;
use crate::base::sync::model::{self, race};
use crate::registry::writer::{RegistryWriter, TREE, WRITER};

/// In different sixteenths of one top slot, so that the second splits it.
pub const LOW: Range<usize> = 0x10_0000..0x10_0100;
const HIGH: Range<usize> = 0x13_0000..0x13_0100;

fn start_empty() {
    *WRITER.lock() = RegistryWriter::new();
}

pub fn check(scenario: impl Fn() + Send + Sync + 'static) {
    // The tree's pools outlive an execution, and loom needs each to start as the first did.
    model::check(|| {
        start_empty();
        let roomy = loom::thread::Builder::new().stack_size(1 << 16);
        let first = roomy.spawn(|| insert(&buffer(LOW))).unwrap();
        first.join().unwrap().unwrap();
    });
    model::check(move || {
        start_empty();
        scenario();
    });
}

fn assert_reads(address: usize, allowed: &[Option<Entry>]) {
    if let Ok(found) = TREE.read(address) {
        assert!(allowed.contains(&found), "{found:x?} was never true");
    }
}

#[test]
fn a_buffer_stays_visible_while_its_slot_splits_and_merges() {
    check(|| {
        insert(&buffer(LOW)).unwrap();
        let neighbour_comes_and_goes = || {
            insert(&buffer(HIGH)).unwrap();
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
        insert(&buffer(LOW)).unwrap();
        let allowed = [Some(buffer(LOW).entry), None, Some(buffer(WIDER).entry)];
        race(
            || insert(&buffer(WIDER)).unwrap(),
            || assert_reads(WIDER.start, &allowed),
        );
    });
}
